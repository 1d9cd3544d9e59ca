"""The cheapest way to step a given vector environment."""

from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.util import dict_to_obs

from stro.simulation.backends.protocol import Info, Step
from stro.simulation.batches import copied
from stro.simulation.vector import BackendVecEnv


class Stepper(NamedTuple):
    # From actions to observations, rewards, and the infos of the environments that are done, by index.
    step: Callable[[np.ndarray], Step]
    # Every info of the last step, for the caller to keep.
    infos: Callable[[], list[Info]]


def stepper_for(env: VecEnv) -> Stepper:
    if vars(env).keys().isdisjoint({"step", "step_async", "step_wait"}):  # a program may have replaced one
        if isinstance(env, BackendVecEnv):
            return Stepper(env.lean_step, env.infos)
        if type(env) is DummyVecEnv:  # a subclass may step in its own way
            return _dummy_stepper(env)
    last: list[Info] = []

    def step(actions: np.ndarray) -> Step:
        observations, rewards, dones, last[:] = env.step(actions)
        return observations, rewards, {int(i): last[i] for i in dones.nonzero()[0]}

    return Stepper(step, last.copy)


def _dummy_stepper(env: DummyVecEnv) -> Stepper:
    """DummyVecEnv's own step, less its deep copy of every info, which can cost as much as the simulator."""
    one_array = env.keys == [None]

    def step(actions: np.ndarray) -> Step:
        env.actions, ended = actions, {}
        for i, single in enumerate(env.envs):
            observation, env.buf_rews[i], terminated, truncated, info = single.step(actions[i])
            env.buf_infos[i], info["TimeLimit.truncated"] = info, truncated and not terminated
            env.buf_dones[i] = done = terminated or truncated
            if done:
                info["terminal_observation"] = deepcopy(observation)  # the reset may overwrite the array
                ended[i] = dict(info)
                observation, env.reset_infos[i] = single.reset()
            env._save_obs(i, observation)
        if one_array:
            return env.buf_obs[None].copy(), env.buf_rews.copy(), ended  # type: ignore[index]
        parts = OrderedDict((key, part.copy()) for key, part in env.buf_obs.items())
        return dict_to_obs(env.observation_space, parts), env.buf_rews.copy(), ended

    return Stepper(step, lambda: [copied(info) for info in env.buf_infos])
