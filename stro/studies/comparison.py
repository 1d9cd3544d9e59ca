"""From a question to a report: do whichever runs of a study are missing, then describe them all."""

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stro.errors import InputError
from stro.runs.folder import RunFolder
from stro.runs.reporting import Notify, silent
from stro.studies.folder import Entry, LeftOut, Manifest, StudyFolder
from stro.studies.launch.job import Job
from stro.studies.launch.launcher import launching
from stro.studies.logs import SettingsReader, differences
from stro.studies.report.page import report_study
from stro.studies.report.summary import Summary
from stro.studies.study import Plan, StudySource, plan_study

PROGRESS_SECONDS = 30.0


@dataclass(frozen=True)
class Comparison:
    """`failures` maps the log of each run that failed to its cause."""

    summary: Summary
    report: Path
    failures: dict[Path, str]


def _refuse_changes(folder: StudyFolder, plan: Plan, earlier: list[Entry]) -> None:
    """Every run in a variant's folder must agree with the plan, and every run of an environment in its steps."""
    read_settings = SettingsReader()
    cells = {job.path.parent: job.config.flat() for _, job in plan.runs}
    budgets = {cell.parent: {key: settings[key] for key in ("env", "steps")} for cell, settings in cells.items()}
    paths = {file.parent for cell in cells for file in cell.glob("*/config.yaml")}
    for path in sorted(paths | {folder.run(entry).path for entry in earlier}):
        expected = cells.get(path.parent) or budgets.get(path.parent.parent, {})
        if changed := differences(read_settings(RunFolder(path)), expected):
            raise InputError(
                f"{path} was run with {changed}. A study does not mix settings: "
                f"choose another --out, or delete {path.parent} to run it again."
            )


def _in_launch_order(plan: Plan) -> list[tuple[Entry, Job]]:
    """Seed by seed, so that a study that is cut short is balanced."""
    return sorted(plan.runs, key=lambda run: run[0].seed)


def _launch(todo: list[tuple[Entry, Job]], jobs: int | None, ray: str | None, notify: Notify) -> None:
    """Each entry gets its error, if any."""
    budget, shown_at, ended = sum(job.config.options.steps for _, job in todo), time.monotonic(), 0
    with launching([job for _, job in todo], jobs, ray, notify) as launcher:
        pending = {launcher.submit(job): (entry, job) for entry, job in todo}
        while pending:
            for future in wait(pending, PROGRESS_SECONDS, FIRST_COMPLETED).done:
                entry, job = pending.pop(future)
                entry.error, ended, shown_at = future.result(), ended + 1, time.monotonic()
                outcome = f"FAILED: {entry.error} (see {job.log})" if entry.error else "done"
                notify(f"[{ended}/{len(todo)}] {entry.variant} on {entry.env}, seed {entry.seed}: {outcome}")
            if time.monotonic() - shown_at >= PROGRESS_SECONDS:
                shown_at = time.monotonic()
                notify(f"[{ended}/{len(todo)}] {sum(job.steps_done() for _, job in todo):,} of {budget:,} steps")


def _merged_entries(plan: Plan, earlier: list[Entry]) -> list[Entry]:
    """Earlier runs keep their place, so that a variant keeps its colour, and take the plan's spelling of names."""
    planned = [entry for entry, _ in plan.runs]
    names = {entry.path.parent: entry.variant for entry in planned}
    for entry in earlier:
        entry.variant = names.get(entry.path.parent, entry.variant)
    by_path = {entry.path: entry for entry in planned}
    if all(entry.path in by_path for entry in earlier):
        return planned
    return list(({entry.path: entry for entry in earlier} | by_path).values())


def _merged_left_out(plan: Plan, folder: StudyFolder) -> list[LeftOut]:
    earlier = folder.read_manifest().left_out if folder.manifest_file.exists() else []
    planned = {(each.env, each.variant) for each in plan.left_out} | {(run.env, run.variant) for run, _ in plan.runs}
    return [*(each for each in earlier if (each.env, each.variant) not in planned), *plan.left_out]


def commands(
    study: StudySource = None, *, out: str | os.PathLike[str], notify: Notify = silent, **choices: Any
) -> list[str]:
    """A shell command for each run that `compare`, with the same arguments, has yet to train. Nothing is written."""
    folder = StudyFolder(out)
    plan = plan_study(study, folder.path, **choices)
    _refuse_changes(folder, plan, folder.earlier_runs())
    for each in plan.left_out:
        notify(str(each))
    return [job.command() for _, job in _in_launch_order(plan) if not job.is_trained()]


def compare(
    study: StudySource = None,
    *,
    out: str | os.PathLike[str],
    envs: Sequence[str] = (),
    algos: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    steps: int | str | None = None,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    notify: Notify = silent,
) -> Comparison:
    """Run `study`, a YAML file or a mapping with the same keys, and write its report. The other arguments win over it.

    Finished runs are skipped and the others resume. A run that fails raises nothing: see `failures`.
    """
    folder = StudyFolder(out)
    plan = plan_study(study, folder.path, envs, algos, seeds, settings, steps)
    with RunFolder(out).locked():
        earlier = folder.earlier_runs()
        _refuse_changes(folder, plan, earlier)
        left_out = _merged_left_out(plan, folder)
        manifest = Manifest(baselines=plan.baselines, left_out=left_out, runs=_merged_entries(plan, earlier))
        folder.write_manifest(manifest)
        todo = [(entry, job) for entry, job in _in_launch_order(plan) if not job.is_finished()]
        notify(f"{len(plan.runs)} runs in {folder.path}: {len(plan.runs) - len(todo)} finished, {len(todo)} to do.")
        for each in plan.left_out:
            notify(str(each))
        try:
            if todo:
                _launch(todo, jobs, ray, notify)
        finally:
            folder.write_manifest(manifest)
        summary = report_study(folder.path, notify)
    return Comparison(summary, folder.report, {job.log: entry.error for entry, job in todo if entry.error})
