"""Read YAML as people type it, within limits, and evaluate none of it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter

from stro.errors import InputError
from stro.files import replacing

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_NODES = 10_000  # with each alias counted as what it stands for
DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)+([eE][-+]?\d+|[kKmM])?")
# What stands under these keys is for the user's own code, so a name there means nothing to stro.
PASSED_ON = ("env_kwargs", "wrappers", "callbacks")
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class _Fault(Exception):
    pass


class _Representer(RoundTripRepresenter):
    """Writes null where ruamel would leave the value blank."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def _check_depth(data: bytes | str) -> None:
    """Before composing, which recurses."""
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(data):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _Fault(TOO_DEEP)


def _vet(root: Any) -> None:
    """Bound the work of building the values, and settle what a person means by some plain words."""
    stack = [(root, 1, "", False)]
    for _ in range(MAX_NODES):
        if not stack:
            return
        node, depth, name, passed_on = stack.pop()
        if depth > MAX_DEPTH + 1:
            raise _Fault(TOO_DEEP)
        if isinstance(node, SequenceNode):
            stack += [(child, depth + 1, name, passed_on) for child in node.value]
        elif isinstance(node, MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise _Fault(f"has a key on line {key.start_mark.line + 1} that is not a word")
                if key.value in seen:
                    raise _Fault(f"repeats the key {key.value} on line {key.start_mark.line + 1}. Keep one of them")
                seen.add(key.value)
                stack.append((value, depth + 1, key.value, passed_on or key.value.partition(".")[0] in PASSED_ON))
        elif node.style is None:
            _vet_plain(node, name, passed_on)
    raise _Fault(f"holds more than {MAX_NODES:,} values, with its aliases written out")


def _vet_plain(node: ScalarNode, name: str, passed_on: bool) -> None:
    if DECIMAL_COMMA.fullmatch(node.value):
        raise _Fault(
            f"has a comma in {name + ': ' if name else ''}{node.value}. "
            "Write a decimal with a point, a large number without separators, and a list in [ ]"
        )
    if node.value == "None":
        node.tag = "tag:yaml.org,2002:null"
    elif name == "steps" and not passed_on:
        node.tag = "tag:yaml.org,2002:str"  # as a float, 100.000 would pass for 100


def parse_yaml(data: bytes | str, source: str) -> Any:
    try:
        _check_depth(data)
        yaml = YAML(typ="safe", pure=True)
        if (root := yaml.compose(data)) is None:
            return None
        _vet(root)
        return yaml.constructor.construct_document(root)
    except _Fault as fault:
        raise InputError(f"{source} {fault}.") from None
    except MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\xa0" in data if isinstance(data, str) else b"\xc2\xa0" in data
        hint = " It holds a non-breaking space: retype that as a plain one." if pasted else ""
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}.{hint}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a file of settings.")
    values = parse_yaml(data, str(path))
    if values is not None and not (isinstance(values, dict) and all(isinstance(key, str) for key in values)):
        raise InputError(f"{path} should hold lines such as `gamma: 0.99`, with a space after the colon.")
    return values or {}


def change_values(path: Path, changes: Mapping[str, Any]) -> None:
    """Set keys in a file that `read_mapping` accepts. Its comments and the order of its lines stay."""
    yaml = YAML()
    yaml.Representer, yaml.preserve_quotes, yaml.width = _Representer, True, MAX_BYTES
    values = yaml.load(path.read_bytes())
    values.update(changes)
    with replacing(path) as file:
        yaml.dump(values, file)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE texts, with VALUE in YAML. A dotted key, such as `env_kwargs.config.size`, nests."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip().removeprefix("\ufeff") for part in assignment.partition("="))
        if not (key and equals and text):
            raise InputError(f"--set takes KEY=VALUE, such as gamma=0.99, not {assignment!r}.")
        *outer, last = parts = key.split(".")
        if not all(parts) or len(parts) > MAX_DEPTH:
            raise InputError(f"--set {key} needs a name between its dots, and has at most {MAX_DEPTH} levels.")
        place: Any = values
        for part in outer:
            place = place.setdefault(part, {}) if isinstance(place, dict) else None
        if not isinstance(place, dict) or last in place:
            raise InputError(f"--set repeats the key {key}. Keep one of them.")
        name = parts[0] if key == "steps" or parts[0] in PASSED_ON else "value"
        place[last] = parse_yaml(f"{name}: {text}", f"--set {key}").popitem()[1]
    return values
