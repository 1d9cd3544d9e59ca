"""Least-squares fit of a one-output network, by Gauss-Newton steps preconditioned with K-FAC."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.kfac import Kfac
from stro.trust_region.network import Inputs, Network, take
from stro.trust_region.noisy_search import probabilistic_step
from stro.trust_region.options import CriticOptions
from stro.trust_region.sampling import draw_rows

# Curvature along a direction is measured on this many rows, by a move that changes the outputs by about this much.
PROBE_ROWS = 128
PROBE_CHANGE = 0.01


class Regression:
    def __init__(self, network: Network, options: CriticOptions, rng: np.random.Generator) -> None:
        self.network, self.options, self.rng = network, options, rng
        self.kfac = Kfac(network, options.critic_damping, memory=0.5)

    def fit(self, inputs: Inputs, targets: Tensor) -> None:
        """Lower mean((outputs − targets)²). Targets have shape (N, 1), and a size near 1."""
        self.kfac.refresh(self._minibatch(inputs, targets)[0], torch.ones_like)
        for _ in range(self.options.critic_steps):
            self._step(inputs, targets)

    def _minibatch(self, inputs: Inputs, targets: Tensor) -> tuple[Inputs, Tensor]:
        rows = draw_rows(self.rng, len(targets), self.options.critic_minibatch, targets.device)
        return take(inputs, rows), targets[rows]

    def _step(self, inputs: Inputs, targets: Tensor) -> None:
        network, (x, y) = self.network, self._minibatch(inputs, targets)
        outputs, gradient = network.gradient(x, lambda out, rows: (y[rows] - out) / len(y))
        direction = self.kfac.solve(gradient)
        slope = float(gradient @ direction)
        if not math.isfinite(slope):
            self.kfac.reset()
            self.kfac.refresh(x, torch.ones_like)
        if not 1e-20 < slope < math.inf:
            return
        start, probe = network.weights(), PROBE_CHANGE / math.sqrt(slope)
        some = slice(None, None, max(len(y) // PROBE_ROWS, 1))
        network.move(start, direction, probe)
        curvature = float((network.outputs(take(x, some)) - outputs[some]).square().mean()) / probe**2
        if not 0 < curvature < math.inf:
            network.move(start)
            return
        # The probe can miss the rows that move most, but no step should change more than there is to correct.
        best = min(slope / curvature, math.sqrt(float((y - outputs).square().mean()) / curvature))
        step = self.options.critic_rate * best
        if self.options.critic_step_rule == "probabilistic":
            step = probabilistic_step(lambda: self._losses_along(inputs, targets, start, direction), -slope, step)
        network.move(start, direction, step)

    def _losses_along(
        self, inputs: Inputs, targets: Tensor, start: Tensor, direction: Tensor
    ) -> Callable[[float], Tensor]:
        x, y = self._minibatch(inputs, targets)

        def losses(step: float) -> Tensor:
            self.network.move(start, direction, step)
            return 0.5 * (self.network.outputs(x) - y).square()[:, 0]

        return losses
