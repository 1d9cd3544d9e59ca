"""A vector environment in the spaces that SB3 takes."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from stro.simulation.spaces import SpaceAdapter


class AdaptedVecEnv(VecEnvWrapper):
    def __init__(self, venv: VecEnv, adapter: SpaceAdapter) -> None:
        self.adapter = adapter
        super().__init__(venv, adapter.observation_space, adapter.action_space)

    def reset(self) -> Any:
        return self.adapter.observation(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.adapter.action(actions))

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.venv.step_wait()
        for i in np.flatnonzero(dones):
            if "terminal_observation" in infos[i]:
                infos[i]["terminal_observation"] = self.adapter.observation(infos[i]["terminal_observation"])
        return self.adapter.observation(observations), rewards, dones, infos


def adapt(venv: VecEnv) -> VecEnv:
    """`venv` itself, if its spaces need no conversion."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space)
    return venv if adapter.keeps_observations and adapter.keeps_actions else AdaptedVecEnv(venv, adapter)
