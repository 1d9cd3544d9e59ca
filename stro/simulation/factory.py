"""Make vector environments."""

from collections.abc import Callable

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from stro.simulation.backends import backend_for
from stro.simulation.backends.processes import spread_over
from stro.simulation.vector import BackendVecEnv, SingleEnvsVecEnv


def make_vec_env(
    spec: EnvSpec, n_envs: int, cores: int = 1, render_mode: str | None = None, training: bool = True
) -> BackendVecEnv:
    """Environments in their own spaces. Outside `training`, rewards are raw and episodes are whole."""
    backend = backend_for(spec, training).open(spec, n_envs, cores, render_mode, training)
    return (SingleEnvsVecEnv if backend.has_single_envs else BackendVecEnv)(backend)


def vec_env_of(make: Callable[[], gym.Env], n_envs: int, cores: int = 1) -> BackendVecEnv:
    """The environments that `make` returns. Unlike in SB3's own vector environments, their spaces may be nested."""
    return SingleEnvsVecEnv(spread_over(make, n_envs, cores))


def spread_phases(env: VecEnv, rollout_steps: int) -> None:
    """Prepare our own vector environment for a reset that training will follow."""
    if isinstance(env.unwrapped, BackendVecEnv):
        env.unwrapped.spread_phases(rollout_steps)
