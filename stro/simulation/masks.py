"""Find an environment's action masks. This module loads without torch.

A mask has one entry for each option of each discrete entry of the action, side by side, as in sb3-contrib.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Literal

import numpy as np

from stro.errors import InputError, SimulationError
from stro.simulation.spaces import SpaceAdapter, choice_sizes

KEY, METHOD = "action_mask", "action_masks"
Info = dict[str, Any]


def _entries(mask: Any) -> np.ndarray:
    nested = isinstance(mask, list | tuple) and not all(map(np.isscalar, mask[:1]))
    return np.concatenate([_entries(part) for part in mask if part is not None]) if nested else np.ravel(mask)


def checked_masks(masks: Sequence[Any], adapter: SpaceAdapter, step: int | None = None) -> np.ndarray:
    """One mask for each environment, as rows of booleans. A mask may also be nested, as the action space is."""
    sizes = choice_sizes(adapter.action_space)
    if isinstance(masks[0], dict):
        paths = [leaf.path for leaf in adapter.action_leaves if choice_sizes(leaf.inner)]
        masks = [[reduce(getitem, path, mask) for path in paths] for mask in masks]
    rows = np.array([_entries(mask) for mask in masks], bool)
    if rows.shape[1] != sum(sizes):
        raise InputError(
            f"An action mask has {rows.shape[1]} entries, and {adapter.raw_action_space} needs {sum(sizes)}: "
            "one for each option of each discrete part, and two for each bit."
        )
    allowed = rows.any(1, keepdims=True) if len(sizes) == 1 else np.logical_or.reduceat(rows, _starts(sizes), 1)
    if not allowed.all():
        env, entry = np.argwhere(~allowed)[0]
        part = f" for discrete part {entry}" * (len(sizes) > 1)
        if step is None:
            raise InputError(f"Action mask {env} allows no action{part}.")
        raise SimulationError(f"The mask of environment {env} allows no action{part} at step {step}.")
    return rows


def _starts(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes[:-1]])


def has_method(env: Any) -> bool:
    with suppress(AttributeError, NotImplementedError):  # PPO never asks, so some VecEnvs cannot answer
        return env.has_attr(METHOD)
    return False


class MaskReader:
    """Reads a vector environment's masks from `action_masks()`, or else from the observation, or else from `info`."""

    def __init__(self, env: Any, adapter: SpaceAdapter) -> None:
        self.env, self.adapter = env, adapter
        self.source = "method" if has_method(env) else "observation" if KEY in adapter.observation_leaves else "info"

    def keep(self, infos: Callable[[], list[Info]], carried: dict[str, Any]) -> None:
        """After a step, put in `carried` what `read` needs of its infos."""
        if self.source == "info":
            carried["masks"] = [info.get(KEY) for info in infos()]

    def read(self, observations: Any, starts: np.ndarray, carried: dict[str, Any], step: int) -> np.ndarray:
        """The masks for the next actions. `starts` marks the environments that have just been reset."""
        if self.source == "method":
            masks = self.env.env_method(METHOD)
        elif self.source == "observation":
            if ((masks := observations[KEY]) != masks.astype(bool)).any():
                raise InputError(f"The observation's {KEY} holds more than 0 and 1. Is it being normalised?")
        else:
            fresh, kept = self.env.unwrapped.reset_infos, carried.get("masks") or [None] * len(starts)
            masks = [fresh[i].get(KEY) if start else kept[i] for i, start in enumerate(starts)]
            if any(mask is None for mask in masks):
                raise InputError(
                    f"masks is true, and the environment gives none: it has no {METHOD}() method, and no {KEY!r} in "
                    "its observation, or in the info of every reset and step."
                )
        return checked_masks(masks, self.adapter, step)


def mask_reader(env: Any, adapter: SpaceAdapter, setting: bool | Literal["auto"]) -> MaskReader | None:
    """None where masks are off. Unasked, only `action_masks()` turns them on."""
    discrete = bool(choice_sizes(adapter.action_space))
    if setting is True and not discrete:
        raise InputError(f"masks is true, and {adapter.raw_action_space} has no discrete part to mask.")
    return MaskReader(env, adapter) if setting is True or (setting and discrete and has_method(env)) else None
