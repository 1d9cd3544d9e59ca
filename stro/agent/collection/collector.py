"""Play one rollout with the model's policy, through SB3's own loop, and keep what STRO needs of it."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.collection.batch import Rollout
from stro.agent.policies.bridge import Bridge
from stro.settings.schemas import StroSettings
from stro.simulation.checks import require_finite
from stro.trust_region.network import each

STOCK_BUFFERS = (RolloutBuffer, DictRolloutBuffer)


class Collector:
    """SB3's loop runs any policy and any buffer as PPO would. To it, this object is both env and callback."""

    def __init__(
        self,
        model: Any,
        bridge: Bridge,
        settings: StroSettings,
        env: VecEnv,
        buffer: RolloutBuffer,
        callback: BaseCallback,
    ) -> None:
        self.model, self.bridge, self.settings, self.env, self.buffer = model, bridge, settings, env, buffer
        self.callback, self.steps_before = callback, model.num_timesteps
        self.n_steps, self.n_envs = buffer.buffer_size, env.num_envs
        self.rewards = np.zeros((self.n_steps, self.n_envs), np.float32)
        self.dones = np.zeros((self.n_steps, self.n_envs), bool)
        self.truncations: dict[int, Any] = {}  # the observation after each row that a time limit ended
        self._locals: dict[str, Any] = {}

    def play(self) -> Rollout | None:
        """None if a callback stopped it."""
        if not OnPolicyAlgorithm.collect_rollouts(self.model, self, self, self.buffer, self.n_steps):  # type: ignore[arg-type]
            return None
        buffer, given = self.buffer, self.buffer.advantages.copy()
        rollout = self._rollout(buffer.actions, self._tensor(buffer.log_probs).flatten())
        if type(buffer) not in STOCK_BUFFERS:  # it may have shaped the rewards or the advantages
            with torch.no_grad():
                edges = self.model.policy.predict_values(rollout.edge_observations).flatten()
            values = self._tensor(buffer.values)
            given = rollout.gae(values, rollout.successors(values, edges), self.settings).cpu().numpy()
        return self._finish(rollout, given)

    @property
    def num_envs(self) -> int:
        return self.n_envs

    def step(self, actions: np.ndarray) -> Any:
        if not np.isfinite(actions).all():
            raise FloatingPointError("The policy's actions are not finite.")
        return self.env.step(actions)

    def on_rollout_start(self) -> None:
        """The model has told the callback already."""

    on_rollout_end = on_rollout_start

    def update_locals(self, names: dict[str, Any]) -> None:
        self._locals = names
        self.callback.update_locals(names | {"env": self.env, "callback": self.callback})

    def on_step(self) -> bool:
        go_on, names = self.callback.on_step(), self._locals
        self.rewards[names["n_steps"]] = names["rewards"]  # before SB3 adds the value after a time limit
        self._end_episodes(names["n_steps"], {int(i): names["infos"][i] for i in np.flatnonzero(names["dones"])})
        return go_on

    def fill_buffer(self) -> None:
        """Make the buffer whole up to its position."""

    def check_data(self) -> None:
        """Raises SimulationError if the environment has given anything that is not finite."""
        done, model = self.buffer.pos, self.model
        require_finite("reward", self.rewards[:done], self.steps_before)
        seen = each(lambda stored: stored[:done], self.buffer.observations)
        require_finite("observation", seen, self.steps_before - self.n_envs)
        require_finite("observation", each(lambda x: x[None], model._last_obs), model.num_timesteps - self.n_envs)

    def _end_episodes(self, step: int, ended: dict[int, dict[str, Any]]) -> None:
        for i, info in ended.items():
            self.dones[step, i] = True
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                last = each(np.array, info["terminal_observation"])
                require_finite("observation", each(lambda x: x[None, None], last), self.model.num_timesteps - 1, i)
                self.truncations[step * self.n_envs + i] = last

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.bridge.device)

    def _rollout(self, actions: np.ndarray, log_probs: torch.Tensor) -> Rollout:
        self.check_data()
        stored, running = self.buffer.observations, np.flatnonzero(~self.dones[-1])

        def edges(stored: np.ndarray, last: np.ndarray, *truncated: np.ndarray) -> np.ndarray:
            parts = [part.reshape(-1, *stored.shape[2:]) for part in (last[running], *truncated)]
            # A network may not take an empty batch, so the first observation stands in at the end.
            return np.concatenate([*parts, stored[0, :1]], dtype=stored.dtype, casting="unsafe")

        return Rollout(
            observations=self.bridge.tensors(each(lambda x: x.reshape(-1, *x.shape[2:]), stored)),
            actions=self._tensor(actions).flatten(0, 1).float(),
            rewards=self._tensor(self.rewards),
            done=self._tensor(self.dones),
            starts=self._tensor(self.buffer.episode_starts[0] > 0),
            edge_rows=self._tensor(np.array([*((self.n_steps - 1) * self.n_envs + running), *self.truncations], int)),
            edge_observations=self.bridge.tensors(
                each(edges, stored, self.model._last_obs, *self.truncations.values())
            ),
            behaviour=log_probs,
        )

    def _finish(self, rollout: Rollout, given: np.ndarray) -> Rollout:
        """A callback or a buffer class may edit the `given` advantages, as for an exploration bonus.

        STRO computes advantages again for each policy, so the edit becomes the change of rewards that causes it.
        """
        self.callback.on_rollout_end()
        edited = self.buffer.advantages
        if edited.shape != given.shape:  # a call of the buffer's `get` has flattened it, env by env
            edited = edited.reshape(given.T.shape).T
        if not (change := edited - given).any():
            return rollout
        change[:-1] -= self.settings.gamma * self.settings.gae_lambda * ~self.dones[:-1] * change[1:]
        return Rollout(**rollout.facts() | {"rewards": rollout.rewards + self._tensor(change).float()})
