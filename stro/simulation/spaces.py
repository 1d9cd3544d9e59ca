"""Convert any fixed-size Gymnasium space to one that SB3 takes, and actions back.

Conversions work on one item or on a batch, so training, `predict`, evaluation and export share them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from stro.errors import InputError

Path = tuple[str | int, ...]
# An integer Box action becomes a choice among its values, up to this many for each entry. Past it, it is rounded.
MAX_CHOICES = 32
# SB3 stores Dict keys as attributes of a torch ModuleDict, where these are taken.
RESERVED_KEYS = frozenset(
    {"apply", "bfloat16", "buffers", "children", "clear", "compile", "cpu", "cuda", "double", "eval", "float"}
    | {"forward", "half", "ipu", "items", "keys", "modules", "mtia", "parameters", "pop", "state_dict", "to"}
    | {"train", "training", "type", "update", "values", "xpu"}
)


def is_image(space: gym.Space) -> bool:
    """SB3's definition."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))


def leaves(space: gym.Space, role: str, path: Path = ()) -> Iterator[tuple[Path, gym.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, role, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise InputError(
            f"The {role} space holds {space}, which has no fixed size. "
            "Wrap the environment so that it uses Box, Discrete, MultiDiscrete or MultiBinary."
        )


def has_images(space: gym.Space) -> bool:
    return any(is_image(leaf) for _, leaf in leaves(space, "observation"))


@dataclass(frozen=True)
class Leaf:
    """One array of a space. In SB3's terms it is `raw - offset`, reshaped to `inner`."""

    path: Path
    raw: gym.Space
    inner: gym.Space
    offset: np.ndarray | int = 0

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def size(self) -> int:
        return int(np.prod(self.raw.shape or ()))


def _counted_leaf(path: Path, raw: gym.Space) -> Leaf | None:
    if isinstance(raw, spaces.Discrete):
        return Leaf(path, raw, spaces.Discrete(int(raw.n)), int(raw.start))
    if isinstance(raw, spaces.MultiDiscrete):
        return Leaf(path, raw, spaces.MultiDiscrete(raw.nvec.ravel()), raw.start.astype(np.int64))
    if isinstance(raw, spaces.MultiBinary):
        return Leaf(path, raw, spaces.MultiBinary(int(np.prod(raw.shape))))
    return None


def _float_box(raw: spaces.Box) -> spaces.Box:
    if raw.dtype in (np.float32, np.float64) and raw.shape:
        return raw
    return spaces.Box(np.atleast_1d(raw.low).astype(np.float32), np.atleast_1d(raw.high).astype(np.float32))


def _observation_leaf(path: Path, raw: Any) -> Leaf:
    return _counted_leaf(path, raw) or Leaf(path, raw, raw if is_image(raw) else _float_box(raw))


def _action_leaf(path: Path, raw: Any) -> Leaf:
    if counted := _counted_leaf(path, raw):
        return counted
    if not (np.isfinite(raw.low).all() and np.isfinite(raw.high).all()):
        raise InputError(
            f"The action space {raw} is unbounded. Give the Box finite bounds that hold every useful action."
        )
    choices = raw.high.astype(float) - raw.low + 1
    if raw.dtype.kind != "f" and choices.max() <= MAX_CHOICES:
        return Leaf(path, raw, spaces.MultiDiscrete(choices.ravel().astype(int)), raw.low.astype(np.int64))
    return Leaf(path, raw, _float_box(raw))


class MixedBox(spaces.Box):
    """Continuous entries, then the index of each choice. To SB3, whose buffers have no mixed space, it is a Box."""

    def __init__(self, continuous: spaces.Box, sizes: list[int]) -> None:
        self.continuous, self.sizes = continuous, sizes
        low, high = [*continuous.low, *[0] * len(sizes)], [*continuous.high, *np.subtract(sizes, 1)]
        super().__init__(np.array(low, np.float32), np.array(high, np.float32), dtype=np.float32)


def choice_sizes(space: Any) -> list[int]:
    """The number of options of each discrete entry of an action, in a space that SB3 takes."""
    if isinstance(space, spaces.Box):
        return space.sizes if isinstance(space, MixedBox) else []
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    return space.nvec.tolist() if space.shape else [int(space.n)]


def _joint_action_space(parts: list[Leaf]) -> gym.Space:
    sizes = [size for leaf in parts for size in choice_sizes(leaf.inner)]
    if not (boxes := [leaf.inner for leaf in parts if isinstance(leaf.inner, spaces.Box)]):
        return spaces.MultiDiscrete(sizes)
    low, high = (np.concatenate([getattr(box, end).ravel() for box in boxes]) for end in ("low", "high"))
    continuous = spaces.Box(low.astype(np.float32), high.astype(np.float32))
    return MixedBox(continuous, sizes) if sizes else continuous


def _key(leaf: Leaf) -> str:
    plain = re.fullmatch(r"[^._][^.]*", leaf.name) and leaf.name not in RESERVED_KEYS
    return leaf.name if plain else "key:" + leaf.name.replace(".", ":")


def _rebuild(space: gym.Space, values: dict[Path, Any], path: Path = ()) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuild(part, values, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuild(part, values, (*path, i)) for i, part in enumerate(space))
    return values[path]


class SpaceAdapter:
    """Between an environment's `raw_` spaces and the ones that the policy sees."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.raw_observation_space, self.raw_action_space = observation_space, action_space
        # By the key in the policy's Dict; the one key is "" if the observation is a single array.
        self.observation_leaves = {
            _key(leaf) if leaf.path else "": leaf
            for leaf in (_observation_leaf(*found) for found in leaves(observation_space, "observation"))
        }
        inner = {key: leaf.inner for key, leaf in self.observation_leaves.items()}
        self.observation_space = inner[""] if "" in inner else spaces.Dict(list(inner.items()))
        if len({int(np.argmin(space.shape or ())) == 0 for space in inner.values() if is_image(space)}) > 1:
            raise InputError("Some images have their channels first and some last. SB3 needs one layout for all.")
        parts = [_action_leaf(*found) for found in leaves(action_space, "action")]
        # In the order of the policy's action, where continuous parts come first.
        self.action_leaves = sorted(parts, key=lambda leaf: not isinstance(leaf.inner, spaces.Box))
        self.nested_actions = bool(self.action_leaves[0].path)
        self.action_space = (
            _joint_action_space(self.action_leaves) if self.nested_actions else self.action_leaves[0].inner
        )
        self.keeps_observations = _same(self.observation_space, observation_space)
        self.keeps_actions = _same(self.action_space, action_space)

    def observation(self, raw: Any) -> Any:
        if self.keeps_observations:
            return raw
        converted = {}
        for key, leaf in self.observation_leaves.items():
            value = np.asarray(reduce(getitem, leaf.path, raw))
            batch = value.shape[: value.ndim - len(leaf.raw.shape or ())]
            converted[key] = (value - leaf.offset).astype(leaf.inner.dtype).reshape(batch + (leaf.inner.shape or ()))
        return converted.get("", converted)

    def action(self, inner: np.ndarray) -> Any:
        """The environment's action. A batch of nested actions becomes a list, with one item for each environment."""
        if self.keeps_actions:
            return inner
        batch = inner.shape[: inner.ndim - len(self.action_space.shape or ())]
        if batch and self.nested_actions:
            return [self.action(one) for one in inner]
        ends = np.cumsum([leaf.size for leaf in self.action_leaves])
        values = {}
        for leaf, value in zip(self.action_leaves, np.split(inner.reshape(*batch, -1), ends[:-1], -1), strict=True):
            value = value.reshape(batch + (leaf.raw.shape or ())) + leaf.offset
            value = np.asarray(value if np.issubdtype(leaf.raw.dtype, np.floating) else np.rint(value), leaf.raw.dtype)
            values[leaf.path] = value[()] if isinstance(leaf.raw, spaces.Discrete) else value
        return _rebuild(self.raw_action_space, values)


def _same(one: gym.Space, other: gym.Space) -> bool:
    return one == other and one.shape == other.shape and one.dtype == other.dtype
