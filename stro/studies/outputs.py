"""The files that a study or a search writes anew each time, and that a person may have edited since."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import RootModel

from stro.errors import InputError
from stro.files import keep_copy, write_text
from stro.runs.reporting import Notify
from stro.studies.folder import read_json

Digests = RootModel[dict[str, str]]


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


class Outputs:
    """`.written.json` has the digest of each file as it was written. A file that differs from it is somebody's work."""

    def __init__(self, folder: Path, notify: Notify) -> None:
        self.folder, self._notify, self._ledger = folder, notify, folder / ".written.json"
        self._digests: dict[str, str] = {}
        with suppress(InputError):  # without it, every file is kept
            self._digests = read_json(Digests, self._ledger).root

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    def _is_as_written(self, file: Path) -> bool:
        return self._digests.get(self._name(file)) == _digest(file)

    def keep(self, file: Path, reason: str) -> None:
        self._notify(f"{file} {reason}. The file as it was is in {keep_copy(file, self.folder)}.")

    @contextmanager
    def writing(self, *files: Path) -> Iterator[None]:
        for file in files:
            if file.exists() and not self._is_as_written(file):
                self.keep(file, "may hold edits of yours")
        yield
        self._digests |= {self._name(file): _digest(file) for file in files}
        write_text(self._ledger, Digests(self._digests).model_dump_json(indent=1) + "\n")

    def write_text(self, file: Path, text: str) -> None:
        with self.writing(file):
            write_text(file, text)

    def remove(self, *files: Path) -> None:
        for file in files:
            if file.exists() and self._is_as_written(file):
                file.unlink()
