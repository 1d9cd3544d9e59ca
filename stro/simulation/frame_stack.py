"""Show a policy its last few observations at once, laid out as SB3's VecFrameStack lays them out."""

from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from stro.simulation.masks import KEY
from stro.simulation.spaces import is_image, leaves


def _is_grey(space: Any) -> bool:
    return len(space.shape) == 2 and space.dtype == np.uint8 and (space.low == 0).all() and (space.high == 255).all()


def _joined(space: Any, frames: Sequence[Any]) -> Any:
    """Along an image's channels, or else the last axis. Only the newest action mask is kept."""
    if isinstance(space, spaces.Dict):
        return {
            key: frames[-1][key] if key == KEY else _joined(part, [frame[key] for frame in frames])
            for key, part in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(_joined(part, [frame[i] for frame in frames]) for i, part in enumerate(space))
    if not space.shape or (isinstance(space, spaces.Box) and _is_grey(space)):
        return np.array(frames, space.dtype)
    channels_first = is_image(space) and np.argmin(space.shape) == 0
    return np.concatenate(frames, 0 if channels_first else -1, dtype=space.dtype, casting="unsafe")


def _blank(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space))
    return getattr(space, "start", np.zeros(space.shape, space.dtype))


def _stacked_space(space: Any, count: int) -> gym.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, part if key == KEY else _stacked_space(part, count)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_stacked_space(part, count) for part in space)

    def repeated(value: Any) -> Any:
        return _joined(space, [value] * count)

    if isinstance(space, spaces.Box):
        return spaces.Box(repeated(space.low.clip(max=0)), repeated(space.high.clip(min=0)), dtype=space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(repeated(_blank(space)).shape)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(repeated(sizes), start=repeated(space.start))


class FrameStack(gym.Wrapper):
    """The oldest observation comes first. Those from before the episode's start are zeros."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        list(leaves(env.observation_space, "observation"))  # refuses a space of no fixed size
        self.observation_space = _stacked_space(env.observation_space, count)
        self._single, self._count, self._frames = env.observation_space, count, deque[Any](maxlen=count)

    def _push(self, observation: Any) -> Any:
        self._frames.append(deepcopy(observation))  # the environment may reuse its array
        return _joined(self._single, self._frames)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._frames.extend([_blank(self._single)] * self._count)
        return self._push(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), reward, terminated, truncated, info
