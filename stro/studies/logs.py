"""Read the episodes of run folders and of SB3's Monitor files, which may still be growing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stro.errors import InputError
from stro.runs.folder import RunFolder


class Episodes(NamedTuple):
    """In the order in which they ended."""

    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8.") from None


def _columns(path: Path, lines: list[str], kinds: dict[str, Any]) -> np.ndarray:
    header, *rows = [line for line in lines if line.strip()] or [",".join(kinds)]
    names = [name.strip('" ') for name in header.split(",")]
    if missing := [name for name in kinds if name not in names]:
        raise InputError(f"{path} has no column {missing[0]!r} in its header, which should be separated by commas.")
    if rows and (rows[-1].count(",") < len(names) - 1 or (rows[-1].endswith(",") and names[-1] in kinds)):
        rows.pop()  # still being written, or cut short by a crash
    # Decimal commas would shift every number. A Monitor's extra columns may hold commas, in quotes.
    if odd := next((row for row in rows if row.count(",") >= len(names) and '"' not in row), None):
        raise InputError(f"{path} is damaged: the row {odd[:60]} has more commas than the header.")
    dtype = np.dtype(list(kinds.items()))
    if not rows:
        return np.empty(0, dtype)
    try:
        wanted = [names.index(name) for name in kinds]
        return np.loadtxt(rows, dtype, comments=None, delimiter=",", quotechar='"', usecols=wanted, ndmin=1)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_columns(path: Path, kinds: dict[str, Any]) -> np.ndarray:
    """The named columns of a run's CSV file, as a structured array. A run that has just begun has no rows."""
    return _columns(path, _lines(path) if path.exists() else [], kinds)


def _checked(path: Path, *columns: np.ndarray) -> Episodes:
    if not np.isfinite(columns).all():
        raise InputError(f"{path} holds a number that is not finite.")
    return Episodes(*columns)


def read_episodes(folder: RunFolder) -> Episodes:
    rows = read_columns(folder.episodes, {"step": float, "return": float, "seconds": float})
    return _checked(folder.episodes, rows["step"], rows["return"], rows["seconds"])


def read_monitors(files: Sequence[Path]) -> tuple[str | None, Episodes]:
    """The env's id, and the episodes of one run whose environments each wrote one of `files`."""
    parts, starts = [], []
    for file in files:
        first, *lines = _lines(file) or [""]
        try:
            header = json.loads(first.removeprefix("#"))
            starts.append(float(header["t_start"]))
        except (ValueError, KeyError, TypeError):
            raise InputError(f'{file} is not a Monitor file, whose first line starts with #{{"t_start".') from None
        parts.append(_columns(file, lines, {"r": float, "l": float, "t": float}))
    for part, start in zip(parts, starts, strict=True):
        part["t"] = np.maximum.accumulate(part["t"]) + (start - min(starts))
    rows = np.concatenate(parts)
    rows = rows[np.argsort(rows["t"], kind="stable")]
    env = str(header.get("env_id"))
    return None if env == "None" else env, _checked(files[0], np.cumsum(rows["l"]), rows["r"], rows["t"])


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
