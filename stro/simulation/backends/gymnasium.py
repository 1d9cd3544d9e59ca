"""Gymnasium environments stepped one by one in this process, with as little work around them as possible."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from stro.simulation.backends.protocol import Backend, Info, Step
from stro.simulation.batches import copied, stacker
from stro.simulation.registry import make_env

# A longer episode is not recorded, which keeps memory flat in an environment that never ends.
MAX_REPLAY = 20_000


class Episode:
    """The episode under way in one environment, with what it takes to play it again."""

    __slots__ = ("actions", "cut", "length", "origin", "score")

    def __init__(self, origin: int | dict[str, Any] | None, cut: int = 0) -> None:
        self.origin = origin  # the seed, or the state of the environment's generator, at the reset
        self.cut = cut  # the length at which the episode is abandoned; 0 for none
        self.actions: list[Any] = []
        self.length, self.score = 0, 0.0


def last_info(episode: Episode, info: Info, observation: Any, terminated: bool, truncated: bool, began: float) -> Info:
    """The info that ends an episode. One that is neither terminated nor truncated was cut, and is not reported."""
    info = {**info, "TimeLimit.truncated": not terminated, "terminal_observation": observation}
    if terminated or truncated:
        info["episode"] = {"r": episode.score, "l": episode.length, "t": time.time() - began}
    else:
        info.pop("episode", None)  # the environment may use the key for something else
    return info


def _bits(env: gym.Env) -> np.random.BitGenerator:
    """Both of NumPy's kinds of generator have one under this name. dm_control's tasks keep the older kind."""
    return env.np_random._bit_generator  # type: ignore[attr-defined]


class EnvGroup(Backend):
    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self.n_envs = list(envs), len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self.episodes = [Episode(None) for _ in envs]
        self.reset_infos = [{} for _ in envs]
        self.last_infos: list[Info] = [{} for _ in envs]
        self.began = time.time()
        self._stack = stacker(self.observation_space)

    @classmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> Backend:
        return cls([make_env(spec, render_mode) for _ in range(n_envs)])

    @staticmethod
    def joined(groups: Sequence["EnvGroup"]) -> "EnvGroup":
        """One group that goes on from where `groups` are."""
        whole = EnvGroup([env for group in groups for env in group.envs])
        for name in ("episodes", "reset_infos", "last_infos"):
            setattr(whole, name, [item for group in groups for item in getattr(group, name)])
        whole.began = groups[0].began
        return whole

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> Any:
        return self._stack([self._reset(i, *setup) for i, setup in enumerate(zip(seeds, options, cuts, strict=True))])

    def _reset(self, i: int, seed: int | None = None, options: Info | None = None, cut: int = 0) -> Any:
        env = self.envs[i]
        self.episodes[i] = Episode(dict(_bits(env).state) if seed is None else seed, cut)
        observation, self.reset_infos[i] = env.reset(seed=seed, **({"options": options} if options else {}))
        return observation

    def step(self, actions: Any) -> Step:
        observations, rewards, ended = [], [], {}
        infos = self.last_infos
        for i, (env, episode, action) in enumerate(zip(self.envs, self.episodes, actions, strict=True)):
            if episode.length < MAX_REPLAY:
                episode.actions.append(action.copy() if type(action) is np.ndarray else action)
            observation, reward, terminated, truncated, infos[i] = env.step(action)
            reward = float(reward)
            episode.score += reward
            episode.length += 1
            if terminated or truncated or episode.length == episode.cut:
                last = deepcopy(observation)  # the reset may overwrite the array
                ended[i] = infos[i] = last_info(episode, infos[i], last, terminated, truncated, self.began)
                observation = self._reset(i)
            observations.append(observation)
            rewards.append(reward)
        return self._stack(observations), rewards, ended

    def infos(self) -> list[Info]:
        return [copied({"TimeLimit.truncated": False, **info}) for info in self.last_infos]

    def state(self) -> list[dict[str, Any]]:
        """For each environment, how its episode began and the actions since."""
        return [
            {
                "origin": episode.origin if episode.length <= MAX_REPLAY else None,
                "cut": episode.cut,
                "actions": self._packed(episode.actions),
            }
            for episode in self.episodes
        ]

    def _packed(self, actions: list[Any]) -> Any:
        return actions if isinstance(self.envs[0].action_space, spaces.Dict | spaces.Tuple) else np.array(actions)

    def replay(self, state: Sequence[dict[str, Any]]) -> Any:
        observations = []
        for i, (env, saved) in enumerate(zip(self.envs, state, strict=True)):
            origin = saved["origin"]
            if isinstance(origin, dict) and origin["bit_generator"] == type(_bits(env)).__name__:
                _bits(env).state = origin
            elif not isinstance(origin, int):
                return None
            observation = self._reset(i, origin if isinstance(origin, int) else None, cut=saved["cut"])
            episode = self.episodes[i]
            for action in saved["actions"]:
                episode.actions.append(deepcopy(action))
                observation, reward, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    return None
                episode.score += float(reward)
                episode.length += 1
            observations.append(observation)
        return self._stack(observations)

    def apply(self, function: Callable[[gym.Env], Any], indices: Sequence[int]) -> list[Any]:
        return [function(self.envs[i]) for i in indices]

    def close(self) -> None:
        for env in self.envs:
            env.close()
