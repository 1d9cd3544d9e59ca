"""Learning curves of any run folders and Monitor files. This module loads without torch."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stro.errors import InputError, suggestion
from stro.runs.folder import RunFolder
from stro.runs.logs import Episodes, read_episodes
from stro.runs.sheet import Sheet
from stro.studies.columns import INFO, SUCCESS, column_names, episodes_by, episodes_sheet, find_column
from stro.studies.folder import StudyFolder
from stro.studies.logs import SettingsReader, monitor_columns, read_monitors
from stro.studies.report.curves import Axis, Curve, learning_curve
from stro.studies.report.drawing import (
    AXIS_LABELS,
    Series,
    curves_figure,
    figure_path,
    looks,
    save_figure,
    styled,
    wrapped,
)

Source = str | os.PathLike[str]
# Runs that differ only in these, or in their seed, make one curve.
INCIDENTAL = {"steps", "cores", "device", "checkpoint_seconds", "eval_every", "eval_episodes", "eval_max_steps"}
INCIDENTAL |= {"stop_at"}
MONITOR = "*monitor.csv"
NOTES_DRAWN = 6
QUANTITIES = {"return": "Return", "length": "Length", SUCCESS: "Success rate"}


@dataclass
class _Run:
    path: Path
    env: str
    name: str
    curve: Curve
    status: str = "done"
    settings: dict[str, Any] = field(default_factory=dict)
    evaluations: Curve | None = None


def _find(path: Path) -> Iterator[Path]:
    """Files, run folders and folders of Monitor files, at or below `path`."""
    if path.is_file() or _is_run(path) or any(path.glob(MONITOR)):
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.is_symlink() and not child.name.startswith("."):
                yield from _find(child)


def _is_run(path: Path) -> bool:
    """SB3's users keep a config.yaml of their own beside their Monitor files."""
    folder = RunFolder(path)
    return folder.is_run and (folder.info_file.exists() or not any(path.glob(MONITOR)))


def _variant_names(study: Path) -> dict[Path, str]:
    folder = StudyFolder(study)
    entries = folder.read_manifest().runs if folder.manifest_file.is_file() else []
    return {study / entry.path.parent: entry.variant for entry in entries}


def _monitor_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.glob(MONITOR))


def _column(wanted: str, paths: Iterable[Path]) -> str:
    if wanted == "return":
        return wanted
    names: dict[str, Any] = {}
    for path in paths:
        own = (
            column_names(episodes_sheet(RunFolder(path))) if _is_run(path) else monitor_columns(_monitor_files(path)[0])
        )
        names |= dict.fromkeys(name for name in own if name not in ("", "step", "seconds"))
    if not (found := find_column(wanted, names)):
        raise InputError(f"No run has the column {wanted!r}.{suggestion(wanted, names)} They have: {', '.join(names)}.")
    return found


def _evaluations(folder: RunFolder, curve: Curve) -> Curve | None:
    rows = Sheet(folder.evaluations, ["step", "mean"]).read_in_order({"mean": float})
    rows = rows[np.isfinite(rows["mean"])]
    seconds = np.interp(rows["step"], np.r_[0, curve.steps], np.r_[0, curve.seconds])
    return Curve(rows["step"], seconds, rows["mean"]) if rows.size else None


def _episodes(folder: RunFolder, column: str) -> Episodes:
    episodes = read_episodes(folder)  # which checks that the file is whole
    if column == "return":
        return episodes
    sheet = episodes_sheet(folder)
    return episodes_by(sheet, [column])[column] if column in column_names(sheet) else Episodes(*np.empty((3, 0)))


def _read_run(
    path: Path, column: str, read_settings: SettingsReader, variant_names: Callable[[Path], dict[Path, str]]
) -> _Run:
    folder = RunFolder(path)
    settings, info = read_settings(folder), folder.read_info()
    curve = learning_curve(_episodes(folder, column), info.steps, info.seconds)
    own = {key: value for key, value in settings.items() if key not in INCIDENTAL}
    cell = path.resolve().parent
    name = variant_names(cell.parent.parent).get(cell, settings["algo"].upper())
    return _Run(
        path,
        settings["env"],
        name,
        curve,
        info.status,
        own,
        _evaluations(folder, curve) if column == "return" else None,
    )


def _read_monitor(path: Path, column: str) -> _Run:
    """Its name is the last part of its path that is more than a number: ppo_1 and ppo/2/monitor.csv are both ppo."""
    env, episodes = read_monitors(_monitor_files(path), column)
    names = (re.sub(r"([-_ ]?seed[-_ ]?|[-_ ]|^)\d+$", "", part) for part in _parts(path))
    return _Run(path, env or "Monitor", next(filter(None, names), "Monitor"), learning_curve(episodes))


def _parts(path: Path) -> list[str]:
    return [re.sub(r"\.?(monitor)?\.csv$", "", part) for part in reversed(path.resolve().parts)]


def _labels(runs: list[_Run]) -> list[str]:
    """Runs of one environment that share a name are told apart by the settings in which they differ."""
    values: dict[tuple[str, str, str], set[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            values.setdefault((run.env, run.name, key), set()).add(json.dumps(value, sort_keys=True))
    return [
        ", ".join([run.name, *(f"{k}={v}" for k, v in run.settings.items() if len(values[run.env, run.name, k]) > 1)])
        for run in runs
    ]


def _series(runs: list[_Run]) -> Series:
    done = [run.curve for run in runs if run.status == "done"]
    others = [run.curve for run in runs if run.status != "done"]
    evaluations = [run.evaluations for run in runs if run.evaluations]
    return Series(done, others, evaluations) if done else Series(others, (), evaluations)


def _note(run: _Run, column: str) -> str | None:
    faults = [] if run.status == "done" else ["failed" if run.status == "failed" else "not finished"]
    faults += (
        [] if run.curve.steps.size else ["no episode has ended" if column == "return" else f"no episode has {column}"]
    )
    return f"{run.path}: {', '.join(faults)}" if faults else None


def plot_runs(
    sources: Source | Iterable[Source], out: Source, axis: Axis = "steps", column: str = "return"
) -> list[str]:
    """Draw the mean curve of each set of runs that differ only in seed, to a PNG, PDF or SVG file.

    A source is a run folder, a Monitor file, a folder of one run's Monitor files, or a folder above any of these.
    `column` is one of episodes.csv. With the return, each periodic evaluation is drawn too.
    Returns a note for each run that failed, is not finished or has no episode. The figure names them too.
    """
    file, paths, read_settings = figure_path(out), dict[Path, Path](), SettingsReader()
    if axis not in AXIS_LABELS:
        raise InputError(f"The x axis is steps or seconds, not {axis!r}.")
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not (found := list(_find(source))):
            raise InputError(f"{source} {'holds no run and no Monitor file' if source.exists() else 'does not exist'}.")
        paths |= {path.resolve(): path for path in found}
    if not paths:
        raise InputError("Name at least one run folder or Monitor file.")
    names, column = cache(_variant_names), _column(column, paths.values())
    runs = [
        _read_run(path, column, read_settings, names) if _is_run(path) else _read_monitor(path, column)
        for path in paths.values()
    ]
    labels = _labels(runs)
    groups: dict[str, dict[str, list[_Run]]] = {run.env: {} for run in runs}
    for run, label in zip(runs, labels, strict=True):
        if run.curve.steps.size:
            groups[run.env].setdefault(label, []).append(run)
    envs = {env: {label: _series(group) for label, group in named.items()} for env, named in groups.items()}
    notes = [note for run in runs if (note := _note(run, column))]
    with styled():
        figure = curves_figure(
            envs, looks(list(dict.fromkeys(labels))), axis, QUANTITIES.get(column, column.removeprefix(INFO))
        )
        if notes:
            more = [f"and {len(notes) - NOTES_DRAWN} more"] if len(notes) > NOTES_DRAWN else []
            text = "\n".join(wrapped(note, 90) for note in notes[:NOTES_DRAWN] + more)
            figure.suptitle(text, x=0.01, ha="left", fontsize=7, color="#555555")
            figure.set_figheight(figure.get_figheight() + 0.12 * (text.count("\n") + 1))
    save_figure(figure, file)
    return notes
