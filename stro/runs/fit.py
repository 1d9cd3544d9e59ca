"""Whether an environment still has the spaces that a policy was trained on."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.algorithm import STRO
from stro.errors import InputError
from stro.simulation.spaces import SpaceAdapter, is_image


def _fits(trained: Any, now: Any, acted: bool) -> bool:
    """A policy does not depend on the bounds or the precision of the numbers that it observes."""
    if isinstance(trained, spaces.Dict) and isinstance(now, spaces.Dict):
        return trained.keys() == now.keys() and all(_fits(trained[key], now[key], acted) for key in trained)
    if isinstance(trained, spaces.Tuple) and isinstance(now, spaces.Tuple):
        return len(trained) == len(now) and all(_fits(*pair, acted) for pair in zip(trained, now, strict=True))
    if not (isinstance(trained, spaces.Box) and isinstance(now, spaces.Box)):
        return bool(trained == now)
    if acted:
        alike = trained.shape == now.shape and (trained.dtype.kind == "f") == (now.dtype.kind == "f")
        return alike and np.allclose([trained.low, trained.high], [now.low, now.high], atol=0)
    if is_image(trained) and is_image(now):  # a model may hold them with the channels moved to the front
        return trained.shape in (now.shape, (now.shape[-1], *now.shape[:-1]))
    return trained.shape == now.shape and is_image(trained) == is_image(now)


def take_frame_layout(model: STRO, space: spaces.Space) -> None:
    """A model file of format 1 describes its images with their channels moved. `space` is the environment's own."""
    if _fits(model.adapter.raw_observation_space, space, acted=False):
        model.adapter = SpaceAdapter(space, model.adapter.raw_action_space)


def require_fit(model: STRO, env: VecEnv, env_id: str, same_bounds: bool = True) -> None:
    require_spaces(model.adapter, env, env_id, same_bounds)


def require_spaces(trained: SpaceAdapter, env: VecEnv, name: str, same_bounds: bool = True) -> None:
    """`same_bounds` is of the actions."""
    for role, then, now in (
        ("observation", trained.raw_observation_space, env.observation_space),
        ("action", trained.raw_action_space, env.action_space),
    ):
        if not _fits(then, now, acted=same_bounds and role == "action"):
            before, after = (" ".join(str(space).split()) for space in (then, now))
            raise InputError(
                f"The policy was trained on the {role} space {before}, and {name} now has {after}. "
                "Put the environment back as it was, or train anew."
            )
