"""A network as a map from one flat weight vector to an (N, K) matrix of outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Inputs = Tensor | dict[str, Any]  # dicts may be nested
Rows = slice | Tensor
Operator = Callable[[Tensor], Tensor]
# From some rows of the outputs before and after a move, and which rows they are, to a distance for each.
Divergence = Callable[[Tensor, Tensor, slice], Tensor]


def each(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to arrays, or key by key to dicts of arrays."""
    if isinstance(inputs[0], dict):
        return {key: each(function, *(one[key] for one in inputs)) for key in inputs[0]}
    return function(*inputs)


def take(inputs: Inputs, rows: Rows) -> Inputs:
    # index_select is quicker on vectors, but would undo the channels-last layout of images.
    return each(lambda x: x[rows] if isinstance(rows, slice) or x.ndim > 2 else x.index_select(0, rows), inputs)


def count(inputs: Inputs) -> int:
    return count(next(iter(inputs.values()))) if isinstance(inputs, dict) else len(inputs)


def join(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else each(lambda *tensors: torch.cat(tensors), *parts)


class Network(ABC):
    """The flat vector holds one (outputs, inputs + 1) block, bias last, for each of `shapes`.

    Loose parameters, of `loose_sizes` numbers each, follow. Passes run `chunk` rows at a time.
    """

    # False where a row's outputs depend on other rows, so that a part of a batch says little of the whole.
    separable = True

    def __init__(self, shapes: list[tuple[int, int]], loose_sizes: list[int], like: Tensor, chunk: int) -> None:
        self.shapes, self.chunk = shapes, chunk
        self._sizes = [rows * columns for rows, columns in shapes] + loose_sizes
        self.flat = like.new_zeros(sum(self._sizes))

    def blocks(self, flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Views of a flat vector: a matrix for each layer, and a vector for each loose parameter."""
        pieces = flat.split_with_sizes(self._sizes)
        matrices = [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=False)]
        return matrices, list(pieces[len(matrices) :])

    def weights(self) -> Tensor:
        return self.flat.clone()

    def move(self, start: Tensor, direction: Tensor | None = None, step: float = 0.0) -> None:
        """Set the weights to start + step·direction."""
        if direction is None:
            self.flat.copy_(start)
        else:
            torch.add(start, direction, alpha=step, out=self.flat)

    def chunks(self, inputs: Inputs) -> Iterator[tuple[slice, Inputs]]:
        for start in range(0, count(inputs), self.chunk):
            rows = slice(start, start + self.chunk)
            yield rows, inputs if count(inputs) <= self.chunk else take(inputs, rows)

    def outputs(self, inputs: Inputs) -> Tensor:
        return join([self._outputs(part) for _, part in self.chunks(inputs)])

    def gradient(self, inputs: Inputs, slopes: Callable[[Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs, and Jᵀ·slopes, where `slopes(outputs, rows)` is an objective's gradient in those outputs."""
        parts, total = [], None
        for rows, part in self.chunks(inputs):
            outputs, pull_back = self.linearize(part)
            parts.append(outputs)
            found = pull_back(slopes(outputs, rows))
            total = found if total is None else total.add_(found)
        assert total is not None
        return join(parts), total

    @abstractmethod
    def _outputs(self, inputs: Any) -> Tensor: ...

    @abstractmethod
    def linearize(self, inputs: Any) -> tuple[Tensor, Operator]:
        """The outputs of one pass over all the rows, and a function to call once for Jᵀ·slopes."""

    @abstractmethod
    def signals(self, inputs: Any, score: Operator) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        """What K-FAC needs of a backward pass of `score(outputs)`.

        For each layer: rows of its inputs, with a 1 for the bias, and rows of the gradient in its outputs.
        For each loose parameter: its gradient.
        """

    @abstractmethod
    def fisher(self, inputs: Any, divergence: Divergence) -> Operator:
        """v ↦ F·v, where F is the Hessian of mean(divergence(now, moved)) in the moved weights, at the present ones.

        It holds until the weights move.
        """
