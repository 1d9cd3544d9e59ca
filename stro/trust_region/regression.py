"""Gauss-Newton steps, preconditioned with K-FAC, that lower the squared errors of a one-output network."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stro.trust_region.kfac import Kfac
from stro.trust_region.network import Inputs, Network, take
from stro.trust_region.options import CriticOptions

# Curvature along a direction is measured on this many rows, by a move that changes the outputs by about this much.
PROBE_ROWS = 128
PROBE_CHANGE = 0.01


class Sample(NamedTuple):
    inputs: Inputs
    # From the outputs, shape (N, 1), to target − output. Targets may depend on the outputs, as TD targets do.
    errors: Callable[[Tensor], Tensor]


class Regression:
    """Outputs should have a size near 1."""

    def __init__(self, network: Network, options: CriticOptions) -> None:
        self.network, self.options = network, options
        self.kfac = Kfac(network, options.critic_damping, memory=0.5)

    def refresh(self, inputs: Inputs) -> None:
        self.kfac.refresh(inputs, torch.ones_like)

    def step(self, start: Tensor, sample: Sample) -> Tensor:
        """The weights after one step from `start`. The network is left near them."""
        network = self.network
        network.move(start)
        outputs, pull_back = network.linearize(sample.inputs)
        errors = sample.errors(outputs)
        gradient = pull_back(errors / len(errors))
        direction = self.kfac.solve(gradient)
        slope = float(gradient @ direction)
        if not 1e-20 < slope < math.inf:
            return start
        # An odd stride, or it would meet the same few of a power of two of interleaved segments.
        some = slice(None, None, len(errors) // PROBE_ROWS | 1 if network.separable else 1)
        probe = PROBE_CHANGE / math.sqrt(slope)
        network.move(start, direction, probe)
        change = (network.outputs(take(sample.inputs, some)) - outputs[some]).view(-1)
        curvature = float(change @ change) / len(change) / probe**2
        if not 0 < curvature < math.inf:
            return start
        # The probe can miss the rows that move most, but no step should change more than there is to correct.
        best = min(slope / curvature, float(errors.norm()) / math.sqrt(len(errors) * curvature))
        return torch.add(start, direction, alpha=self.options.critic_rate * best)
