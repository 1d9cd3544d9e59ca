"""A lean rollout loop. It serves SB3's callbacks, and computes what they seldom read only when they do."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.collection.actors import make_actor
from stro.agent.collection.batch import Batch
from stro.agent.heads import Heads
from stro.simulation.checks import require_finite
from stro.simulation.stepping import stepper_for
from stro.trust_region.network import each


class CallbackLocals(dict[str, Any]):
    """The `locals` of callbacks. Entries in `lazy` are computed when read."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.lazy: dict[str, Callable[[], Any]] = {}

    def __missing__(self, key: str) -> Any:
        return self.lazy[key]()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.lazy

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Rollout:
    """Fills `buffer` as SB3 would, and builds the `Batch` that STRO learns from."""

    def __init__(
        self, model: OnPolicyAlgorithm, heads: Heads, rng: np.random.Generator, env: VecEnv, buffer: RolloutBuffer
    ) -> None:
        buffer.reset()
        self.model, self.heads, self.env, self.buffer = model, heads, env, buffer
        self.n_steps, self.n_envs, self.steps_before = buffer.buffer_size, env.num_envs, model.num_timesteps
        self.actor = make_actor(heads, rng, self.n_steps, self.n_envs)
        self.stepper = stepper_for(env)
        self.chosen = np.empty((self.n_steps, self.n_envs, heads.family.n_actions), np.float32)
        self.dones = np.zeros((self.n_steps, self.n_envs), bool)
        self.truncations: dict[int, Any] = {}  # the observation after each row that a time limit ended
        self.broken = False
        self._infos: list[dict[str, Any]] | None = None

    def run(self, callback: BaseCallback, recover: Callable[[], bool]) -> Batch | None:
        """None if a callback stopped it. `recover` swaps a non-finite trial for the incumbent, if there is one."""
        model, buffer, act, step_envs = self.model, self.buffer, self.actor.act, self.stepper.step
        for_env, publish = self._action_converter(), self._publisher(callback)
        note_infos = model._update_info_buffer
        for step in range(self.n_steps):
            if model.use_sde and step % (model.sde_sample_freq if model.sde_sample_freq > 0 else self.n_steps) == 0:
                model.policy.reset_noise(self.n_envs)
            self._store_observations(step)
            self.chosen[step] = chosen = act(step, model._last_obs)
            if not math.isfinite(self.actor.outputs[step].sum()):
                self.chosen[step] = chosen = self._act_after_fault(step, recover)
            actions, clipped_actions = for_env(chosen)
            new_obs, buffer.rewards[step], ended = step_envs(clipped_actions)
            model.num_timesteps += self.n_envs
            dones, self._infos = self.dones[step], None
            if ended:
                self._end_episodes(step, ended)
                note_infos(list(ended.values()), np.ones(len(ended), bool))
            go_on = publish(step, actions, clipped_actions, new_obs, dones)
            buffer.actions[step], buffer.episode_starts[step] = (
                actions.reshape(self.n_envs, -1),
                model._last_episode_starts,
            )
            buffer.pos += 1
            model._last_obs, model._last_episode_starts = new_obs, dones
            if not go_on:
                return None
        return self._finish(callback)

    def _store_observations(self, step: int) -> None:
        stored, observations = self.buffer.observations, self.model._last_obs
        if isinstance(stored, dict):
            for key, array in stored.items():
                array[step] = observations[key].reshape(array.shape[1:])  # type: ignore[index]
        else:
            stored[step] = observations.reshape(stored.shape[1:])  # type: ignore[union-attr]

    def _action_converter(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """From sampled actions to SB3's `actions` and `clipped_actions`."""
        space, policy = self.model.action_space, self.model.policy
        shape = (self.n_envs, *(space.shape or ()))

        def convert(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            actions = chosen.reshape(shape)
            if not isinstance(space, spaces.Box):
                return actions, actions.astype(space.dtype)
            if squash:
                return (actions := np.tanh(actions)), policy.unscale_action(actions)
            return actions, np.minimum(np.maximum(actions, space.low), space.high)

        squash = policy.squash_output
        return convert

    def _act_after_fault(self, step: int, recover: Callable[[], bool]) -> np.ndarray:
        self._check_data(step + 1)
        if self.broken or not recover():
            raise FloatingPointError(
                "The policy's outputs are not finite, and there is no earlier policy to go back to."
            )
        self.broken = True
        self.actor.reload()
        return self.actor.act(step, self.model._last_obs)

    def _check_data(self, n_steps: int) -> None:
        require_finite("reward", self.buffer.rewards[:n_steps], self.steps_before)
        seen = each(lambda stored: stored[:n_steps], self.buffer.observations)
        require_finite("observation", seen, self.steps_before - self.n_envs)

    def _end_episodes(self, step: int, ended: dict[int, dict[str, Any]]) -> None:
        for i, info in ended.items():
            self.dones[step, i] = True
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                last = each(np.asarray, info["terminal_observation"])
                require_finite("observation", each(lambda x: x[None, None], last), self.model.num_timesteps - 1, i)
                self.truncations[step * self.n_envs + i] = last

    def _all_infos(self) -> list[dict[str, Any]]:
        if self._infos is None:
            self._infos = self.stepper.infos()
        return self._infos

    def _publisher(self, callback: BaseCallback) -> Callable[..., bool]:
        """A function that shows callbacks one step, under the names that SB3's loop gives them."""
        model, buffer, heads = self.model, self.buffer, self.heads
        names: dict[str, Any] = {
            "self": model,
            "env": self.env,
            "rollout_buffer": buffer,
            "n_rollout_steps": self.n_steps,
        }
        lazy: dict[str, Callable[[], Any]] = {
            "infos": self._all_infos,
            "obs_tensor": lambda: obs_as_tensor(model._last_obs, model.device),  # type: ignore[arg-type]
            "values": lambda: heads.state_values(heads.tensors(model._last_obs))[:, None],
            "log_probs": lambda: self._log_probs(names["n_steps"]).to(model.device),
        }
        if is_lazy := isinstance(callback.locals, CallbackLocals):
            callback.locals.lazy = lazy

        def publish(step: int, actions: Any, clipped_actions: Any, new_obs: Any, dones: np.ndarray) -> bool:
            names.update(n_steps=step, actions=actions, clipped_actions=clipped_actions, new_obs=new_obs, dones=dones)
            names["rewards"] = buffer.rewards[step]
            callback.update_locals(names if is_lazy else names | {key: read() for key, read in lazy.items()})
            return callback.on_step()

        return publish

    def _log_probs(self, steps: int | slice) -> torch.Tensor:
        outputs, chosen = (torch.from_numpy(x[steps]).flatten(0, -2) for x in (self.actor.outputs, self.chosen))
        return self.heads.family.log_prob(outputs, chosen)

    def _finish(self, callback: BaseCallback) -> Batch:
        self._check_data(self.n_steps)
        require_finite(
            "observation", each(lambda x: x[None], self.model._last_obs), self.model.num_timesteps - self.n_envs
        )
        batch = self._batch()
        batch.revalue(self.heads)
        given = self._complete_buffer(batch)
        callback.on_rollout_end()
        self._adopt_edits(batch, given)
        return batch

    def _batch(self) -> Batch:
        buffer, heads, last_row = self.buffer, self.heads, (self.n_steps - 1) * self.n_envs
        running = np.flatnonzero(~self.dones[-1])

        def edges(stored: np.ndarray, last: np.ndarray, *truncated: np.ndarray) -> np.ndarray:
            parts = [part.reshape(-1, *stored.shape[2:]) for part in (last[running], *truncated)]
            # A network may not take an empty batch, so the first observation stands in at the end.
            return np.concatenate([*parts, stored[0, :1]], dtype=stored.dtype, casting="unsafe")

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=heads.device)

        rows = np.array([*(last_row + running), *self.truncations], np.int64)
        return Batch(
            observations=heads.tensors(each(lambda x: x.reshape(-1, *x.shape[2:]), buffer.observations)),
            actions=tensor(self.chosen).flatten(0, 1),
            rewards=(rewards := tensor(buffer.rewards)),
            done=tensor(self.dones),
            starts=tensor(buffer.episode_starts[0] > 0),
            edge_rows=tensor(rows),
            edge_observations=heads.tensors(
                each(edges, buffer.observations, self.model._last_obs, *self.truncations.values())
            ),
            behaviour=self._log_probs(slice(None)).to(heads.device),
            outputs=tensor(self.actor.outputs).flatten(0, 1),
            values=rewards,
            next_values=rewards,
            broken=self.broken,
        )

    def _complete_buffer(self, batch: Batch) -> np.ndarray:
        """Fill in what SB3 computes step by step. Returns the advantages."""
        buffer, gamma = self.buffer, self.model.gamma
        advantages = batch.advantages(gamma, self.model.gae_lambda).cpu().numpy()
        buffer.values[:], buffer.advantages[:] = batch.values.cpu().numpy(), advantages
        buffer.returns[:] = buffer.values + advantages
        buffer.log_probs[:] = batch.behaviour.view_as(batch.rewards).cpu().numpy()
        buffer.rewards += gamma * (batch.next_values * batch.done).cpu().numpy()
        buffer.full = True
        if type(buffer) not in (RolloutBuffer, DictRolloutBuffer):
            buffer.compute_returns_and_advantage(batch.next_values[-1], self.dones[-1])
        return advantages

    def _adopt_edits(self, batch: Batch, given: np.ndarray) -> None:
        """A callback or a buffer class may edit the advantages, as for an exploration bonus.

        STRO computes advantages again for each policy, so the edit becomes the change of rewards that causes it.
        """
        edited = self.buffer.advantages
        if edited.shape == given.shape and (change := edited - given).any():
            change[:-1] -= self.model.gamma * self.model.gae_lambda * ~self.dones[:-1] * change[1:]
            batch.rewards = batch.rewards + torch.from_numpy(change).to(batch.rewards)
