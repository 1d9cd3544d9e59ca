"""A back end, presented as an SB3 vector environment."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from stro.simulation.backends.protocol import Backend, Info, Step
from stro.simulation.batches import SCALARS
from stro.simulation.seeds import derive_seeds

# Attributes that describe a task, and through which no program steers it. Reading them keeps a fast back end.
DESCRIPTIONS = {"spec", "metadata", "render_mode", "observation_space", "action_space"}


class BackendVecEnv(VecEnv):
    """It reports episodes as SB3's Monitor does. A change to the environments may swap `backend` for a slower one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        VecEnv.__init__(self, backend.n_envs, backend.observation_space, backend.action_space)
        self.metadata = self.get_attr("metadata", 0)[0]
        self._cuts = [0] * self.num_envs
        self._last: Step = (None, np.zeros(self.num_envs), {})

    @property
    def reset_infos(self) -> list[Info]:
        return self.backend.reset_infos

    @reset_infos.setter
    def reset_infos(self, _: list[Info]) -> None:
        """VecEnv's constructor assigns empty ones, which the back end starts with too."""

    def spread_phases(self, rollout_steps: int) -> None:
        """After the next reset, abandon the first episodes at evenly spread lengths, and do not report them.

        Where episodes outlast a rollout, every rollout would otherwise see a single phase of the task.
        """
        spec: EnvSpec | None = self.get_attr("spec", 0)[0]
        if (limit := (spec and spec.max_episode_steps) or 0) > rollout_steps:
            self._cuts = [limit * i // self.num_envs for i in range(self.num_envs)]

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(derive_seeds(seed, self.num_envs))
        return self._seeds

    def reset(self) -> Any:
        if any(self._options):
            self.backend = self.backend.editable()
        observations = self.backend.reset(self._seeds, self._options, self._cuts)
        self._reset_seeds()
        self._reset_options()
        self._cuts, self._last = [0] * self.num_envs, (observations, *self._last[1:])
        return observations

    def lean_step(self, actions: Any) -> Step:
        self.actions = actions
        self._last = step = self.backend.step(actions)
        return step

    def infos(self) -> list[Info]:
        return self.backend.infos()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[Info]]:
        return self.lean_step(self.actions)[0], self._rewards(), self._dones(), self.infos()

    def _rewards(self) -> np.ndarray:
        return np.array(self._last[1], np.float32)

    def _dones(self) -> np.ndarray:
        return np.array([i in self._last[2] for i in range(self.num_envs)])

    def state(self) -> dict[str, Any]:
        state = self.backend.state()
        return {} if state is None else {self.backend.state_key: state, "observations": self._last[0]}

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay the episodes in `state`. False if that does not lead to the same observations."""
        if Backend.state_key in state and self.backend.state_key not in state:
            self.backend = self.backend.editable()  # the run was on single environments, and so it stays
        if (key := self.backend.state_key) not in state or (observations := self.backend.replay(state[key])) is None:
            return False
        self._last = (observations, *self._last[1:])
        self._reset_seeds()
        return data_equivalence(observations, state["observations"], exact=True)

    def _indices(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[i] for i in self._get_indices(indices)]

    def _edit(self, function: Callable[[gym.Env], Any], indices: VecEnvIndices) -> list[Any]:
        self.backend = self.backend.editable()
        return self.backend.apply(function, self._indices(indices))

    def has_attr(self, attr_name: str) -> bool:
        if self.backend.has_single_envs:
            return all(self.backend.apply(lambda env: env.has_wrapper_attr(attr_name), self._indices(None)))
        return super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in DESCRIPTIONS:
            return self.backend.attribute(attr_name, self._indices(indices))
        self.backend = self.backend.readable()
        values = self.backend.attribute(attr_name, self._indices(indices))
        if not all(isinstance(value, SCALARS) for value in values):
            self.backend = self.backend.editable()  # the caller may change the environment through them
        return values

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._edit(lambda env: env.set_wrapper_attr(attr_name, value), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._edit(lambda env: env.get_wrapper_attr(method_name)(*method_args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor or not self.backend.has_single_envs:
            return [wrapper_class is Monitor for _ in self._indices(indices)]
        return self.backend.apply(partial(is_wrapped, wrapper_class=wrapper_class), self._indices(indices))

    def get_images(self) -> Sequence[Any]:
        self.backend = self.backend.readable()
        return self.backend.apply(lambda env: env.render(), self._indices(None))

    def close(self) -> None:
        self.backend.close()


class SingleEnvsVecEnv(BackendVecEnv, DummyVecEnv):
    """With single environments behind it, it can stand wherever a DummyVecEnv does, and has all its attributes."""

    @property
    def envs(self) -> list[gym.Env]:
        """All the environments. From the first use on they are stepped in this process, one by one."""
        self.backend = self.backend.localised()
        return self.backend.envs  # type: ignore[attr-defined]

    @envs.setter
    def envs(self, envs: list[gym.Env]) -> None:
        self.envs[:] = envs

    @property
    def buf_obs(self) -> OrderedDict[Any, np.ndarray]:  # type: ignore[override]
        batch = self._last[0]
        if isinstance(batch, tuple):
            return OrderedDict(enumerate(batch))
        return OrderedDict(batch if isinstance(batch, dict) else {None: batch})

    keys = property(lambda self: list(self.buf_obs))
    buf_rews = property(BackendVecEnv._rewards)
    buf_dones = property(BackendVecEnv._dones)
    buf_infos = property(BackendVecEnv.infos)
