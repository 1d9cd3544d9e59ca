"""A plain multilayer perceptron as a `Network`, differentiated by hand in NumPy.

On layers this small, torch spends longer on dispatch and on its graph than on the arithmetic.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.network import Divergence, Network, Operator

# Multiplies a gradient in an activation's results by its Jacobian, in place.
Backward = Callable[[np.ndarray], object]
# Works in place, on rows that may end in a spare column of zeros.
Activation = Callable[[np.ndarray], Backward]


def tanh(z: np.ndarray) -> Backward:
    np.tanh(z, out=z)
    return lambda signal: np.multiply(signal, 1 - z * z, out=signal)


def relu(z: np.ndarray) -> Backward:
    np.maximum(z, np.zeros(z.shape[1], z.dtype), out=z)  # NumPy compares with a row faster than with a number
    return lambda signal: np.multiply(signal, z > 0, out=signal)


def smooth(z: np.ndarray) -> Backward:
    """Each row is scaled to a mean square of 1, which gives u, and then bent by squareplus: (u + √(u² + ¼)) / 2.

    The network's gradient in its inputs is then continuous, and bounded far from the data.
    """
    width = np.float32(z.shape[1] - 1)
    shrink = (np.vecdot(z, z)[:, None] / width + np.float32(1e-6)) ** np.float32(-0.5)
    u = z * (shrink * np.float32(0.5))
    root = np.square(u)
    root += np.float32(1 / 16)
    np.add(u, np.sqrt(root, out=root), out=z)

    def backward(signal: np.ndarray) -> None:
        signal *= z
        signal /= root
        signal -= u * (np.vecdot(signal, u)[:, None] * (4 / width))
        signal *= shrink * np.float32(0.5)

    return backward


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

    def _forward(self, inputs: Tensor) -> tuple[Tensor, list[np.ndarray], list[Backward]]:
        """The outputs, what each layer read, and the way back through each activation."""
        read, backs = [inputs.numpy()], []
        for layer in self._layers[:-1]:
            hidden = np.empty((len(read[0]), len(layer) + 1), np.float32)
            np.matmul(read[-1], layer.T, out=hidden[:, :-1])
            hidden[:, -1] = 0
            backs.append(self.activation(hidden))
            hidden[:, -1] = 1
            read.append(hidden)
        outputs = torch.addcmul(self.shift, self.scale, torch.from_numpy(read[-1] @ self._layers[-1].T))
        return torch.cat([outputs, self.tail.expand(len(outputs), -1)], 1) if len(self.tail) else outputs, read, backs

    def _backward(self, backs: list[Backward], signal: Tensor) -> list[np.ndarray]:
        """The gradient in each layer's outputs."""
        signals = [(signal[:, : len(self.scale)] * self.scale).numpy()]
        for layer, back in zip(self._layers[:0:-1], backs[::-1], strict=True):
            # BLAS is slow at an outer product.
            back(wide := signals[-1] * layer if len(layer) == 1 else signals[-1] @ layer)
            signals.append(wide[:, :-1])
        return signals[::-1]

    def _pull_back(self, read: list[np.ndarray], backs: list[Backward], signal: Tensor) -> Tensor:
        blocks = [(g.T @ x).ravel() for g, x in zip(self._backward(backs, signal), read, strict=True)]
        return torch.from_numpy(np.concatenate(blocks))

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self._forward(inputs)[0]

    def linearize(self, inputs: Tensor) -> tuple[Tensor, Operator]:
        outputs, read, backs = self._forward(inputs)
        return outputs, partial(self._pull_back, read, backs)

    def input_slopes(self, inputs: Tensor, columns: slice) -> np.ndarray:
        """The gradient of the one output in these columns of the inputs."""
        outputs, _, backs = self._forward(inputs)
        return self._backward(backs, torch.ones_like(outputs))[0] @ self._layers[0][:, columns]

    def signals(self, inputs: Tensor, score: Operator) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        outputs, read, backs = self._forward(inputs)
        signals = self._backward(backs, score(outputs))
        return [(torch.from_numpy(x), torch.from_numpy(g)) for x, g in zip(read, signals, strict=True)], []

    @torch.enable_grad()
    def fisher(self, inputs: Tensor, divergence: Divergence) -> Operator:
        """Jᵀ·H·J, where H is the divergence's Hessian in the outputs. The activation must work entry by entry."""
        outputs, read, backs = self._forward(inputs)
        slopes, moved = [np.ones_like(hidden) for hidden in read[1:]], outputs.clone().requires_grad_()
        for back, slope in zip(backs, slopes, strict=True):
            back(slope)
        (gradient,) = torch.autograd.grad(divergence(outputs, moved, slice(None)).mean(), moved, create_graph=True)

        def product(vector: Tensor) -> Tensor:
            first, *later = self._arrays(vector)
            change = read[0] @ first.T
            for x, slope, layer, move in zip(read[1:], slopes, self._layers[1:], later, strict=True):
                change = x @ move.T + (change * slope[:, :-1]) @ layer[:, :-1].T
            padded = torch.nn.functional.pad(self.scale * torch.from_numpy(change), (0, len(self.tail)))
            return self._pull_back(read, backs, torch.autograd.grad(gradient, moved, padded, retain_graph=True)[0])

        return product
