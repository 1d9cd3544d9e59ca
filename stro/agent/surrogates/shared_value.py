"""A value that shares weights with the policy, and so is fitted by the policy's own steps."""

import numpy as np
import torch
from torch import Tensor

from stro.agent.heads import Heads
from stro.trust_region.subproblem import Step
from stro.trust_region.surrogate import ValueTerm

# Advantages are scaled by a running spread of at least this share of the largest reward, so that a long stretch
# without rewards is not blown up into a signal.
MIN_SPREAD = 0.02
LEVEL_RATE = 0.5


class SharedValue:
    """The head's bias alone takes the mean error. Left to the step, it inflates the features, and the logits too."""

    def __init__(self, heads: Heads) -> None:
        self.heads = heads
        self.spread, self.largest_reward, self.weight = 0.0, 0.0, 0.1
        self._bias = heads.value_bias

    def term(self, values: Tensor, advantages: Tensor, weights: Tensor, rewards: Tensor, radius: float) -> ValueTerm:
        """The value's part of the next step's surrogate. `weights` are importance weights."""
        size = float(advantages.square().mean().sqrt())
        self.largest_reward = max(self.largest_reward, float(rewards.abs().max()))
        running = 0.95 * self.spread + 0.05 * size if self.spread else size
        self.spread = max(running, MIN_SPREAD * (self.largest_reward or 1.0))
        errors = weights.clamp(max=1) * advantages
        level = 0.0 if self._bias is None else float(errors.mean())
        return ValueTerm(values + errors - level, self.spread, self.weight, radius, level)

    @torch.no_grad()
    def after(self, step: Step, term: ValueTerm) -> None:
        """Move the bias, and weigh the value's error so that policy and value each use their own radius."""
        if self._bias is not None:
            self._bias += LEVEL_RATE * term.level / self.heads.value_scale.scale
        if step.kl > 0 and step.value_move > 0:
            imbalance = (term.radius / step.value_move) / (step.radius / step.kl)
            self.weight = float(np.clip(self.weight * np.clip(imbalance, 0.1, 10) ** 0.1, 1e-3, 10))
