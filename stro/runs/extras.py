"""Checks that come before a command makes a file with an optional package."""

import os
from importlib.util import find_spec
from pathlib import Path

from stro.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f"This needs {module}, which is not installed. In stro's folder, run: pip install '.[{extra}]'"
            )


def output_file(file: str | os.PathLike[str], suffix: str) -> Path:
    """The suffix keeps a slip from overwriting a file of another kind, such as the model."""
    path = Path(file)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file that ends in {suffix}.")
    if path.suffix.lower() != suffix:
        raise InputError(f"Cannot write {path}: the file's name must end in {suffix}.")
    if blocker := next((parent for parent in path.parents if parent.is_file()), None):
        raise InputError(f"Cannot write {path}: {blocker} is a file, not a folder.")
    return path
