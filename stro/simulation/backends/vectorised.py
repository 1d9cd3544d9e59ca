"""An environment's own vector implementation, where it can follow SB3's conventions.

One that resets in the next step cannot: SB3 needs a new episode's first observation in the step that ends the old one.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv

from stro.simulation.backends.gymnasium import EnvGroup, Episode, last_info
from stro.simulation.backends.processes import Processes
from stro.simulation.backends.protocol import Backend, Info, Step
from stro.simulation.batches import copied, fresh, row
from stro.simulation.registry import make_env
from stro.simulation.seeds import derive_seeds
from stro.simulation.vector_entry import ending, info_of, make_vector, named_arguments, resets_in

# The environments share a generator, so a replay starts at the last reset. Past this, actions are not recorded.
MAX_HISTORY_BYTES = 2**26


def _resets_single_rows(vector: VectorEnv) -> bool:
    """Whether `reset_mask` leaves the other environments alone."""
    space = vector.single_observation_space
    vector.reset(seed=0)
    vector.action_space.seed(0)
    before = fresh(space, vector.step(vector.action_space.sample())[0])
    after = fresh(space, vector.reset(options={"reset_mask": np.arange(vector.num_envs) == 0})[0])
    return data_equivalence(row(before, slice(1, None)), row(after, slice(1, None)), exact=True)


def _stands_for(vector: VectorEnv, single: gym.Env) -> bool:
    return (
        vector.single_observation_space == single.observation_space
        and vector.single_action_space == single.action_space
        and not isinstance(single.action_space, gym.spaces.Dict | gym.spaces.Tuple)
        and not single.has_wrapper_attr("action_masks")  # they are asked of single environments, at every step
        and (
            resets_in(AutoresetMode.SAME_STEP, vector)
            or (resets_in(AutoresetMode.DISABLED, vector) and _resets_single_rows(vector))
        )
    )


class Vectorised(Backend):
    """`single` is never played. It answers the questions that are the same for every copy of the task."""

    state_key = "history"

    def __init__(self, vector: VectorEnv, single: gym.Env, make: Callable[[], gym.Env]) -> None:
        self.vector, self.single, self.make, self.n_envs = vector, single, make, vector.num_envs
        self.observation_space, self.action_space = single.observation_space, single.action_space
        self.reset_infos = [{} for _ in range(self.n_envs)]
        self.seed: int | None = None  # of the last reset
        self._resets_itself, self._began = resets_in(AutoresetMode.SAME_STEP, vector), time.time()
        self._infos: Info = {}
        self._ended: dict[int, Info] = {}

    @classmethod
    def plays(cls, spec: EnvSpec, training: bool) -> bool:
        return training and spec.vector_entry_point is not None and not spec.additional_wrappers

    @classmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> Backend:
        if (vector := cls._vector(spec, n_envs)) is not None:
            single = make_env(spec, render_mode)
            if _stands_for(vector, single):
                return cls(vector, single, lambda: make_env(spec, render_mode))
            single.close()
            vector.close()
        return Processes.open(spec, n_envs, cores, render_mode, training)

    @staticmethod
    def _vector(spec: EnvSpec, n_envs: int) -> VectorEnv | None:
        """None if it cannot be made with all that `spec` says."""
        try:
            limited = not spec.max_episode_steps or "max_episode_steps" in named_arguments(spec)
            return make_vector(spec, n_envs, autoreset_mode=AutoresetMode.SAME_STEP) if limited else None
        except Exception:  # a fault that the single environment shares is reported when that is made
            return None

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> Any:
        self.seed = derive_seeds(self.seed, 1)[0] if seeds[0] is None else seeds[0]
        observations, infos = self.vector.reset(seed=self.seed)
        self.reset_infos[:] = [info_of(infos, i) for i in range(self.n_envs)]
        self._scores, self._lengths = np.zeros(self.n_envs), np.zeros(self.n_envs, int)
        self._first_cuts = [0] * self.n_envs if self._resets_itself else list(cuts)
        self._cuts = np.array(self._first_cuts)
        self._history: bytearray | None = bytearray()
        return fresh(self.observation_space, observations)

    def step(self, actions: Any) -> Step:
        actions = np.array(actions, self.action_space.dtype)
        if self._history is not None:
            self._history += actions.tobytes()
            if len(self._history) > MAX_HISTORY_BYTES:
                self._history = None
        observations, rewards, terminated, truncated, self._infos = self.vector.step(actions)
        observations, rewards = fresh(self.observation_space, observations), np.array(rewards, float)
        self._scores += rewards
        self._lengths += 1
        dones = np.logical_or(terminated, truncated) | (self._lengths == self._cuts)
        self._ended = {i: self._end(i, observations, terminated[i], truncated[i]) for i in dones.nonzero()[0].tolist()}
        if self._ended:
            infos = self._infos
            if not self._resets_itself:
                self._infos = copied(infos)  # the reset may overwrite its arrays
                observations, infos = self.vector.reset(options={"reset_mask": dones})
                observations = fresh(self.observation_space, observations)
            for i in self._ended:
                self.reset_infos[i] = info_of(infos, i)
        return observations, rewards, self._ended

    def _end(self, i: int, observations: Any, terminated: bool, truncated: bool) -> Info:
        last, info = ending(self._infos, i) if self._resets_itself else (row(observations, i), info_of(self._infos, i))
        episode = Episode(None)
        episode.score, episode.length = float(self._scores[i]), int(self._lengths[i])
        self._scores[i] = self._lengths[i] = self._cuts[i] = 0
        return last_info(episode, info, last, terminated, truncated, self._began)

    def infos(self) -> list[Info]:
        return [
            self._ended.get(i) or info_of(self._infos, i) | {"TimeLimit.truncated": False} for i in range(self.n_envs)
        ]

    def state(self) -> dict[str, Any] | None:
        if self.seed is None or self._history is None:
            return None
        actions = np.frombuffer(bytes(self._history), self.action_space.dtype)
        shape = (-1, self.n_envs, *(self.action_space.shape or ()))
        return {"seed": self.seed, "cuts": self._first_cuts, "actions": actions.reshape(shape).copy()}

    def replay(self, state: dict[str, Any]) -> Any:
        observations = self.reset([state["seed"]], [], state["cuts"])
        for actions in state["actions"]:
            observations = self.step(actions)[0]
        return observations

    def apply(self, function: Callable[[gym.Env], Any], indices: Sequence[int]) -> list[Any]:
        return [function(self.single) for _ in indices]

    def readable(self) -> Backend:
        return self.editable()

    def editable(self) -> Backend:
        envs = [self.single, *(self.make() for _ in range(self.n_envs - 1))]
        if self.seed is not None:
            return Successors(envs, self)
        self.vector.close()
        return EnvGroup(envs)

    def close(self) -> None:
        self.single.close()
        self.vector.close()


class Successors(EnvGroup):
    """Single environments in place of a vector one that is under way. Its next step cuts its episodes short."""

    def __init__(self, envs: Sequence[gym.Env], former: Vectorised) -> None:
        super().__init__(envs)
        super().reset(derive_seeds(former.seed, self.n_envs), [{}] * self.n_envs, [0] * self.n_envs)
        self.last_infos = former.infos()
        self._former: Vectorised | None = former

    def _dismiss(self) -> None:
        if self._former is not None:
            self._former.vector.close()
        self._former = None

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> Any:
        self._dismiss()
        return super().reset(seeds, options, cuts)

    def replay(self, state: Sequence[dict[str, Any]]) -> Any:
        self._dismiss()
        return super().replay(state)

    def step(self, actions: Any) -> Step:
        if self._former is None:
            return super().step(actions)
        observations, rewards, ended = self._former.step(actions)
        self.last_infos = [
            ended.get(i) or last_info(self.episodes[i], info, row(observations, i), False, False, self.began)
            for i, info in enumerate(self._former.infos())
        ]
        observations = self.reset([None] * self.n_envs, [{}] * self.n_envs, [0] * self.n_envs)
        return observations, rewards, dict(enumerate(self.last_infos))

    def close(self) -> None:
        self._dismiss()
        super().close()
