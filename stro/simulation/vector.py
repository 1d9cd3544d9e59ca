"""The vector environment for everything but Atari: groups of environments, here and in worker processes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from stro.simulation.group import EnvGroup, Infos
from stro.simulation.seeds import derive_seeds
from stro.simulation.worker import Worker


def concatenate(parts: Sequence[Any]) -> Any:
    """Join batches of observations, however nested."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {key: concatenate([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(concatenate(column) for column in zip(*parts, strict=True))
    return np.concatenate(parts)


class LeanVecEnv(DummyVecEnv):
    """`n_envs` environments, shared between this process and `cores - 1` workers. Results do not depend on `cores`.

    It reports episodes as SB3's Monitor does. It inherits from DummyVecEnv only because programs, and SB3's
    EvalCallback, check for that type.
    """

    def __init__(self, make: Callable[[], gym.Env], n_envs: int, cores: int = 1) -> None:
        cores = min(cores, n_envs)
        # This process also runs the policy, so it takes the smallest share.
        self._shares = [slice(*ends) for ends in pairwise(n_envs * i // cores for i in range(cores + 1))]
        self.workers = [Worker(make, share.stop - share.start) for share in self._shares[1:]]
        self.group = EnvGroup([make() for _ in range(self._shares[0].stop)])
        self.envs = self.group.envs
        first = self.envs[0]
        VecEnv.__init__(self, n_envs, first.observation_space, first.action_space)
        self.metadata = first.metadata
        self._cuts = [0] * n_envs
        self._observations: Any = None

    def spread_phases(self, rollout_steps: int) -> None:
        """After the next reset, abandon the first episodes at evenly spread lengths, and do not report them.

        Where episodes outlast a rollout, every rollout would otherwise see a single phase of the task.
        """
        spec = self.envs[0].spec
        if (limit := (spec and spec.max_episode_steps) or 0) > rollout_steps:
            self._cuts = [limit * i // self.num_envs for i in range(self.num_envs)]

    def _call(self, method: str, *per_env: Sequence[Any]) -> list[Any]:
        """Run a method of every group at once, each with its own share of the `per_env` arguments."""
        for worker, share in zip(self.workers, self._shares[1:], strict=True):
            worker.send(method, *[argument[share] for argument in per_env])
        own = getattr(self.group, method)(*[argument[self._shares[0]] for argument in per_env])
        return [own, *[worker.receive() for worker in self.workers]]

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(derive_seeds(seed, self.num_envs))
        return self._seeds

    def reset(self) -> Any:
        self._observations = concatenate(self._call("reset", self._seeds, self._options, self._cuts))
        self.reset_infos = [info for part in self._call("last_reset_infos") for info in part]
        self._reset_seeds()
        self._reset_options()
        self._cuts = [0] * self.num_envs
        return self._observations

    def lean_step(self, actions: Any) -> tuple[Any, list[float], Infos]:
        """As `EnvGroup.step`."""
        if not self.workers:
            self._observations, rewards, ended = self.group.step(actions)
            return self._observations, rewards, ended
        results = self._call("step", actions)
        self._observations, rewards, ended = concatenate([result[0] for result in results]), [], {}
        for share, (_, their_rewards, their_ended) in zip(self._shares, results, strict=True):
            rewards += their_rewards
            for i, info in their_ended.items():
                ended[share.start + i] = info
        return self._observations, rewards, ended

    def infos(self) -> list[dict[str, Any]]:
        return [info for part in self._call("infos") for info in part]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, ended = self.lean_step(self._actions)
        dones = np.array([i in ended for i in range(self.num_envs)])
        return observations, np.array(rewards, np.float32), dones, self.infos()

    def state(self) -> dict[str, Any]:
        return {"episodes": [each for part in self._call("state") for each in part], "observations": self._observations}

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay the episodes in `state`. False if that does not lead to the same observations."""
        parts = self._call("replay", state["episodes"])
        if any(part is None for part in parts):
            return False
        self._observations = concatenate(parts)
        self._reset_seeds()
        return data_equivalence(self._observations, state["observations"], exact=True)

    def _apply(self, function: Callable[[gym.Env], Any], indices: VecEnvIndices) -> list[Any]:
        wanted = [i % self.num_envs for i in self._get_indices(indices)]
        found: dict[int, Any] = {}
        for worker, share in zip([None, *self.workers], self._shares, strict=True):
            inside = [i - share.start for i in wanted if share.start <= i < share.stop]
            if worker and inside:
                worker.send("apply", function, inside)
            results = worker.receive() if worker and inside else self.group.apply(function, inside)
            found |= {share.start + i: result for i, result in zip(inside, results, strict=True)}
        return [found[i] for i in wanted]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._apply(lambda env: env.set_wrapper_attr(attr_name, value), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._apply(lambda env: env.get_wrapper_attr(method_name)(*method_args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:
            return [True for _ in self._get_indices(indices)]
        return self._apply(partial(is_wrapped, wrapper_class=wrapper_class), indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.group.close()
