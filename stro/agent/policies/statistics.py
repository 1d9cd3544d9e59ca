"""What a policy measures of its inputs: the normaliser's moments, a CNN's background and batch norm's statistics."""

from typing import Any

import torch
from torch import nn

from stro.agent.policies.bridge import Bridge
from stro.agent.policies.layers import Normalizer, small_cnns, take_backgrounds
from stro.agent.policies.tensors import Weights
from stro.trust_region.network import Inputs, take

BATCH_NORM_ROWS = 256


class Statistics:
    """Each method returns the weights that it was given, with new statistics. It borrows the policy to measure them."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge, modules = bridge, list(bridge.policy.modules())
        self._normalizers = [m for m in modules if isinstance(m, Normalizer) and m.keys]
        self._norms: list[Any] = [m for m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self._buffers = [name for name, _ in bridge.policy.named_buffers()]
        self.keep_moving = bool(self._normalizers or self._norms)

    def first(self, weights: Weights, observations: Inputs) -> Weights | None:
        """None if the policy has had its first statistics."""
        self.bridge.slots.write(weights)
        unused = any(m.unused for m in self._normalizers) or any(m.num_batches_tracked == 0 for m in self._norms)
        if not (unused or any(cnn.is_blank for cnn in small_cnns(self.bridge.policy))):
            return None
        take_backgrounds(self.bridge.policy, self.bridge.observed(observations))
        return self.moved(weights | self.bridge.slots.read(self._buffers), observations, 1.0)

    @torch.no_grad()
    def moved(self, weights: Weights, observations: Inputs, fraction: float) -> Weights:
        """Go `fraction` of the way to the statistics that include `observations`."""
        slots = self.bridge.slots
        slots.write(weights)
        for normalizer in self._normalizers:
            normalizer.absorb(self.bridge.observed(observations), fraction)
        if self._norms:
            momenta = [norm.momentum for norm in self._norms]
            try:
                for norm in self._norms:
                    norm.training, norm.momentum = True, fraction * (norm.momentum or 0.1)
                self.bridge.joint(take(observations, slice(-BATCH_NORM_ROWS, None)))
            finally:
                for norm, momentum in zip(self._norms, momenta, strict=True):
                    norm.training, norm.momentum = False, momentum
        return weights | slots.read(self._buffers)
