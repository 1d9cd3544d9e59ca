"""The other columns of a run's episodes, such as `length` and `info/KEY`. This module loads without torch."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from stro.runs import infos
from stro.runs.folder import RunFolder
from stro.runs.logs import Episodes
from stro.runs.sheet import Sheet

INFO, SUCCESS = infos.PREFIX, infos.PREFIX + infos.SUCCESS
WORDS = {"true": 1.0, "false": 0.0}  # as SB3's Monitor writes them


def _number(cell: str) -> float:
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return WORDS.get(cell.strip().lower(), math.nan)


def column_names(sheet: Sheet) -> list[str]:
    """In their own case, which the sheet's `names` have lost."""
    return [name.strip() for name in sheet.cells(sheet.head.splitlines()[-1].removeprefix("\ufeff"))]


def read_numbers(sheet: Sheet, names: Iterable[str]) -> dict[str, np.ndarray]:
    """In the file's order, with NaN where a row has no number."""
    known = column_names(sheet)
    places = {name: known.index(name) for name in names}
    rows = list(map(sheet.cells, sheet.rows)) if places else []
    return {
        name: np.array([_number(row[i]) if i < len(row) else math.nan for row in rows]) for name, i in places.items()
    }


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """`info/` may be left out, and the case need not match."""
    bare, known = wanted.removeprefix(INFO), list(names)
    exact = next((name for name in (wanted, INFO + bare) if name in known), None)
    return exact or next((name for name in known if name.lower() in (wanted.lower(), INFO + bare.lower())), None)


def with_values(steps: np.ndarray, values: np.ndarray, seconds: np.ndarray) -> Episodes:
    """The episodes that have a finite value, which stands in place of their return."""
    known = np.isfinite(values)
    return Episodes(steps[known], values[known], seconds[known])


def episodes_sheet(folder: RunFolder) -> Sheet:
    return Sheet(folder.episodes, ("step", "seconds"))


def episodes_by(sheet: Sheet, names: Iterable[str]) -> dict[str, Episodes]:
    if not (columns := read_numbers(sheet, names)):
        return {}
    if SUCCESS in columns:
        columns[SUCCESS] = np.nan_to_num(columns[SUCCESS])  # as in `stro eval`, no word of success is a failure
    rows = sheet.read({"step": float, "seconds": float})
    order = np.lexsort([rows["seconds"], rows["step"]])
    return {
        name: with_values(rows["step"][order], values[order], rows["seconds"][order])
        for name, values in columns.items()
    }
