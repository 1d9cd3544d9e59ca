"""The native back end. A real environment stands behind each simulation: it makes the resets, and is brought up to
date when a program looks at it.
"""

import importlib.util
import inspect
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from stro.simulation.backends.gymnasium import MAX_REPLAY, EnvGroup, last_info
from stro.simulation.backends.mujoco.tasks import KNOWN_ARGUMENTS, TASKS
from stro.simulation.backends.processes import Processes
from stro.simulation.backends.protocol import Backend, Info, Step
from stro.simulation.registry import make_env

# These draw nothing unless asked to.
PASSIVE_RENDERING = (None, "rgb_array", "depth_array", "rgbd_tuple")
# These step in less time than it takes to wake a thread.
QUICK = {"InvertedPendulum", "Reacher"}
TRIAL_STEPS = 4


def _is_patched(task: type) -> bool:
    """Whether a program has replaced one of the methods of Gymnasium's class."""
    return any(
        function.__globals__["__name__"] != owner.__module__
        for owner in task.__mro__[:2]
        for member in vars(owner).values()
        if inspect.isfunction(function := member.fget if isinstance(member, property) else member)
    )


class MujocoBatch(EnvGroup):
    def __init__(self, envs: Sequence[gym.Env], spec: EnvSpec, threads: int) -> None:
        from stro.simulation.backends.mujoco.physics import Physics

        super().__init__(envs)
        self._unwrapped: list[Any] = [env.unwrapped for env in envs]
        first = self._unwrapped[0]
        self._task = TASKS[str(spec.entry_point)](first, self.n_envs)
        self._physics = Physics(first.model, self.n_envs, threads, self._task.fields, first.frame_skip)
        self._limit = spec.max_episode_steps or math.inf
        self._shape = (self.n_envs, first.model.nu)
        # Times are counted in steps of the batch. Each environment and its episode are as they were at `_updated`.
        self._now, self._updated = 0, [0] * self.n_envs
        self._deadlines = [math.inf] * self.n_envs
        self._scores = np.zeros(self.n_envs)
        self._actions: deque[np.ndarray] = deque(maxlen=int(min(self._limit, MAX_REPLAY)))
        self._ended: dict[int, Info] | None = None  # None until a step follows the reset

    @classmethod
    def plays(cls, spec: EnvSpec, training: bool) -> bool:
        return (
            isinstance(spec.entry_point, str)
            and spec.entry_point in TASKS
            and not spec.additional_wrappers
            and spec.kwargs.keys() <= KNOWN_ARGUMENTS
            and spec.kwargs.get("render_mode") in PASSIVE_RENDERING
            and importlib.util.find_spec("mujoco.batch") is not None  # since MuJoCo 3.17
            and not _is_patched(load_env_creator(spec.entry_point))  # type: ignore[arg-type]
        )

    @classmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> Backend:
        if render_mode in PASSIVE_RENDERING and cls._agrees_with_gymnasium(spec):
            return cls([make_env(spec, render_mode) for _ in range(n_envs)], spec, min(cores, n_envs))
        return Processes.open(spec, n_envs, cores, render_mode, training)

    @classmethod
    def _agrees_with_gymnasium(cls, spec: EnvSpec) -> bool:
        """A short trial, against a model, a version of Gymnasium or a build of NumPy that the tests have not met."""
        from stro.simulation.backends.mujoco.physics import Physics

        env = make_env(spec)
        if not Physics.takes(env.get_wrapper_attr("model")):
            return False
        env.action_space.seed(0)
        actions = [env.action_space.sample()[None] for _ in range(TRIAL_STEPS)]

        def play(backend: Backend) -> list[Any]:
            backend.reset([0], [{}], [0])
            steps = [(*backend.step(action)[:2], backend.infos()[0]) for action in actions]
            return [(*results, info | {"episode": None}) for *results, info in steps]

        try:
            np.testing.assert_equal(play(cls([env], spec, 1)), play(EnvGroup([env])))
        except (AssertionError, AttributeError, ValueError):
            return False
        return True

    @classmethod
    def useful_cores(cls, spec: EnvSpec, n_envs: int, available: int) -> int:
        if spec.name in QUICK:
            return 1
        # The largest share sets the pace, so use the fewest cores that give that share. Each needs two envs to gain.
        share = max(-(-n_envs // available), 2)
        return -(-n_envs // share)

    def _take_over(self, i: int) -> None:
        """Go on from where the real environment `i` is."""
        episode, data = self.episodes[i], self._unwrapped[i].data
        self._physics.load(i, data)
        self._task.restart(i, data)
        self._updated[i], self._scores[i] = self._now, episode.score
        self._deadlines[i] = self._now - episode.length + min(episode.cut or math.inf, self._limit)

    def _hand_back(self, i: int) -> None:
        """Bring the real environment `i` up to date. It takes the last step again, which leaves all its data exact."""
        if not (steps := self._now - self._updated[i]):
            return
        episode, inner = self.episodes[i], self._unwrapped[i]
        self._physics.rewind_into(i, inner.data)
        inner.do_simulation(self._actions[-1][i], inner.frame_skip)
        episode.length, episode.score, self._updated[i] = episode.length + steps, float(self._scores[i]), self._now
        if episode.length <= MAX_REPLAY:
            episode.actions += [self._actions[k][i] for k in range(-steps, 0)]
        self.envs[i].set_wrapper_attr("_elapsed_steps", episode.length, force=False)  # TimeLimit's count

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> np.ndarray:
        self.last_infos, self._ended = self.infos(), None
        observations = super().reset(seeds, options, cuts)
        for i in range(self.n_envs):
            self._take_over(i)
        return observations

    def step(self, actions: Any) -> Step:
        actions = np.array(actions, order="C")
        if actions.shape != self._shape:
            raise ValueError(f"Action dimension mismatch. Expected {self._shape}, found {actions.shape}")
        self._physics.step(actions)
        observations, rewards, alive = self._task.outcome(self._physics.sim, actions)
        self._actions.append(actions)
        self._scores += rewards
        self._now += 1
        self._ended = ended = {}
        if self._now in self._deadlines or (alive is not None and np.count_nonzero(alive) < self.n_envs):
            for i, goes_on in enumerate([True] * self.n_envs if alive is None else alive.tolist()):
                if not goes_on or self._deadlines[i] == self._now:
                    ended[i] = self._end(i, observations[i].copy(), not goes_on)
                    observations[i] = self._reset(i)
                    self._take_over(i)
        return observations, rewards, ended

    def _end(self, i: int, observation: np.ndarray, terminated: bool) -> Info:
        episode, info = self.episodes[i], self._task.info(self._physics.sim, i)
        episode.length, episode.score = episode.length + self._now - self._updated[i], float(self._scores[i])
        return last_info(episode, info, observation, terminated, episode.length >= self._limit, self.began)

    def infos(self) -> list[Info]:
        if self._ended is None:
            return super().infos()
        return [
            self._ended.get(i) or self._task.info(self._physics.sim, i) | {"TimeLimit.truncated": False}
            for i in range(self.n_envs)
        ]

    def state(self) -> list[dict[str, Any]]:
        for i in range(self.n_envs):
            self._hand_back(i)
        return super().state()

    def replay(self, state: Sequence[dict[str, Any]]) -> Any:
        observations, self._ended = super().replay(state), None
        for i in range(self.n_envs):
            self._take_over(i)
        return observations

    def apply(self, function: Callable[[gym.Env], Any], indices: Sequence[int]) -> list[Any]:
        for i in indices:
            self._hand_back(i)
        return super().apply(function, indices)

    def editable(self) -> Backend:
        for i in range(self.n_envs):
            self._hand_back(i)
        self.last_infos = self.infos()
        return EnvGroup.joined([self])
