"""The cheapest way to step a given vector environment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from stro.simulation.group import EnvGroup, Infos
from stro.simulation.vector import LeanVecEnv


class Stepper(NamedTuple):
    # From actions to observations, rewards, and the infos of the environments that are done, by index.
    step: Callable[[np.ndarray], tuple[Any, Any, Infos]]
    # Every info of the last step.
    infos: Callable[[], list[dict[str, Any]]]


def stepper_for(env: VecEnv) -> Stepper:
    if type(env) is LeanVecEnv:
        return Stepper(env.lean_step, env.infos)
    if type(env) is DummyVecEnv:
        # Its own step deep-copies every info, which can cost as much as the simulator.
        group = EnvGroup(env.envs, monitor=False)
        group.reset_infos = env.reset_infos
        return Stepper(group.step, group.infos)
    last: list[dict[str, Any]] = []

    def step(actions: np.ndarray) -> tuple[Any, Any, Infos]:
        observations, rewards, dones, last[:] = env.step(actions)
        return observations, rewards, {int(i): last[i] for i in dones.nonzero()[0]}

    return Stepper(step, last.copy)
