"""Atari on ale-py's vector environment."""

import time
from collections.abc import Sequence
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from stro.errors import InputError, suggestion
from stro.simulation.seeds import derive_seeds

OPTIONS = {
    "game",
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
    "noop_max",
    "use_fire_reset",
}


def make_emulators(spec: EnvSpec, n_envs: int, threads: int = 1, **screen: Any) -> ale_py.AtariVectorEnv:
    """Emulators that skip 4 frames whatever the id says, with the id's own sticky-action setting.

    ALE's life options stay off: one restarts the game at the first lost life, and with both off a done is a game over.
    """
    registered = gym.registry[spec.id].kwargs
    for key, value in spec.kwargs.items():
        if key not in OPTIONS and (key not in registered or registered[key] != value):
            raise InputError(f"Atari takes no argument {key!r}.{suggestion(key, OPTIONS)}")
    options = {key: value for key, value in spec.kwargs.items() if key in OPTIONS}
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py.AtariVectorEnv(
        num_envs=n_envs, num_threads=threads, reward_clipping=False, autoreset_mode="SameStep", **options, **screen
    )


class AtariVecEnv(VecEnv):
    """Stacks of four 84x84 frames. `episode` in the infos is always a whole game's raw score.

    In `training`, rewards are clipped to their sign, and a lost life is a done although the game goes on.
    """

    def __init__(self, spec: EnvSpec, n_envs: int, threads: int = 1, training: bool = True) -> None:
        self.emulators = make_emulators(spec, n_envs, min(threads, n_envs))
        self.spec, self.training, self.render_mode = spec, training, None
        self._began = time.time()
        super().__init__(n_envs, self.emulators.single_observation_space, self.emulators.single_action_space)
        self.seed()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(derive_seeds(seed, self.num_envs))
        return self._seeds

    def reset(self) -> np.ndarray:
        frames, info = self.emulators.reset(seed=None if self._seeds[0] is None else np.array(self._seeds))
        self._reset_seeds()
        self._lives = info["lives"]
        self._scores, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return frames

    def step_async(self, actions: np.ndarray) -> None:
        self.emulators.send(np.asarray(actions, np.int64).reshape(self.num_envs))

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        frames, rewards, terminated, truncated, info = self.emulators.recv()
        self._scores += rewards
        self._lengths += 1
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{"lives": lives} for lives in info["lives"].tolist()]
        for i in np.flatnonzero(dones):
            infos[i] |= {
                "episode": {"r": float(self._scores[i]), "l": int(self._lengths[i]), "t": time.time() - self._began},
                "terminal_observation": info["final_obs"][i].copy(),
                "TimeLimit.truncated": bool(truncated[i] and not terminated[i]),
            }
            self._scores[i] = self._lengths[i] = 0
        if self.training:
            dones, rewards = dones | (info["lives"] < self._lives), np.sign(rewards)
        self._lives = info["lives"]
        return frames, rewards.astype(np.float32), dones, infos

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> bool:
        """ALE's vector environment gives no access to an emulator's state."""
        return False

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError("Atari's vector environment holds no single environments to set attributes on.")

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        raise AttributeError("Atari's vector environment holds no single environments to call methods on.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def close(self) -> None:
        self.emulators.close()
