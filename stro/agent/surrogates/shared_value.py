"""A value that shares weights with the policy, and so is fitted by the policy's own steps."""

import numpy as np
from torch import Tensor

from stro.agent.policies.bridge import Bridge
from stro.agent.policies.tensors import Weights
from stro.trust_region.local_model import ValueTerm
from stro.trust_region.subproblem import Step

# Advantages are scaled by a running spread of at least this share of the largest reward, so that a long stretch
# without rewards is not blown up into a signal.
MIN_SPREAD = 0.02
LEVEL_RATE = 0.5


class SharedValue:
    """The head's bias alone takes the mean error. Left to the step, it inflates the features, and the logits too."""

    def __init__(self, bridge: Bridge) -> None:
        self.spread, self.largest_reward, self.weight = 0.0, 0.0, 0.1
        self._bias, self._slope = f"{bridge.value_head}.bias", bridge.bias_slope

    def term(self, values: Tensor, advantages: Tensor, weights: Tensor, rewards: Tensor, radius: float) -> ValueTerm:
        """The value's part of the next step's surrogate. `weights` are importance weights."""
        size = float(advantages.square().mean().sqrt())
        self.largest_reward = max(self.largest_reward, float(rewards.abs().max()))
        running = 0.95 * self.spread + 0.05 * size if self.spread else size
        self.spread = max(running, MIN_SPREAD * (self.largest_reward or 1.0))
        errors = weights.clamp(max=1) * advantages
        level = float(errors.mean()) if self._slope else 0.0
        return ValueTerm(values + errors - level, self.spread, self.weight, radius, level)

    def after(self, step: Step, term: ValueTerm, weights: Weights) -> Weights:
        """Move the bias, and weigh the value's error so that policy and value each use their own radius."""
        if step.kl > 0 and step.value_move > 0:
            imbalance = (term.radius / step.value_move) / (step.radius / step.kl)
            self.weight = float(np.clip(self.weight * np.clip(imbalance, 0.1, 10) ** 0.1, 1e-3, 10))
        if not self._slope:
            return weights
        return weights | {self._bias: weights[self._bias] + LEVEL_RATE * term.level / self._slope}
