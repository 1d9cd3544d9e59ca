"""A plain multilayer perceptron as a `Network`, differentiated by hand in NumPy.

On layers this small, torch spends longer on dispatch and on its graph than on the arithmetic.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.network import Divergence, Network, Operator


class Activation(NamedTuple):
    apply: Callable[[np.ndarray], object]  # in place
    slope: Callable[[np.ndarray], np.ndarray]  # as a function of the result


TANH = Activation(lambda z: np.tanh(z, out=z), lambda h: 1 - h * h)
# NumPy compares with a row several times as fast as with a number.
RELU = Activation(lambda z: np.maximum(z, np.zeros(z.shape[1], z.dtype), out=z), lambda h: h > 0)


class Mlp(Network):
    """Its inputs end in a column of ones. Its outputs are `shift` + `scale`·(the last layer's), then `tail`.

    It owns its weights, so it can work while the policy that they came from plays.
    """

    def __init__(self, sizes: Sequence[int], activation: Activation, tail: int = 0) -> None:
        super().__init__([(after, before + 1) for before, after in pairwise(sizes)], [], torch.empty(0), 8192)
        self.activation, self._layers = activation, self._arrays(self.flat)
        self.shift, self.scale, self.tail = torch.zeros(sizes[-1]), torch.ones(sizes[-1]), torch.zeros(tail)

    def _arrays(self, flat: Tensor) -> list[np.ndarray]:
        pieces = np.split(flat.numpy(), np.cumsum(self._sizes[:-1]))
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def _forward(self, inputs: Tensor) -> tuple[Tensor, list[np.ndarray]]:
        """The outputs, and what each layer read."""
        read = [inputs.numpy()]
        for layer in self._layers[:-1]:
            hidden = np.empty((len(read[0]), len(layer) + 1), np.float32)
            np.matmul(read[-1], layer.T, out=hidden[:, :-1])
            hidden[:, -1] = 0
            self.activation.apply(hidden)
            hidden[:, -1] = 1
            read.append(hidden)
        outputs = torch.addcmul(self.shift, self.scale, torch.from_numpy(read[-1] @ self._layers[-1].T))
        return torch.cat([outputs, self.tail.expand(len(outputs), -1)], 1) if len(self.tail) else outputs, read

    def _slopes(self, read: list[np.ndarray]) -> list[np.ndarray]:
        return [self.activation.slope(hidden) for hidden in read[1:]]

    def _backward(self, slopes: list[np.ndarray], signal: Tensor) -> list[np.ndarray]:
        """The gradient in each layer's outputs."""
        signals = [(signal[:, : len(self.scale)] * self.scale).numpy()]
        for layer, slope in zip(self._layers[:0:-1], slopes[::-1], strict=True):
            # BLAS is slow at an outer product.
            wide = signals[-1] * layer if len(layer) == 1 else signals[-1] @ layer
            wide *= slope
            signals.append(wide[:, :-1])
        return signals[::-1]

    def _pull_back(self, read: list[np.ndarray], slopes: list[np.ndarray], signal: Tensor) -> Tensor:
        blocks = [(g.T @ x).ravel() for g, x in zip(self._backward(slopes, signal), read, strict=True)]
        return torch.from_numpy(np.concatenate(blocks))

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self._forward(inputs)[0]

    def linearize(self, inputs: Tensor) -> tuple[Tensor, Operator]:
        outputs, read = self._forward(inputs)
        return outputs, lambda signal: self._pull_back(read, self._slopes(read), signal)

    def signals(self, inputs: Tensor, score: Operator) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        outputs, read = self._forward(inputs)
        signals = self._backward(self._slopes(read), score(outputs))
        return [(torch.from_numpy(x), torch.from_numpy(g)) for x, g in zip(read, signals, strict=True)], []

    @torch.enable_grad()
    def fisher(self, inputs: Tensor, divergence: Divergence) -> Operator:
        """Jᵀ·H·J, where H is the divergence's Hessian in the outputs."""
        outputs, read = self._forward(inputs)
        slopes, moved = self._slopes(read), outputs.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(divergence(outputs, moved, slice(None)).mean(), moved, create_graph=True)

        def product(vector: Tensor) -> Tensor:
            first, *later = self._arrays(vector)
            change = read[0] @ first.T
            for x, slope, layer, move in zip(read[1:], slopes, self._layers[1:], later, strict=True):
                change = x @ move.T + (change * slope[:, :-1]) @ layer[:, :-1].T
            padded = torch.nn.functional.pad(self.scale * torch.from_numpy(change), (0, len(self.tail)))
            return self._pull_back(read, slopes, torch.autograd.grad(gradient, moved, padded, retain_graph=True)[0])

        return product
