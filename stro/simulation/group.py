"""Step several environments in one process, with as little work around them as possible."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

# A longer episode is not recorded, which keeps memory flat in an environment that never ends.
MAX_REPLAY = 20_000

Infos = dict[int, dict[str, Any]]


def stacker(space: gym.Space) -> Callable[[list[Any]], Any]:
    """A function that copies a list of observations into one new batch."""
    if isinstance(space, spaces.Dict):
        parts = {key: stacker(part) for key, part in space.items()}
        return lambda items: {key: stack([item[key] for item in items]) for key, stack in parts.items()}
    if isinstance(space, spaces.Tuple):
        return lambda items: concatenate(space, items, create_empty_array(space, len(items)))  # type: ignore[arg-type]
    shape = (-1, *(space.shape or ()))
    return lambda items: np.array(items, space.dtype).reshape(shape)


class Episode:
    """The episode under way in one environment, with what it takes to play it again."""

    __slots__ = ("actions", "cut", "length", "origin", "score")

    def __init__(self, origin: int | dict[str, Any] | None, cut: int = 0) -> None:
        self.origin = origin  # the seed, or the state of the environment's generator, at the reset
        self.cut = cut  # the length at which the episode is abandoned; 0 for none
        self.actions: list[Any] = []
        self.length, self.score = 0, 0.0


class EnvGroup:
    """Follows SB3's convention: an environment that is done is reset in the same step.

    With `monitor`, the last info of each whole episode gains SB3's `episode` entry, and `state` can be used.
    """

    def __init__(self, envs: Sequence[gym.Env], monitor: bool = True) -> None:
        self.envs, self.monitor = list(envs), monitor
        self.episodes = [Episode(None) for _ in self.envs]
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self.envs]
        self._infos: list[dict[str, Any]] = []
        self._stack = stacker(self.envs[0].observation_space)
        self._began = time.time()

    def reset(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]], cuts: Sequence[int]) -> Any:
        return self._stack([self._reset(i, *setup) for i, setup in enumerate(zip(seeds, options, cuts, strict=True))])

    def _reset(self, i: int, seed: int | None = None, options: dict[str, Any] | None = None, cut: int = 0) -> Any:
        env = self.envs[i]
        if self.monitor:
            self.episodes[i] = Episode(dict(env.np_random.bit_generator.state) if seed is None else seed, cut)
        observation, self.reset_infos[i] = env.reset(seed=seed, **({"options": options} if options else {}))
        return observation

    def step(self, actions: Any) -> tuple[Any, list[float], Infos]:
        """Observations, rewards, and the infos of the environments that are done, by index."""
        observations, rewards, ended = [], [], {}
        self._infos = []
        for i, (env, episode, action) in enumerate(zip(self.envs, self.episodes, actions, strict=True)):
            if self.monitor and episode.length < MAX_REPLAY:
                episode.actions.append(action.copy() if type(action) is np.ndarray else action)
            observation, reward, terminated, truncated, info = env.step(action)
            reward = float(reward)
            episode.score += reward
            episode.length += 1
            if terminated or truncated or episode.length == episode.cut:
                # A copy, because the reset may overwrite the array.
                info = {**info, "TimeLimit.truncated": not terminated, "terminal_observation": deepcopy(observation)}
                if not (terminated or truncated):
                    info.pop("episode", None)  # the environment may use the key for something else
                elif self.monitor:
                    info["episode"] = {"r": episode.score, "l": episode.length, "t": time.time() - self._began}
                ended[i], observation = info, self._reset(i)
            observations.append(observation)
            rewards.append(reward)
            self._infos.append(info)
        return self._stack(observations), rewards, ended

    def infos(self) -> list[dict[str, Any]]:
        """Every info of the last step. They are left out of `step`, since sending them costs a worker dearly."""
        return [{"TimeLimit.truncated": False, **info} for info in self._infos]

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

    def replay(self, states: Sequence[dict[str, Any]]) -> Any:
        """Bring the environments to where `state` found them. Returns their observations, or None if it cannot."""
        observations = []
        for i, (env, state) in enumerate(zip(self.envs, states, strict=True)):
            origin = state["origin"]
            if isinstance(origin, dict) and origin["bit_generator"] == type(env.np_random.bit_generator).__name__:
                env.np_random.bit_generator.state = origin
            elif not isinstance(origin, int):
                return None
            observation = self._reset(i, origin if isinstance(origin, int) else None, cut=state["cut"])
            episode = self.episodes[i]
            for action in state["actions"]:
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

    def last_reset_infos(self) -> list[dict[str, Any]]:
        return self.reset_infos

    def close(self) -> None:
        for env in self.envs:
            env.close()
