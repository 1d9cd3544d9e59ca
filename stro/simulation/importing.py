"""Import the modules and classes that settings name. No text is evaluated."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stro.errors import InputError, suggestion


def import_from_working_folder(module: str) -> Any:
    # Last on the path, so that the user's files cannot shadow installed packages.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{module!r} is not a module name. For envs/maze.py, write envs.maze:Maze-v0.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {module} from {folder}: {error}.") from error


def is_program(module: str) -> bool:
    """Whether it can hold nothing of the user's, while importing it might start something."""
    parts = module.split(".")
    return parts[0] in sys.stdlib_module_names or "__main__" in parts


def load_class(name: str, base: type, arguments: Mapping[str, Any], positional: int = 0) -> Any:
    """The subclass of `base` that `module:Class` names. It must take `arguments`, after so many `positional` ones."""
    module_name, _, class_name = name.partition(":")
    wrong_kind = InputError(f"{name} is not a subclass of {base.__module__.partition('.')[0]}'s {base.__name__}.")
    if is_program(module_name):
        raise wrong_kind
    module = import_from_working_folder(module_name)
    if (found := getattr(module, class_name, None)) is None:
        raise InputError(f"{module_name} has no class {class_name}.{suggestion(class_name, dir(module))}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise wrong_kind
    try:
        inspect.signature(found.__init__).bind(found, *[None] * positional, **arguments)
    except TypeError as error:
        raise InputError(f"The arguments of {name} do not fit: {error}.") from None
    return found
