"""A run's CSV logs: what they hold, and how they grow. This module loads without torch."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stro.errors import InputError
from stro.files import keep_copy, replacing
from stro.runs.folder import RunFolder
from stro.runs.infos import MAX_KEYS, PREFIX, Numbers
from stro.runs.reporting import Notify
from stro.runs.sheet import TEXT, Sheet

EPISODE_COLUMNS = ("step", "return", "length", "seconds")
EVALUATION_COLUMNS = ("step", "mean", "std", "capped")
# The column and values that mark a row of updates.csv as leaving the policy as it was.
VAIN_UPDATES = {"stro": ("verdict", ["initial", "rejected", "skipped"]), "trpo": ("is_line_search_success", ["0"])}


class Episodes(NamedTuple):
    """In the order in which they ended."""

    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray

    def checked(self, path: Path) -> "Episodes":
        if not np.isfinite(self).all():
            raise InputError(f"{path} holds a number that is not finite.")
        return self


def episodes_in(sheet: Sheet) -> Episodes:
    rows = sheet.read_in_order({"return": float, "seconds": float})
    return Episodes(rows["step"], rows["return"], rows["seconds"]).checked(sheet.path)


def require_rows(path: Path, found: int, written: int | None) -> None:
    """`written` is the count at the last checkpoint, which older runs did not record."""
    if written not in (None, found):
        state = f"has {found:,} rows up to the last checkpoint" if path.exists() else "is missing"
        raise InputError(f"{path} {state}, and the run wrote {written:,} rows there. Restore it.")


def read_episodes(folder: RunFolder) -> Episodes:
    info = folder.read_info()  # first, since a run that is under way writes it last
    episodes = episodes_in(Sheet(folder.episodes, ("step", "return", "seconds")))
    if episodes.steps.size and not folder.info_file.exists():
        raise InputError(f"{folder.info_file} is missing. Restore it, or let `stro resume` write it again.")
    require_rows(folder.episodes, int((episodes.steps <= info.steps).sum()), info.rows.get(folder.episodes.name))
    return episodes


def is_untrained(folder: RunFolder, algo: str) -> bool:
    """Whether updates.csv shows that the run's policy is still its first. A missing file shows nothing."""
    if not folder.updates.exists():
        return False
    if algo not in VAIN_UPDATES:
        return not Sheet(folder.updates, ["step"]).rows
    column, vain = VAIN_UPDATES[algo]
    return all(cell in vain for cell in Sheet(folder.updates, [column]).read({column: object})[column])


class Log:
    """A log that goes on after `last_step`, in the layout that its file has now. Only `opened` changes the file.

    A number from `info` gets its column when it first appears.
    """

    def __init__(self, path: Path, columns: Sequence[str], last_step: int) -> None:
        self.path, self.columns, self.sheet = path, columns, Sheet(path, columns)
        self.steps = self.sheet.read({"step": float})["step"]
        self._later = set(compress(self.sheet.rows, self.steps > last_step))
        self.rows = int((self.steps <= last_step).sum())
        self._newline = self.sheet.head[len(self.sheet.head.rstrip("\r\n")) :] or "\n"
        self._decimal_comma = self.sheet.delimiter == ";" and any(re.search(r"\d,\d", row) for row in self.sheet.rows)
        header = self.sheet.cells(io.StringIO(self.sheet.head, newline="").readlines()[-1].removeprefix("\ufeff"))
        # Keys of `info` may differ only in case.
        self._names = [cell.strip() if cell.strip().startswith(PREFIX) else cell.strip().lower() for cell in header]

    def _has_notes(self, row: str) -> bool:
        cells = zip(self.sheet.names, self.sheet.cells(row), strict=False)
        return any(cell.strip() for name, cell in cells if name not in self.columns and not name.startswith(PREFIX))

    @contextmanager
    def opened(self, notify: Notify) -> Iterator[None]:
        """Drops the rows after `last_step`, which the run is about to write again. The others keep their every byte."""
        if any(map(self._has_notes, self._later)):
            copy = keep_copy(self.path, self.path.parent)
            notify(f"{self.path} has cells of yours in rows after the checkpoint. The file as it was is in {copy}.")
        text = "".join([self.sheet.head, *(record for record in self.sheet.records if record not in self._later)])
        data = (text if text.endswith(("\n", "\r")) else text + self._newline).encode(**TEXT)
        if not self.path.exists() or data != self.path.read_bytes():
            with replacing(self.path) as file:
                file.write(data)
        self._file = self.path.open("ab")
        try:
            yield
        finally:
            self._file.close()

    def _widen(self, names: list[str]) -> None:
        """Add columns at the right. Each line keeps its text, and so a person's cells stay where they are."""
        sheet = Sheet(self.path, self.columns)
        delimiter, width = sheet.delimiter, len(self._names) + len(names)

        def extended(line: str, more: str) -> str:
            return line.rstrip("\r\n") + more + self._newline

        lines = [extended(sheet.head, "".join(delimiter + name for name in names))]
        lines += [extended(row, delimiter * (width - len(sheet.cells(row)))) for row in sheet.records]
        self._file.close()
        with replacing(self.path) as file:
            file.write("".join(lines).encode(**TEXT))
        self._file = self.path.open("ab")
        self._names += names

    def _cell(self, value: Any) -> str:
        text = f"{value:.10g}" if isinstance(value, float) else str(value)
        return text.replace(".", ",") if self._decimal_comma else text

    def append(self, rows: Sequence[Sequence[Any]], infos: Sequence[Numbers] = ()) -> None:
        """`infos` has an item for each row, or none."""
        extras = [{PREFIX + key: value for key, value in numbers.items()} for numbers in infos]
        new = [name for name in dict.fromkeys(chain.from_iterable(extras)) if name not in self._names]
        if new := new[: max(MAX_KEYS - sum(name.startswith(PREFIX) for name in self._names), 0)]:
            self._widen(new)
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.sheet.delimiter, lineterminator=self._newline)
        for row, extra in zip(rows, extras or [{}] * len(rows), strict=True):
            values = dict(zip(self.columns, row, strict=True)) | extra
            writer.writerow(self._cell(values[name]) if name in values else "" for name in self._names)
            self.rows += 1
        self._file.write(text.getvalue().encode())
        self._file.flush()

    def sync(self) -> int:
        """Put the rows on the disk, and return the file's size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size
