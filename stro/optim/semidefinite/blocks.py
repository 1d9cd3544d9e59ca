"""Block-diagonal symmetric matrices, held as flat vectors whose dot product is ⟨X, Y⟩."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stro.optim.result import Array

MAX_ENTRIES = 25_000_000  # of X: one block of order 5000, and 200 MB for each vector that the solver holds


class Stack(NamedTuple):
    """All the blocks of one order, side by side in the vector so that NumPy treats them in one call."""

    span: slice
    order: int

    def of(self, vector: np.ndarray) -> np.ndarray:
        """A view of shape (..., blocks, order, order) on vectors of shape (..., size)."""
        return vector[..., self.span].reshape(*vector.shape[:-1], -1, self.order, self.order)


def join(stacks: Iterable[Array]) -> Array:
    """The vector made of one array for each stack."""
    return np.concatenate([stack.ravel() for stack in stacks])


class Layout:
    """Where each block lies in the vector. A diagonal block of length n is held as n blocks of order 1."""

    def __init__(self, C: Any) -> None:
        self.is_list = _is_block_list(C)
        self.shapes = [block.shape for block in _blocks(C, "C")]
        for shape in self.shapes:
            if len(shape) not in (1, 2) or shape[0] != shape[-1] or shape[0] == 0:
                raise ValueError(f"C must be a square matrix, or a list of square matrices and vectors; got {shape}")
        lengths = [shape[0] ** len(shape) for shape in self.shapes]
        self.size = sum(lengths)
        self.order = sum(shape[0] for shape in self.shapes)
        if self.size > MAX_ENTRIES:
            raise ValueError(f"the blocks of X have {self.size:,} entries, above the limit of {MAX_ENTRIES:,}")

        orders = [shape[0] if len(shape) == 2 else 1 for shape in self.shapes]
        self.starts = [0] * len(orders)
        spans: dict[int, slice] = {}
        end = 0
        for k in np.argsort(orders, kind="stable"):
            self.starts[k], end = end, end + lengths[k]
            spans[orders[k]] = slice(spans[orders[k]].start if orders[k] in spans else self.starts[k], end)
        self.stacks = [Stack(span, order) for order, span in spans.items()]

    def rows(self, matrices: Sequence[Any], names: Sequence[str]) -> sparse.csr_array:
        """The matrices as the rows of one sparse array, checked for shape, symmetry and finite values."""
        positions, values, ends = [np.zeros(0, int)], [np.zeros(0)], [0]
        for matrix, name in zip(matrices, names, strict=True):
            blocks = _blocks(matrix, name)
            if (shapes := [block.shape for block in blocks]) != self.shapes:
                raise ValueError(f"{name} has blocks of shapes {shapes}, but C has {self.shapes}")
            ends.append(ends[-1])
            for block, start in zip(blocks, self.starts, strict=True):
                position, value = _nonzeros(block)
                positions.append(position + start)
                values.append(value)
                ends[-1] += len(value)
        data = np.concatenate(values)
        if np.iscomplexobj(data):
            raise ValueError("C and the constraints must be real, not complex")
        rows = sparse.csr_array((data, np.concatenate(positions), ends), shape=(len(names), self.size))
        rows.sum_duplicates()
        rows.eliminate_zeros()
        row = np.repeat(np.arange(len(names)), np.diff(rows.indptr))

        def refuse(entries: np.ndarray, fault: str) -> None:
            if entries.any():
                raise ValueError(f"{names[row[entries.argmax()]]} {fault}")

        refuse(~np.isfinite(rows.data), "contains NaN or infinity")
        if rows.nnz:
            largest = np.zeros(len(names))
            np.maximum.at(largest, row, abs(rows.data))
            mirrored = rows[row, self._transposed()[rows.indices]]
            refuse(abs(rows.data - mirrored) > 1e-10 * largest[row], "is not symmetric; pass (M + M.T) / 2")
        return rows

    def matrix(self, vector: Array) -> Array | list[Array]:
        """The vector in the form in which C was given."""
        blocks = [
            vector[start : start + np.prod(shape)].reshape(shape)
            for start, shape in zip(self.starts, self.shapes, strict=True)
        ]
        return blocks if self.is_list else blocks[0]

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's row and column in the whole matrix, whose blocks are taken in the order of the vector."""
        orders = [np.full((span.stop - span.start) // order, order) for span, order in self.stacks]
        rows = np.repeat(np.arange(self.order), np.concatenate(orders))
        return rows, rows[self._transposed()]

    def _transposed(self) -> np.ndarray:
        positions = np.arange(self.size)
        return join(stack.of(positions).mT for stack in self.stacks)


def _is_block_list(matrix: Any) -> bool:
    """A list of lists of numbers is one matrix. Any other list holds blocks."""
    return isinstance(matrix, list | tuple) and any(
        (hasattr(item, "shape") and item.shape) or np.ndim(item) == 2 for item in matrix
    )


def _blocks(matrix: Any, name: str) -> list[Any]:
    try:
        blocks = matrix if _is_block_list(matrix) else [matrix]
        return [b if hasattr(b, "tocoo") else np.asarray(b) * 1.0 for b in blocks]
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a matrix of numbers, or a list of such blocks") from None


def _nonzeros(block: Any) -> tuple[np.ndarray, np.ndarray]:
    """Row-major positions, and the values there."""
    if isinstance(block, np.ndarray):
        position = np.flatnonzero(block)
        return position, block.ravel()[position]
    entries = block.tocoo()
    return np.ravel_multi_index(entries.coords, entries.shape), entries.data
