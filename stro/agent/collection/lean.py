"""A lean rollout loop for stro's own policies, masks and memory. What callbacks seldom read is computed on demand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.utils import obs_as_tensor

from stro.agent.collection.batch import Rollout, appraise
from stro.agent.collection.collector import Collector
from stro.agent.policies.players import make_player
from stro.agent.resources import torch_threads
from stro.simulation.masks import MaskReader
from stro.simulation.stepping import stepper_for
from stro.trust_region.network import each


class CallbackLocals(dict[str, Any]):
    """The `locals` of callbacks. Entries in `lazy` are computed when read or listed."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.lazy: dict[str, Callable[[], Any]] = {}

    def __missing__(self, key: str) -> Any:
        return self.lazy[key]()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.lazy

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        return (dict(super().items()) | self.lazy).keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()


class LeanCollector(Collector):
    """Fills the buffer as SB3 would. `settle` brings the policy's critic up to date, before any value is read.

    What a rollout leaves for the next, beyond SB3's last observation, is in the model's `carried`.
    """

    def __init__(self, masks: MaskReader | None, settle: Callable[[], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.masks, self.settle, self.stepper = masks, settle, stepper_for(self.env)
        self.player = make_player(self.bridge, self.model.rng, self.n_steps, self.n_envs, masks is not None)
        self._infos: list[dict[str, Any]] | None = None
        self._allowed: np.ndarray | None = None
        self._filled = 0

    def play(self) -> Rollout | None:
        # Between a step's small passes, idle torch threads would spin on the cores that the simulator needs.
        with torch_threads(1 if self.bridge.own_cnn else torch.get_num_threads()):
            return self._play()

    def _act(self, step: int) -> np.ndarray:
        model = self.model
        if self.masks:
            self._allowed = self.masks.read(
                model._last_obs, model._last_episode_starts, model.carried, model.num_timesteps
            )
        return self.player.act(step, self._inputs(model._last_obs, slice(step, step + 1)), self._allowed)

    def _inputs(self, observations: Any, steps: slice) -> Any:
        """What the policy reads in these steps."""
        return observations

    def _play(self) -> Rollout | None:
        model, buffer, step_envs = self.model, self.buffer, self.stepper.step
        space, publish, n_envs = model.action_space, self._publisher(), self.n_envs
        shape, bounds = (n_envs, *(space.shape or ())), isinstance(space, spaces.Box) and (space.low, space.high)
        noise_interval = model.sde_sample_freq if model.sde_sample_freq > 0 else self.n_steps
        squashed, self.rewards = bounds and model.policy.squash_output, buffer.rewards
        for step in range(self.n_steps):
            if model.use_sde and step % noise_interval == 0:
                model.policy.reset_noise(n_envs)
            actions = self._act(step).reshape(shape)
            clipped = model.policy.unscale_action(actions) if squashed else actions
            clipped = np.minimum(np.maximum(clipped, bounds[0]), bounds[1]) if bounds else clipped.astype(space.dtype)
            self._store_observations(step)
            new_obs, buffer.rewards[step], ended = step_envs(clipped)
            model.num_timesteps += n_envs
            dones, self._infos = self.dones[step], None
            if ended:
                self._end_episodes(step, ended)
            if self.masks:
                self.masks.keep(self._all_infos, model.carried)
            go_on = publish is None or publish(step, actions, clipped, new_obs, dones)
            if ended:
                model._update_info_buffer(list(ended.values()), np.ones(len(ended), bool))
            buffer.actions[step], buffer.episode_starts[step] = actions.reshape(n_envs, -1), model._last_episode_starts
            buffer.pos += 1
            model._last_obs, model._last_episode_starts = new_obs, dones
            if not go_on:
                return None
        return self._complete()

    def _store_observations(self, step: int) -> None:
        stored, observations = self.buffer.observations, self.model._last_obs
        if isinstance(stored, dict):
            for key, array in stored.items():
                array[step] = observations[key].reshape(array.shape[1:])
        else:
            stored[step] = observations.reshape(stored.shape[1:])

    def _all_infos(self) -> list[dict[str, Any]]:
        if self._infos is None:
            self._infos = self.stepper.infos()
        return self._infos

    def _publisher(self) -> Callable[..., bool] | None:
        """A function that shows callbacks one step, under the names that SB3's loop gives them."""
        model, callback, seen = self.model, self.callback, [self.model._last_obs]
        if type(callback) is ConvertCallback and callback.callback is None:
            return None
        names: dict[str, Any] = {"self": model, "env": self.env, "callback": callback, "n_rollout_steps": self.n_steps}
        lazy: dict[str, Callable[[], Any]] = {
            "infos": self._all_infos,
            "rollout_buffer": lambda: self.fill_buffer() or self.buffer,  # type: ignore[func-returns-value]
            "obs_tensor": lambda: obs_as_tensor(seen[0], model.device),
            "values": lambda: self._values(seen[0], slice(names["n_steps"], names["n_steps"] + 1))[:, None],
            "log_probs": lambda: self._log_probs(self.player.outputs[names["n_steps"]], names["actions"]),
        }
        if self.masks:
            lazy["action_masks"] = lambda: self._allowed
        if is_lazy := isinstance(callback.locals, CallbackLocals):
            for key in lazy:
                callback.locals.pop(key, None)  # left by a rollout of SB3's own loop
            callback.locals.lazy = lazy

        def publish(step: int, actions: Any, clipped_actions: Any, new_obs: Any, dones: np.ndarray) -> bool:
            names.update(n_steps=step, actions=actions, clipped_actions=clipped_actions, new_obs=new_obs, dones=dones)
            names["rewards"], seen[0] = self.rewards[step], model._last_obs
            callback.update_locals(names if is_lazy else names | {key: read() for key, read in lazy.items()})
            go_on = callback.on_step()
            self.player.follow_edits()
            return go_on

        return publish

    def _values(self, observations: Any, steps: slice) -> torch.Tensor:
        self.settle()
        return self.bridge.state_values(self.bridge.tensors(self._inputs(observations, steps)))

    def _log_probs(self, outputs: np.ndarray, actions: np.ndarray) -> torch.Tensor:
        rows = self._tensor(outputs).flatten(0, -2)
        return self.bridge.family.log_prob(rows, self._tensor(actions).reshape(len(rows), -1).float())

    def fill_buffer(self) -> None:
        buffer, steps = self.buffer, slice(self._filled, self.buffer.pos)
        if steps.start < steps.stop:
            seen = each(lambda x: x[steps].reshape(-1, *x.shape[2:]), buffer.observations)
            log_probs = self._log_probs(self.player.outputs[steps], buffer.actions[steps])
            for array, found in ((buffer.values, self._values(seen, steps)), (buffer.log_probs, log_probs)):
                array[steps] = found.cpu().numpy().reshape(-1, self.n_envs)
            self._filled = steps.stop

    def _complete(self) -> Rollout:
        buffer, outputs = self.buffer, self.player.outputs
        rollout = self._rollout(buffer.actions, self._log_probs(outputs, buffer.actions))
        if self.player.offsets is not None:
            rollout = replace(rollout, offsets=self._tensor(self.player.offsets).flatten(0, 1))
        self.settle()
        batch = appraise(rollout, self._tensor(outputs).flatten(0, 1), self.bridge, self.settings)
        given = batch.advantages.cpu().numpy()
        buffer.values[:], buffer.advantages[:] = batch.values.cpu().numpy(), given
        buffer.returns[:] = buffer.values + given
        buffer.log_probs[:] = batch.behaviour.view_as(batch.rewards).cpu().numpy()
        buffer.rewards += self.settings.gamma * (batch.next_values * batch.done).cpu().numpy()
        buffer.full, self._filled = True, self.n_steps
        return self._finish(batch, given)
