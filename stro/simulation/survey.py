"""Look at an environment before choosing settings for it. This module loads without torch."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from stro.simulation.registry import is_atari, make_env
from stro.simulation.spaces import SpaceAdapter


class Survey(NamedTuple):
    observation_space: spaces.Space
    policy_action_space: spaces.Space | None  # None for Atari, where it is some Discrete
    render_mode: str | None  # "rgb_array", where the environment can render off screen


def survey(spec: EnvSpec) -> Survey:
    """Raises InputError if the environment cannot be made, or its spaces cannot be learnt."""
    if is_atari(spec):
        return Survey(spaces.Box(0, 255, (4, 84, 84), np.uint8), None, None)
    with closing(make_env(spec)) as env:
        adapter = SpaceAdapter(env.observation_space, env.action_space)
        renders = "rgb_array" in env.metadata.get("render_modes", ()) and "render_mode" not in spec.kwargs
        return Survey(env.observation_space, adapter.action_space, "rgb_array" if renders else None)
