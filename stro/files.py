"""Replace a file so that a crash at any moment leaves the old one or the new one, and nothing is lost."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def remove_leftovers(path: Path) -> None:
    """Remove what killed processes left of `replacing(path)`. The caller must know that none is still at it."""
    for file in path.parent.glob(".*.partial"):
        if re.fullmatch(rf"\.{re.escape(path.name)}\.\d+\.partial", file.name):
            file.unlink()


def keep_copy(file: Path, folder: Path) -> Path:
    """Copy `file` to a new name under `folder`/kept."""
    (kept := folder / "kept").mkdir(exist_ok=True)
    names = (kept / (f"{file.stem}-{number}{file.suffix}" if number > 1 else file.name) for number in count(1))
    return Path(shutil.copy2(file, next(name for name in names if not name.exists())))
