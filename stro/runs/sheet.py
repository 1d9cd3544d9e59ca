"""Read a CSV log that may still be growing, or that a person has saved again. This module loads without torch."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stro.errors import InputError

DELIMITERS = ",;\t"
# Notes in another encoding pass through as the bytes that they were.
TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
# How a row starts when a program wrote it. A power cut can leave zero bytes in its place.
ROW_START = re.compile(rf"[-\d\0{DELIMITERS}]")
BLANK = f'{DELIMITERS}" \r\n'


def _records(lines: list[str], delimiter: str) -> Iterator[str]:
    """A quoted cell may hold line breaks."""
    reader, start = csv.reader(lines, delimiter=delimiter), 0
    for _ in reader:
        yield "".join(lines[start : reader.line_num])
        start = reader.line_num


class Sheet:
    """The columns are found by name, in any order and among any others. A missing or empty file has no rows.

    `head` is the text up to the end of the header, and `records` the rows after it, blank ones included, as they stand
    in the file. A last row that is still being written, or that a crash cut short, is left out.
    """

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path = path
        try:
            data = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.size, text = len(data), data.decode(**TEXT)
        lines = io.StringIO(text if text.strip() else ",".join(wanted) + "\n", newline="").readlines()
        try:
            start = self._find_header(lines, wanted) + 1
            self.head = "".join(lines[:start])
            self.records = list(_records(lines[start:], self.delimiter)) if '"' in text else lines[start:]
        except csv.Error as error:
            raise InputError(f"{path} is damaged: {error}.") from None
        if self.records and self._is_unfinished(self.records[-1], wanted):
            self.records.pop()
        self.rows = [record for record in self.records if record.strip(BLANK)]
        # Unquoted decimal commas would shift every number.
        wide = (row for row in self.rows if row.count(self.delimiter) >= len(self.names))
        if odd := next((row for row in wide if any(map(str.strip, self.cells(row)[len(self.names) :]))), None):
            raise InputError(f"{path} is damaged: the row {odd.strip()[:60]!r} has more cells than the header.")

    def _find_header(self, lines: list[str], wanted: Sequence[str]) -> int:
        nearest = list(wanted)
        for number, line in enumerate(lines):
            for self.delimiter in DELIMITERS:
                self.names = [name.strip().lower() for name in self.cells(line.removeprefix("\ufeff"))]
                if not (missing := [name for name in wanted if name not in self.names]):
                    if twice := next((name for name in wanted if self.names.count(name) > 1), None):
                        raise InputError(f"{self.path} has two columns named {twice!r}. Rename one.")
                    return number
                nearest = min(nearest, missing, key=len)
        raise InputError(f"{self.path} has no header with the column {nearest[0]!r}. It should be CSV in UTF-8.")

    def _is_unfinished(self, record: str, wanted: Sequence[str]) -> bool:
        if record.endswith(("\n", "\r")) or not ROW_START.match(record):
            return False
        cells = self.cells(record)
        return len(cells) < len(self.names) or (not cells[-1] and self.names[-1] in wanted)

    def cells(self, row: str) -> list[str]:
        return next(csv.reader([row], delimiter=self.delimiter, skipinitialspace=True), [])

    def read(self, kinds: Mapping[str, Any]) -> np.ndarray:
        """The named columns of `rows`, as a structured array. A column of kind `object` holds words, in lower case."""
        dtype = np.dtype(list(kinds.items()))
        if not self.rows:
            return np.empty(0, dtype)
        # Spreadsheets write semicolons where the comma is the decimal sign.
        rows = [row.replace(",", ".") for row in self.rows] if self.delimiter == ";" else self.rows
        places = [self.names.index(name) for name in kinds]
        try:
            table = np.loadtxt(rows, dtype, None, self.delimiter, quotechar='"', usecols=places, ndmin=1)
        except ValueError as error:
            raise InputError(f"{self.path} is damaged: {error}") from None
        for name in (name for name, kind in kinds.items() if kind is object):
            table[name] = [word.strip(' "').lower() for word in table[name]]
        if "step" in kinds and (odd := table["step"][np.round(table["step"]) != table["step"]]).size:
            raise InputError(f"{self.path} has the step {odd[0]}. Write whole numbers, without separators.")
        return table

    def read_in_order(self, kinds: Mapping[str, Any]) -> np.ndarray:
        """As `read` with `step`, in the order in which a run wrote the rows."""
        table = self.read({"step": float, **kinds})
        return table[np.lexsort([table["seconds"], table["step"]] if "seconds" in kinds else [table["step"]])]
