"""Choose the vector environment for an id."""

import os
from functools import partial

from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from stro.simulation.atari import AtariVecEnv
from stro.simulation.registry import is_atari, make_env
from stro.simulation.vector import LeanVecEnv


def make_vec_env(
    spec: EnvSpec, n_envs: int, cores: int = 1, render_mode: str | None = None
) -> LeanVecEnv | AtariVecEnv:
    """Environments for training, in their own spaces."""
    if is_atari(spec):
        return AtariVecEnv(spec, n_envs, cores)
    # Workers inherit a socket, which Windows does not allow.
    return LeanVecEnv(partial(make_env, spec, render_mode), n_envs, cores if os.name == "posix" else 1)


def spread_phases(env: VecEnv, rollout_steps: int) -> None:
    """Prepare our own vector environment for a reset that training will follow."""
    if isinstance(env.unwrapped, LeanVecEnv):
        env.unwrapped.spread_phases(rollout_steps)
