"""Any Gymnasium environment: groups of them, in this process and in workers. Results do not depend on their number."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from stro.errors import SimulationError
from stro.simulation.backends.gymnasium import EnvGroup
from stro.simulation.backends.protocol import Backend, Info, Step
from stro.simulation.backends.share import Share
from stro.simulation.batches import concatenate
from stro.simulation.registry import is_mujoco, make_env
from stro.workers import HAS_WORKERS, Worker

# These step in less time than a message to a worker takes.
QUICK_MUJOCO = {"InvertedPendulum", "Reacher"}


def spread_over(make: Callable[[], gym.Env], n_envs: int, cores: int) -> Backend:
    if min(cores, n_envs) > 1 and HAS_WORKERS:
        return Processes(make, n_envs, min(cores, n_envs))
    return EnvGroup([make() for _ in range(n_envs)])


class Processes(Backend):
    def __init__(self, make: Callable[[], gym.Env], n_envs: int, cores: int) -> None:
        # This process also runs the policy, so it takes the smallest share.
        self._shares = [slice(*ends) for ends in pairwise(n_envs * i // cores for i in range(cores + 1))]
        own, *others = (partial(Share.of, make, share.stop - share.start) for share in self._shares)
        self.workers = [Worker(build, "An environment") for build in others]
        self.group = own()
        self.n_envs = n_envs
        self.observation_space, self.action_space = self.group.observation_space, self.group.action_space

    @classmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> Backend:
        return spread_over(partial(make_env, spec, render_mode), n_envs, cores)

    @classmethod
    def useful_cores(cls, spec: EnvSpec, n_envs: int, available: int) -> int:
        if not is_mujoco(spec) or spec.name in QUICK_MUJOCO:
            return 1
        # The largest share sets the pace, so use the fewest cores that give that share. Each needs two envs to gain.
        share = max(-(-n_envs // available), 2)
        return -(-n_envs // share)

    def _call(self, method: str, *per_env: Sequence[Any]) -> list[Any]:
        """Run a method of every group at once, each with its own share of the `per_env` arguments."""
        for worker, share in zip(self.workers, self._shares[1:], strict=True):
            worker.send(method, *[argument[share] for argument in per_env])
        own = getattr(self.group, method)(*[argument[self._shares[0]] for argument in per_env])
        return [own, *[worker.receive() for worker in self.workers]]

    def _gather(self, method: str) -> list[Any]:
        return [item for part in self._call(method) for item in part]

    @property
    def reset_infos(self) -> list[Info]:  # type: ignore[override]
        return self._gather("latest_reset_infos")

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> Any:
        return concatenate(self._call("reset", seeds, options, cuts))

    def step(self, actions: Any) -> Step:
        results = self._call("step", actions)
        rewards, ended = [], {}
        for share, (_, their_rewards, their_ended) in zip(self._shares, results, strict=True):
            rewards += their_rewards
            for i, info in their_ended.items():
                ended[share.start + i] = info
        return concatenate([result[0] for result in results]), rewards, ended

    def infos(self) -> list[Info]:
        return self._gather("infos")

    def state(self) -> list[dict[str, Any]]:
        return self._gather("state")

    def replay(self, state: Sequence[dict[str, Any]]) -> Any:
        parts = self._call("replay", state)
        return None if any(part is None for part in parts) else concatenate(parts)

    def apply(self, function: Callable[[gym.Env], Any], indices: Sequence[int]) -> list[Any]:
        found: dict[int, Any] = {}
        for worker, share in zip([None, *self.workers], self._shares, strict=True):
            inside = [i - share.start for i in indices if share.start <= i < share.stop]
            if worker and inside:
                worker.send("apply", function, inside)
            results = worker.receive() if worker and inside else self.group.apply(function, inside)
            found |= {share.start + i: result for i, result in zip(inside, results, strict=True)}
        return [found[i] for i in indices]

    def localised(self) -> Backend:
        groups = [self.group]
        for worker in self.workers:
            worker.send("pickled")
            try:
                groups.append(pickle.loads(worker.receive()))
            except SimulationError as error:
                raise SimulationError(
                    "`envs` needs every environment in this process, and these cannot be pickled out of their "
                    "workers. Pass cores=1, or use get_attr, set_attr and env_method."
                ) from error
        for worker in self.workers:
            worker.send("disown")
            worker.close()
        return EnvGroup.joined(groups)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.group.close()
