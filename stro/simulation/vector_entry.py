"""Read the Gymnasium vector environment that an id registers as its `vector_entry_point`."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from stro.errors import SimulationError
from stro.simulation.batches import row, stacker

FINAL_KEYS = ("final_obs", "final_info")


def _creator(spec: EnvSpec) -> Any:
    entry = spec.vector_entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def named_arguments(spec: EnvSpec) -> Mapping[str, Any]:
    return inspect.signature(_creator(spec)).parameters


def make_vector(spec: EnvSpec, n_envs: int, **wishes: Any) -> VectorEnv:
    """It gets the id's time limit, and each of `wishes`, if it has an argument of that name."""
    wishes["max_episode_steps"] = spec.max_episode_steps
    taken = {name: value for name, value in wishes.items() if value and name in named_arguments(spec)}
    return _creator(spec)(num_envs=n_envs, **taken | deepcopy(spec.kwargs))


def resets_in(mode: AutoresetMode, vector: VectorEnv) -> bool:
    return vector.metadata.get("autoreset_mode") in (mode, mode.value)


def info_of(infos: dict[str, Any], i: int) -> dict[str, Any]:
    """One environment's entries in Gymnasium's dict of arrays, where `_key` marks those that have `key`."""
    return {
        key: info_of(value, i) if isinstance(value, dict) else deepcopy(value[i] if _is_batch(value) else value)
        for key, value in infos.items()
        if key not in FINAL_KEYS
        and not (str(key).startswith("_") and str(key)[1:] in infos)
        and (f"_{key}" not in infos or infos[f"_{key}"][i])
    }


def _is_batch(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def ending(infos: dict[str, Any], i: int) -> tuple[Any, dict[str, Any]]:
    """The last observation and info of an episode whose environment has been reset in the same step."""
    if "final_obs" not in infos:
        raise SimulationError("The vector environment resets in the same step, but its info has no final_obs.")
    return deepcopy(row(infos["final_obs"], i)), info_of(infos.get("final_info", infos), i)


class OneOfVector(gym.Env):
    """The single environment of an id that registers only a vector one."""

    def __init__(self, spec: EnvSpec) -> None:
        self.vector = make_vector(spec, 1)
        self._resets_itself = resets_in(AutoresetMode.SAME_STEP, self.vector)
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # Each episode follows from this environment's own generator, so that it can be played again.
        observations, infos = self.vector.reset(seed=int(self.np_random.integers(2**31)), options=options)
        return row(observations, 0), info_of(infos, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, infos = self.vector.step(stacker(self.action_space)([action]))
        observation, info = row(observations, 0), info_of(infos, 0)
        if (terminated[0] or truncated[0]) and self._resets_itself:
            observation, info = ending(infos, 0)
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def close(self) -> None:
        self.vector.close()
