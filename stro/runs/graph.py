"""A policy as a function of tensors, which a graph can hold."""

from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn
from torch.nn.functional import linear

from stro.agent.playing import masked_actions
from stro.agent.policies.networks import has_memory
from stro.simulation.masks import KEY
from stro.simulation.normalizations import Normalization
from stro.simulation.spaces import Leaf, SpaceAdapter, is_image


def torch_dtype(space: spaces.Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


def _lstm_step(features: Tensor, state: list[Tensor], _starts: Tensor, lstm: nn.LSTM) -> tuple[Tensor, list[Tensor]]:
    """One step of sb3-contrib's `_process_sequence`, which itself branches on the data."""
    hidden, cells = [], []
    for layer in range(lstm.num_layers):
        gates = sum(
            linear(value, getattr(lstm, f"weight_{source}_l{layer}"), getattr(lstm, f"bias_{source}_l{layer}", None))
            for source, value in (("ih", features), ("hh", state[0][layer]))
        )
        admit, keep, news, show = gates.split(lstm.hidden_size, 1)  # type: ignore[union-attr]
        cells.append(keep.sigmoid() * state[1][layer] + admit.sigmoid() * news.tanh())
        hidden.append(features := show.sigmoid() * cells[-1].tanh())
    return features, [torch.stack(hidden), torch.stack(cells)]


class DeterministicPolicy(nn.Module):
    """`predict(deterministic=True)` in tensor operations alone, with one batch for each array of the two spaces.

    If it is `masked`, the mask is an input of its own, unless the observation holds it.
    """

    def __init__(
        self, policy: BasePolicy, adapter: SpaceAdapter, normalizations: list[Normalization], masked: bool
    ) -> None:
        super().__init__()
        self.policy, self.adapter, self.normalizations, self.masked = policy, adapter, normalizations, masked
        self.moments = [step.pooled() for step in normalizations]

    def forward(self, raw: list[Tensor], masks: list[Tensor], state: list[Tensor]) -> list[Tensor]:
        """The parts of the action, then those of the next state."""
        given = dict(zip(self.adapter.observation_leaves, raw, strict=True))
        parts: Any = {key: self._observation(key, value) for key, value in given.items()}
        allowed: Any = (masks[0] if masks else given[KEY].flatten(1).bool()) if self.masked else None
        observations = parts.get("", parts)
        if has_memory(self.policy):
            with patch.object(self.policy, "_process_sequence", _lstm_step):
                actions, state = self._recall(observations, allowed, state)
        elif self.masked:
            actions = masked_actions(self.policy, observations, allowed, None, True)[0]
        else:
            actions = self.policy._predict(observations, deterministic=True)
        leaves = self.adapter.action_leaves
        entries = self._in_range(actions).split([leaf.size for leaf in leaves], 1)
        return [*(_raw_action(leaf, action) for leaf, action in zip(leaves, entries, strict=True)), *state]

    def _recall(self, observations: Any, allowed: Tensor | None, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if allowed is not None:
            return masked_actions(self.policy, observations, allowed, state, True)
        policy: Any = self.policy
        return policy._predict(observations, state, state[0].new_zeros(state[0].shape[1]), deterministic=True)

    def _observation(self, key: str, value: Tensor) -> Tensor:
        leaf, space = self.adapter.observation_leaves[key], self.policy.observation_space
        for step, moments in zip(self.normalizations, self.moments, strict=True):
            if found := moments.get(leaf.name):
                mean, deviation = torch.tensor(found.mean), torch.tensor(np.sqrt(found.var + step.epsilon))
                value = ((value.double() - mean) / deviation).float().clamp(-step.clip, step.clip)
        shape = (space[key] if key else space).shape or ()  # type: ignore[index]
        if is_image(leaf.raw):
            return value if shape == leaf.raw.shape else value.permute(0, 3, 1, 2)
        if isinstance(leaf.raw, spaces.Discrete | spaces.MultiDiscrete):
            value = value.long() - torch.tensor(leaf.offset)
        else:
            value = value.float()
        return value.reshape(-1, *shape)

    def _in_range(self, actions: Tensor) -> Tensor:
        """In the policy's own space, with shape (batch, entries)."""
        space: Any = self.adapter.action_space
        actions = actions.reshape(-1, int(np.prod(space.shape)))
        if not isinstance(space, spaces.Box):
            return actions.long()
        low, high = torch.tensor(space.low.ravel()), torch.tensor(space.high.ravel())
        actions = (low + (actions + 1) / 2 * (high - low)) if self.policy.squash_output else actions
        return actions.to(low.dtype).maximum(low).minimum(high)


def _raw_action(leaf: Leaf, action: Tensor) -> Tensor:
    action, dtype = action.reshape(-1, *(leaf.raw.shape or ())), torch_dtype(leaf.raw)
    if not isinstance(leaf.inner, spaces.Box):
        return (action.long() + torch.tensor(leaf.offset)).to(dtype)
    return (action if dtype.is_floating_point else action.round()).to(dtype)
