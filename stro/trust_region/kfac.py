"""Kronecker-factored curvature (Martens and Grosse, 2015; Grosse and Martens, 2016, for convolutions).

A layer's Fisher block is taken to be G ⊗ A, where A is the second moment of its inputs (with a 1 for the bias)
and G that of the score's gradient in its outputs. Parameters outside such layers get a diagonal.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from stro.trust_region.network import Inputs, Layer, Network, count, recording

# Every position of an image is a sample of a convolution's input, so a few images are enough.
PATCH_IMAGES = 16
# Inverting costs the cube of a factor's size. Larger ones are inverted only as often as their content turns over.
CHEAP_FACTOR = 160
WARM_UP = 10


def kronecker_factors(layer: Layer, inputs: Tensor, signals: Tensor, n_samples: int) -> tuple[Tensor, Tensor]:
    """A, a mean over samples and positions, and G, a mean over samples of the sum over positions."""
    dtype = layer.weight.dtype
    if isinstance(layer, nn.Conv2d):
        images = inputs[:PATCH_IMAGES].to(dtype)
        inputs = unfold(images, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
        signals = signals.movedim(1, -1)
    inputs, signals = inputs.flatten(0, -2).to(dtype), signals.flatten(0, -2).to(dtype)
    if layer.bias is not None:
        inputs = pad(inputs, (0, 1), value=1.0)
    return (inputs.T @ inputs).div_(len(inputs)), (signals.T @ signals).div_(n_samples)


def damped_inverses(a: Tensor, g: Tensor, damping: float) -> list[Tensor]:
    """Inverses whose Kronecker product approximates (G ⊗ A + damping·I)⁻¹. The damping is shared by trace."""
    a_size, g_size = a.diagonal().mean() + 1e-12, g.diagonal().mean() + 1e-12
    balance = (a_size / g_size).sqrt()
    inverses = []
    for factor, shift in ((a, damping**0.5 * balance), (g, damping**0.5 / balance)):
        shifted = factor.clone()
        # The second term keeps the factor positive definite in float32.
        shifted.diagonal().add_(shift + 1e-6 * factor.trace())
        root = torch.linalg.cholesky_ex(shifted).L
        identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
        # Unlike cholesky_inverse, this raises no error and so needs no trip from a GPU to the host.
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        inverses.append(inverse_root.T @ inverse_root)
    return inverses


class Kfac:
    """A running estimate of a network's Fisher matrix. `memory` is the weight of the past in each refresh."""

    def __init__(self, network: Network, damping: float, memory: float) -> None:
        self.network, self.damping, self.memory = network, damping, memory
        self.inverse_interval = round(1 / (1 - memory))
        self.reset()

    def reset(self) -> None:
        self.refreshes = 0
        self.factors: list[Tensor] = []  # A and G of each layer, then a diagonal for each loose parameter
        self.inverses: list[list[Tensor]] = [[] for _ in self.network.layers]

    def is_due(self, update: int, interval: int) -> bool:
        """Curvature changes fast at first, and slowly later."""
        return self.refreshes < WARM_UP or update % interval == 0

    @torch.enable_grad()
    def refresh(self, inputs: Inputs, score: Callable[[Tensor], Tensor]) -> None:
        """`score(outputs)` gives, for each row, a zero-mean vector whose covariance is the outputs' Fisher matrix."""
        network, n = self.network, count(inputs)
        with recording(network.layers) as calls:
            outputs = network.forward(inputs)
        sources = [output for _, _, output in calls] + network.loose
        signals = torch.autograd.grad(outputs, sources, score(outputs.detach()), materialize_grads=True)
        fresh: list[Tensor] = []
        for (layer, layer_inputs, _), signal in zip(calls, signals, strict=False):
            fresh += kronecker_factors(layer, layer_inputs, signal, n)
        # Scores are independent with zero mean, so the square of their sum estimates the sum of their squares.
        fresh += [signal.flatten().square() / n for signal in signals[len(calls) :]]

        if self.factors:
            torch._foreach_lerp_(self.factors, fresh, max(1 - self.memory, 1 / (self.refreshes + 1)))
        else:
            self.factors = fresh
        all_due = self.is_due(self.refreshes, self.inverse_interval)
        for i in range(len(network.layers)):
            a, g = self.factors[2 * i : 2 * i + 2]
            if all_due or max(len(a), len(g)) <= CHEAP_FACTOR:
                self.inverses[i] = damped_inverses(a, g, self.damping)
        self.refreshes += 1

    def solve(self, gradient: Tensor) -> Tensor:
        """Approximately (F + damping·I)⁻¹·gradient."""
        matrices, vectors = self.network.blocks(gradient)
        pieces = [(g @ matrix @ a).view(-1) for (a, g), matrix in zip(self.inverses, matrices, strict=True)]
        for diagonal, vector in zip(self.factors[2 * len(matrices) :], vectors, strict=True):
            # Each entry rests on few samples, so the mean stands in for those that happen to be small.
            pieces.append(vector / (diagonal + diagonal.mean() + self.damping))
        return torch.cat(pieces)

    def state_dict(self) -> dict[str, Any]:
        return {"refreshes": self.refreshes, "factors": self.factors, "inverses": self.inverses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.refreshes, self.factors, self.inverses = state["refreshes"], state["factors"], state["inverses"]
