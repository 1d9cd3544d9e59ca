"""SB3's SAC, and what lets a run record it as it records the others."""

from typing import Any

import numpy as np
import psutil
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from stro.agent.policies.networks import policy_name
from stro.errors import InputError
from stro.settings.baselines import SAC_WIDTHS, BaselineSettings, SacSettings
from stro.simulation.spaces import has_images, leaves


def _buffer_size(settings: SacSettings, env: VecEnv, budget: int) -> int:
    """No more than the run can use. The spare rows keep it from wrapping round, so a longer run can go on from it."""
    size = min(settings.buffer_size, budget + (settings.train_freq + 1) * env.num_envs)
    arrays = [leaf for _, leaf in leaves(env.observation_space, "observation")]
    need = 2 * size * sum(int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in arrays)
    if need > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"SAC's replay of {size:,} steps needs {need / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:.0f} GiB. Lower buffer_size."
        )
    return size


def make_sac(settings: SacSettings, env: VecEnv, budget: int, **run: Any) -> SAC:
    """`run` holds the seed and the device."""
    actor = SAC_WIDTHS if settings.net_arch is None else settings.net_arch
    critic = actor if settings.critic_arch is None else settings.critic_arch
    policy_kwargs = {
        "net_arch": {"pi": list(actor), "qf": list(critic)},
        "activation_fn": nn.ReLU if settings.activation == "relu" else nn.Tanh,
    }
    arguments = settings.model_dump(exclude=set(BaselineSettings.model_fields) - {"gamma"})
    arguments["buffer_size"] = _buffer_size(settings, env, budget)
    if settings.linear_decay:
        arguments["learning_rate"] = LinearSchedule(settings.learning_rate, 0.0, 1.0)
    name = policy_name(env.observation_space, has_images(env.observation_space))
    return SAC(name, env, policy_kwargs=policy_kwargs, **run, **arguments)


class InRollouts(CallbackList):
    """SAC's own rollouts are a step long. Its callbacks hear of one for every `size` steps."""

    def __init__(self, callback: BaseCallback, size: int) -> None:
        super().__init__([callback])
        self.size, self._next = size, 0

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._next:
            self._next = (self.model.num_timesteps // self.size + 1) * self.size
            super()._on_rollout_start()

    def _on_rollout_end(self) -> None:
        if self.model.num_timesteps >= self._next:
            super()._on_rollout_end()

    def _on_step(self) -> bool:
        model, step = self.model, self.locals
        counts = {"n_steps": step["num_collected_steps"] - 1, "n_rollout_steps": step["train_freq"].frequency}
        self.update_child_locals(counts)
        before = model._last_obs
        if super()._on_step():
            return True
        # SB3 would drop this step, and pair a stale observation with the next one.
        model._last_obs = before
        parts = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
        model._store_transition(*(step[name] for name in parts))  # type: ignore[attr-defined]
        return False
