"""Q(s, a): a small network fitted to TD targets by K-FAC steps with momentum."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.kfac import Kfac
from stro.trust_region.mlp import Mlp, smooth
from stro.trust_region.network import each

WIDTHS = (128, 128)
RATE, MOMENTUM, DAMPING = 0.04, 0.8, 3e-4
# A direction may change the outputs by this many times their error. Without the cap, the fit diverges.
MAX_CHANGE = 2.0
AVERAGE_RATE = 0.3
# A reward of many more units than this would wreck the network in one step. Below the least unit, float32 gives out.
MAX_REWARD, MIN_UNIT = 100.0, 1e-30
CURVATURE_INTERVAL, UNIT_INTERVAL = 16, 8


class ActionValues:
    """Q = level + unit·(a network's output). Inputs are standardised rows that end in a 1.

    Steps move `fitted`. Its running average gives the targets, and `publish` copies that for the readers, so that
    they see the same Q wherever and whenever the fit runs.
    """

    def __init__(self, n_inputs: int, rng: np.random.Generator) -> None:
        self.fitted, self.average, self.published = (Mlp([n_inputs, *WIDTHS, 1], smooth) for _ in range(3))
        blocks = self.fitted.blocks(self.fitted.flat)[0]
        for block in blocks:
            gain = (0.1 if block is blocks[-1] else 1) / (block.shape[1] - 1) ** 0.5
            block[:, :-1] = torch.from_numpy(rng.normal(0, gain, block[:, :-1].shape))
        blocks[0][:, -1] = torch.from_numpy(rng.normal(0, 0.5, len(blocks[0])))  # or the norm would erase input sizes
        self.average.move(self.fitted.flat)
        self.kfac, self.velocity = Kfac(self.fitted, DAMPING, memory=0.7), torch.zeros_like(self.fitted.flat)
        self.kfac.inverse_interval = 1
        self.level, self.unit, self.steps = 0.0, 1.0, 0
        self.n_inputs, self.is_published = n_inputs, False

    def step(self, inputs: Tensor, rewards: Tensor, discounts: Tensor, later: Tensor) -> None:
        """Move Q(inputs) towards rewards + discounts·Q(later)."""
        earned = rewards - (1 - discounts) * self.level
        if (least := max(float(earned.abs().max()) / MAX_REWARD, MIN_UNIT)) > self.unit:
            self._rescale(least / self.unit)
        earned /= self.unit
        targets = torch.addcmul(earned, discounts, self.average.outputs(later)[:, 0])
        if self.kfac.is_due(self.steps, CURVATURE_INTERVAL):
            self.kfac.refresh(inputs, torch.ones_like)
        outputs, pull_back = self.fitted.linearize(inputs)
        errors = targets - outputs[:, 0]
        gradient = pull_back(errors[:, None] / len(errors))
        direction = self.kfac.solve(gradient)
        slope, error = float(gradient @ direction), float(errors @ errors) / len(errors)
        if not np.isfinite(slope + error):
            raise FloatingPointError("The learned Q is no longer finite. Are some rewards near 1e38?")
        self.velocity.mul_(MOMENTUM).add_(direction, alpha=min(1, MAX_CHANGE * (error / max(slope, 1e-30)) ** 0.5))
        self.fitted.flat.add_(self.velocity, alpha=RATE)
        self.average.flat.lerp_(self.fitted.flat, AVERAGE_RATE)
        self.steps += 1
        if self.steps % UNIT_INTERVAL == 0 and earned.any():
            self._rescale(max(0.9 + 0.1 * float(targets.std() + 0.1 * targets.mean().abs()), 0.98))

    def _rescale(self, growth: float) -> None:
        """The unit follows the targets' spread, and Q stays as it is."""
        self.unit *= growth
        for flat in (self.fitted.flat, self.average.flat):
            flat[-self.fitted.shapes[-1][1] :] /= min(growth, 1 / MIN_UNIT)

    def publish(self) -> None:
        """`published` then gives Q − level."""
        self.published.move(self.average.flat)
        self.published.scale.fill_(self.unit)
        self.is_published = self.steps > 0

    def state_dict(self) -> dict[str, Any]:
        vectors = [self.fitted.flat, self.average.flat, self.velocity]
        return {"vectors": vectors, "numbers": [self.level, self.unit, self.steps], "kfac": self.kfac.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, saved in zip((self.fitted.flat, self.average.flat, self.velocity), state["vectors"], strict=True):
            own.copy_(saved)
        self.level, self.unit, self.steps = state["numbers"]
        factors = [each(Tensor.cpu, factor) for factor in state["kfac"]["factors"]]  # a run may be on a GPU
        self.kfac.load_state_dict(state["kfac"] | {"factors": factors})
        self.publish()
