"""Play a trained model, with its masks and its memory."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from stro.agent.policies.distributions import choose
from stro.agent.policies.networks import has_memory
from stro.simulation.masks import KEY, checked_masks, mask_reader

State = tuple[np.ndarray, ...] | None


def masked_actions(
    policy: Any, observations: Any, masks: Tensor, state: Any, deterministic: bool
) -> tuple[Tensor, Any]:
    """Rows of actions among those allowed, and the policy's next state."""
    if has_memory(policy):
        distribution, state = policy.get_distribution(observations, state, state[0].new_zeros(state[0].shape[1]))
    else:
        distribution = policy.get_distribution(observations)
    return choose(distribution, masks, deterministic), state


@torch.no_grad()
def predict(model: Any, raw: Any, state: Any, starts: Any, deterministic: bool, masks: Any) -> tuple[Any, State]:
    """`STRO.predict`."""
    policy, adapter, space = model.policy, model.adapter, model.action_space
    observation = adapter.observation(raw)
    if masks is None and model.masks is True and KEY in adapter.observation_leaves:
        masks = observation[KEY]
    if masks is None:
        action, state = policy.predict(observation, state, starts, deterministic)
        return adapter.action(action), state
    policy.set_training_mode(False)
    observations, batched = policy.obs_to_tensor(observation)
    if not batched or (isinstance(masks, np.ndarray) and masks.ndim == 1):
        masks = [masks]
    allowed = torch.tensor(checked_masks(masks, adapter), device=policy.device)
    if has_memory(policy):
        layers, _, size = policy.lstm_hidden_state_shape
        kept = 1.0 if starts is None else 1 - np.reshape(starts, (1, -1, 1)).astype(np.float32)
        state = state or (np.zeros((layers, len(allowed), size)),) * 2
        state = tuple(torch.tensor(part * kept, dtype=torch.float32, device=policy.device) for part in state)
    rows, after = masked_actions(policy, observations, allowed, state, deterministic)
    action = rows.cpu().numpy().reshape(-1, *space.shape).astype(space.dtype)
    action = action.clip(space.low, space.high) if isinstance(space, spaces.Box) else action
    state = tuple(part.cpu().numpy() for part in after) if has_memory(policy) else state
    return adapter.action(action if batched else action.squeeze(0)), state


class Pilot:
    """Steps a vector environment, in its own spaces, with a model's actions."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        self.model, self.env, self.masks = model, env, mask_reader(env, model.adapter, model.masks)
        self.reset()

    def reset(self) -> None:
        self.observations, self.starts, self.steps = self.env.reset(), np.ones(self.env.num_envs, bool), 0
        self.state: State = None
        self._carried: dict[str, Any] = {}

    def step(self, deterministic: bool) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """The actions played, and the rewards, ends and infos that followed."""
        model, allowed = self.model, None
        if self.masks:
            allowed = self.masks.read(
                model.adapter.observation(self.observations), self.starts, self._carried, self.steps
            )
        actions, self.state = model.predict(self.observations, self.state, self.starts, deterministic, allowed)
        self.observations, rewards, self.starts, infos = self.env.step(actions)
        self.steps += self.env.num_envs
        if self.masks:
            self.masks.keep(infos.copy, self._carried)
        return actions, rewards, self.starts, infos
