"""What a back end is: a way to play several copies of one task. Back ends load without torch or SB3."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from stro.simulation.registry import make_env

Info = dict[str, Any]
# Observations, rewards, and the infos of the environments that are done, by index.
Step = tuple[Any, Any, dict[int, Info]]

ENDLESS_CAP, LARGEST_CAP = 10_000, 100_000


class Preview(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    renders: bool  # whether it can be asked for "rgb_array"


class Backend(ABC):
    """It follows SB3's conventions: an environment that is done is reset in the same step, and the last info of a
    whole episode holds Monitor's `episode`. Every batch of observations is a new one.
    """

    # Whether there are Gymnasium environments for `apply` and `localised` to reach.
    has_single_envs: ClassVar[bool] = True
    # The name under which `state` is saved. Back ends that share it can replay each other's.
    state_key: ClassVar[str] = "episodes"

    n_envs: int
    observation_space: gym.Space
    action_space: gym.Space
    reset_infos: list[Info]  # of each environment's latest reset

    @classmethod
    def plays(cls, spec: EnvSpec, training: bool) -> bool:
        """Whether it honours everything that `spec` says."""
        return True

    @classmethod
    @abstractmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> "Backend":
        """Outside `training`, rewards are raw, episodes are whole, and each follows from its own seed."""

    @classmethod
    def useful_cores(cls, spec: EnvSpec, n_envs: int, available: int) -> int:
        return 1

    @classmethod
    def preview(cls, spec: EnvSpec) -> Preview:
        with closing(make_env(spec)) as env:
            renders = "rgb_array" in env.metadata.get("render_modes", ()) and "render_mode" not in spec.kwargs
            return Preview(env.observation_space, env.action_space, renders)

    @classmethod
    def episode_cap(cls, spec: EnvSpec) -> int:
        """The steps after which an evaluation gives an episode up."""
        return min(spec.max_episode_steps or ENDLESS_CAP, LARGEST_CAP)

    @abstractmethod
    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> Any:
        """Each first episode is abandoned, and not reported, at the length in `cuts`, where that is not 0."""

    @abstractmethod
    def step(self, actions: Any) -> Step: ...

    @abstractmethod
    def infos(self) -> list[Info]:
        """Every info of the last step, for the caller to keep. Infos that nobody reads cost nothing."""

    @abstractmethod
    def state(self) -> Any:
        """Plain data from which `replay` finds its way back here, or None."""

    @abstractmethod
    def replay(self, state: Any) -> Any:
        """Return to where `state` was taken. Gives the observations there, or None if it cannot."""

    def apply(self, function: Callable[[gym.Env], Any], indices: Sequence[int]) -> list[Any]:
        """Call `function` on some environments. It sees them as they are after `readable`, and the changes that it
        makes count after `editable`.
        """
        raise AttributeError(f"The {type(self).__name__} back end holds no single environments.")

    def attribute(self, name: str, indices: Sequence[int]) -> list[Any]:
        return self.apply(lambda env: env.get_wrapper_attr(name), indices)

    def readable(self) -> "Backend":
        """The back end to go on with, so that the environments show the episodes under way."""
        return self

    def editable(self) -> "Backend":
        """The back end to go on with, so that changes to the environments count."""
        return self

    def localised(self) -> "Backend":
        """The back end to go on with, so that `envs` lists all the environments, in this process."""
        return self.editable()

    @abstractmethod
    def close(self) -> None: ...
