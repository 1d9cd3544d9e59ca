"""The settings that list classes, each as `module:Class` or as `module:Class: {argument: value}`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue

FORMS = "write module:Class, or module:Class: {argument: value}"


def _entry(item: Any) -> Any:
    if isinstance(item, dict) and len(item) != 1:
        raise ValueError(f"{FORMS}, with the arguments indented under the class")
    name, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, None)
    if not isinstance(name, str):
        raise ValueError(f"{FORMS}. In Python, callback instances go to train(..., callbacks=)")
    if not (re.fullmatch(r"\w+(\.\w+)*:\w+", name) and isinstance(arguments, dict | None)):
        dotted = re.fullmatch(r"([\w.]+)\.(\w+)", name)
        raise ValueError(f"write {dotted[1]}:{dotted[2]}, with a colon before the class" if dotted else FORMS)
    return {name: arguments} if arguments else name


def _entries(value: Any) -> Any:
    return [_entry(item) for item in (value if isinstance(value, list | tuple) else [] if value is None else [value])]


ClassList = Annotated[list[str | dict[str, dict[str, JsonValue]]], BeforeValidator(_entries)]


def with_arguments(entries: ClassList) -> list[tuple[str, dict[str, Any]]]:
    return [(entry, {}) if isinstance(entry, str) else next(iter(entry.items())) for entry in entries]
