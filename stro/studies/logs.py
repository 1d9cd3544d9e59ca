"""Read SB3's Monitor files, and the settings of many runs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import append_fields

from stro.errors import InputError
from stro.runs.folder import RunFolder
from stro.runs.logs import Episodes
from stro.runs.sheet import Sheet
from stro.studies.columns import INFO, column_names, read_numbers, with_values

MONITOR_COLUMNS = {"r": float, "l": float, "t": float}
MONITOR_NAMES = {"r": "return", "l": "length", "t": "seconds"}


def _monitor_header(file: Path) -> tuple[float, str]:
    """When the environment was made, and its id."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.readline()
    try:
        header = json.loads(first.removeprefix("#"))
        return float(header["t_start"]), str(header.get("env_id"))
    except (ValueError, KeyError, TypeError):
        raise InputError(f'{file} is not a Monitor file, whose first line starts with #{{"t_start".') from None


def monitor_columns(file: Path) -> dict[str, str]:
    """The file's own name for each column, by the name that it would have in episodes.csv."""
    _monitor_header(file)
    names = filter(None, column_names(Sheet(file, list(MONITOR_COLUMNS))))
    return {MONITOR_NAMES.get(name.lower(), INFO + name): name for name in names}


def _monitor_rows(file: Path, column: str) -> np.ndarray:
    """Time runs backwards where a second Monitor has appended its rows, and also where a person has sorted them."""
    rows = (sheet := Sheet(file, list(MONITOR_COLUMNS))).read(MONITOR_COLUMNS)
    values = rows["r"]
    if column != "return":
        own = monitor_columns(file).get(column)
        values = read_numbers(sheet, [own])[own] if own else np.full(len(rows), np.nan)
    rows = append_fields(rows, "value", values, usemask=False)
    if any((np.diff(rows[name]) > 0).any() != (np.diff(rows[name]) < 0).any() for name in MONITOR_COLUMNS):
        return rows[np.argsort(rows["t"], kind="stable")]
    rows["t"] = np.maximum.accumulate(rows["t"])
    return rows


def read_monitors(files: Sequence[Path], column: str = "return") -> tuple[str | None, Episodes]:
    """The env's id, and the episodes of one run whose environments each wrote one of `files`."""
    starts, envs = zip(*map(_monitor_header, files), strict=True)
    parts = [_monitor_rows(file, column) for file in files]
    for part, start in zip(parts, starts, strict=True):
        part["t"] += start - min(starts)
    rows = np.concatenate(parts)
    rows = rows[np.argsort(rows["t"], kind="stable")]
    episodes = Episodes(np.cumsum(rows["l"]), rows["r"], rows["t"]).checked(files[0])
    return None if envs[-1] == "None" else envs[-1], with_values(episodes.steps, rows["value"], episodes.seconds)


class SettingsReader:
    """A run's flat settings without its seed. YAML is slow to parse, so runs that differ in nothing else share it."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, ...], dict[str, Any]] = {}

    def __call__(self, folder: RunFolder) -> dict[str, Any]:
        key = tuple(line for line in folder.config_file.read_bytes().splitlines() if not line.startswith(b"seed:"))
        if key not in self._known:
            self._known[key] = {name: value for name, value in folder.read_config().flat().items() if name != "seed"}
        return self._known[key]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The settings that changed and can change a result or a time, in words."""
    keys = [key for key in new if key in old and key not in ("seed", "checkpoint_seconds") and old[key] != new[key]]
    return ", ".join(f"{key} {json.dumps(old[key])} (now {json.dumps(new[key])})" for key in keys[:4])
