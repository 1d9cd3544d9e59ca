"""Catch bad data where it leaves the environment, long before it shows in the weights."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from stro.errors import SimulationError


def require_finite(what: str, values: Any, steps_before: int, first_env: int = 0) -> None:
    """`values` are arrays of shape (steps, envs, ...), or a dict of them, that follow `steps_before` steps in all."""
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(f"{what} {key!r}", part, steps_before, first_env)
    elif values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        first = tuple(np.argwhere(~finite)[0])
        step = steps_before + (first[0] + 1) * values.shape[1]
        env = first_env + first[1]
        raise SimulationError(f"Environment {env} returned {values[first]} in its {what} at step {step}.")


class CheckedVecEnv(VecEnvWrapper):
    """For algorithms that do not check their own rollouts. `steps` is the count that messages start from."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.steps = 0

    def _checked(self, observations: Any) -> Any:
        batch = {k: v[None] for k, v in observations.items()} if isinstance(observations, dict) else observations[None]
        require_finite("observation", batch, self.steps - self.num_envs)
        return observations

    def reset(self) -> Any:
        return self._checked(self.venv.reset())

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.venv.step_wait()
        require_finite("reward", rewards[None], self.steps)
        self.steps += self.num_envs
        return self._checked(observations), rewards, dones, infos
