"""Repeat the normalisation that a model's environment did in training, with its statistics held still."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from stro.errors import InputError
from stro.simulation.normalizations import Normalization


class _Renormalized(VecEnvWrapper):
    def __init__(self, venv: VecEnv, step: Normalization) -> None:
        super().__init__(venv)
        self._step, self._moments = step, step.pooled()

    def _standardised(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {key: self._standardised(part, key) for key, part in value.items()}
        if not (moments := self._moments.get(key)):
            return value
        scaled = (value - moments.mean) / np.sqrt(moments.var + self._step.epsilon)
        return scaled.clip(-self._step.clip, self._step.clip).astype(np.float32)

    def reset(self) -> Any:
        return self._standardised(self.venv.reset())

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.venv.step_wait()
        return self._standardised(observations), rewards, dones, infos


def renormalized(env: VecEnv, normalizations: list[Normalization]) -> VecEnv:
    for step in normalizations:
        if step.behind:
            raise InputError(
                f"The policy was trained on normalised observations that then passed through {step.behind}. "
                "Evaluate it in Python, in those same wrappers."
            )
        env = _Renormalized(env, step)
    return env
