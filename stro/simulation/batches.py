"""Batches of observations, however nested, and copies of infos."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils

SCALARS = (bool, int, float, str, bytes, type(None), np.number, np.bool_)


def stacker(space: gym.Space) -> Callable[[list[Any]], Any]:
    """A function that copies a list of observations into one new batch."""
    if isinstance(space, spaces.Dict):
        parts = {key: stacker(part) for key, part in space.items()}
        return lambda items: {key: stack([item[key] for item in items]) for key, stack in parts.items()}
    if isinstance(space, spaces.Tuple):
        return lambda items: utils.concatenate(space, items, utils.create_empty_array(space, len(items)))  # type: ignore[arg-type]
    shape = (-1, *(space.shape or ()))
    return lambda items: np.array(items, space.dtype).reshape(shape)


def concatenate(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: concatenate([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(concatenate(column) for column in zip(*parts, strict=True))
    return np.concatenate(parts)


def row(batch: Any, index: int | slice) -> Any:
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    return tuple(row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def fresh(space: gym.Space, batch: Any) -> Any:
    """A copy of a batch, in arrays of the space's types."""
    if isinstance(space, spaces.Dict):
        return {key: fresh(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fresh(*pair) for pair in zip(space, batch, strict=True))
    return np.array(batch, space.dtype)


def copied(info: dict[str, Any]) -> dict[str, Any]:
    """A deep copy, several times quicker than `deepcopy` where most values are numbers."""
    if type(info) is not dict:
        return deepcopy(info)
    return {key: value if isinstance(value, SCALARS) else deepcopy(value) for key, value in info.items()}
