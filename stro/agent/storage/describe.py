"""Spaces and constructor arguments as plain data, for the model file."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from stro.agent.storage.migrations import MOVED_MODULES
from stro.errors import InputError

LIBRARIES = ("torch.", "stable_baselines3.", "stro.")
# A file can name a class only of the kind that its place calls for. Anywhere else, a class must be a torch module.
CLASS_KINDS: dict[str, type] = {
    "policy": BasePolicy,
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": torch.optim.Optimizer,
    "rollout_buffer_class": BaseBuffer,
}


def describe_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: describe_space(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [describe_space(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": {"n": space.n}}
    for kind, names in {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}.items():
        if isinstance(space, getattr(spaces, kind)):
            return {kind: {name: getattr(space, name) for name in names} | {"dtype": str(space.dtype)}}
    raise TypeError(f"cannot store the space {space}")


def build_space(description: dict[str, Any]) -> spaces.Space:
    ((kind, content),) = description.items()
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in content.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, content))
    arrays = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {array.__name__: array for array in arrays}[kind](**content)


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(cloudpickle.dumps(value), np.uint8)


def _is_atom(value: Any) -> bool:
    numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value is None or numeric or type(value) in (bool, int, float, str, torch.Tensor)


def _is_mapping(value: Any) -> bool:
    return type(value) in (dict, OrderedDict) and all(isinstance(key, str | int) for key in value)


def is_data(value: Any) -> bool:
    """Whether it is stored without a pickle or a class."""
    if _is_mapping(value) or type(value) in (list, tuple):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    return _is_atom(value)


def describe(value: Any, name: str = "") -> Any:
    """Data stays data, and a class becomes its name. The rest is pickled, to be opened only when trusted."""
    if _is_mapping(value):
        return {"items": {key: describe(item, key) for key, item in value.items()}}
    if type(value) in (list, tuple):
        return type(value)(describe(item, name) for item in value)
    if _is_atom(value):
        return value
    if isinstance(value, type) and issubclass(value, CLASS_KINDS.get(name, nn.Module)):
        spare = None if value.__module__.startswith(LIBRARIES) else _pickled(value)
        return {"class": value.__qualname__, "module": value.__module__, "pickle": spare}
    return {"pickle": _pickled(value)}


def _descendants(base: Any) -> Iterator[type]:
    yield base
    for child in base.__subclasses__():
        yield from _descendants(child)


def _imported_class(base: type, name: str, module: str) -> type | None:
    """Search the classes that the program has defined or imported. Nothing is imported for the file's sake."""
    namesakes = [found for found in dict.fromkeys(_descendants(base)) if found.__qualname__ == name]
    # torch.export leaves behind subclasses that copy their parent's name.
    namesakes = [found for found in namesakes if set(found.__bases__).isdisjoint(namesakes)]
    exact = [found for found in namesakes if found.__module__ == MOVED_MODULES.get(module, module)]
    # A script's class is in __main__ when it runs, and in the script's module when another program imports it.
    moved = [
        found
        for found in namesakes
        if "__main__" in (module, found.__module__) and not found.__module__.startswith(LIBRARIES)
    ]
    return exact[-1] if exact else moved[0] if len(moved) == 1 else None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED_MODULES.get(module, module), name)


def rebuild(description: Any, trusted: bool, name: str = "") -> Any:
    if isinstance(description, list | tuple):
        return type(description)(rebuild(item, trusted, name) for item in description)
    if not isinstance(description, dict):
        return description
    if "items" in description:
        return {key: rebuild(item, trusted, key) for key, item in description["items"].items()}
    need = f"The model's {name} is a Python object, and unpickling it can run any code. Pass"
    if "class" in description:
        if found := _imported_class(CLASS_KINDS.get(name, nn.Module), description["class"], description["module"]):
            return found
        need = f"The model's {name} is {description['module']}.{description['class']}. Import that class first, or pass"
    if not trusted or description["pickle"] is None:
        raise InputError(f"{need} trusted=True if you trust the file.")
    return _Unpickler(io.BytesIO(description["pickle"].tobytes())).load()
