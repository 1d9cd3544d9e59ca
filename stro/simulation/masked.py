"""Masks from any of their three sources, offered in the one way that MaskablePPO asks for them."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from stro.simulation.checks import CheckedVecEnv
from stro.simulation.masks import METHOD, MaskReader


class MaskedVecEnv(CheckedVecEnv):
    """`allowed` holds each environment's mask for its next action."""

    def __init__(self, venv: VecEnv, reader: MaskReader) -> None:
        super().__init__(venv)
        self.reader, self.allowed = reader, np.empty(0, bool)

    def reset(self) -> Any:
        observations = super().reset()
        self.allowed = self.reader.read(observations, np.ones(self.num_envs, bool), {}, self.steps)
        return observations

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, dones, infos = super().step_wait()
        carried: dict[str, Any] = {}
        self.reader.keep(infos.copy, carried)
        self.allowed = self.reader.read(observations, dones, carried, self.steps)
        return observations, rewards, dones, infos

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == METHOD or super().has_attr(attr_name)

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if method_name == METHOD:
            return [self.allowed[i] for i in self._get_indices(indices)]
        return super().env_method(method_name, *arguments, indices=indices, **kwargs)
