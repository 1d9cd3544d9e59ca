"""f(x) = mean of loss(aᵢᵀx, yᵢ), for a dense or sparse matrix with rows aᵢ."""

from abc import ABC, abstractmethod
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import expit, xlogy

from stro.optim.composite.problem import Indices, Point, Product
from stro.optim.result import Array

Matrix: TypeAlias = Array | sparse.csr_array

DENSE_ABOVE = 0.05  # the share of nonzeros from which dense products are the faster
MOST_FORMED_COLUMNS = 500  # past this, a sparse or very wide block is cheaper to multiply by than to factorise


class LinearModel(ABC):
    """The loss of the matrix A·diag(scale), which is never formed.

    A dense copy of the working set's columns is kept, as one working set differs little from the next.
    """

    def __init__(self, matrix: Matrix, targets: Array, scale: Array) -> None:
        self.matrix, self.targets, self.scale = matrix, targets, scale
        self.n_samples = targets.size
        self._kept: Indices = np.empty(0, np.intp)  # the column in each slot
        self._slots = np.full(scale.size, -1)  # the slot of each column
        is_dense = matrix.size >= DENSE_ABOVE * self.n_samples * scale.size
        self.entering_share = 0.15 if is_dense else 1.0
        capacity = min(scale.size, max(MOST_FORMED_COLUMNS, 3 * self.n_samples)) if is_dense else 0
        self._storage = np.empty((capacity, self.n_samples))  # takes memory only as it fills
        self._columns = self._storage[:0]

    @abstractmethod
    def loss(self, predictions: Array) -> tuple[float, Array]:
        """The mean loss, and each term's derivative."""

    @abstractmethod
    def curvature(self, predictions: Array) -> Array:
        """Each term's second derivative."""

    @abstractmethod
    def conjugate_gap(self, point: Point, shrink: float) -> float:
        """The mean of loss(z) + loss*(θ) − θ·z, for the predictions z and θ = shrink·loss′(z)."""

    def batch(self, rows: Indices) -> Self:
        return type(self)(self.matrix[rows], self.targets[rows], self.scale)

    def predict(self, x: Array) -> Array:
        kept = x[self._kept]
        if np.count_nonzero(kept) == np.count_nonzero(x):
            return kept @ self._columns
        return self.matrix @ (x * self.scale)

    def evaluate(self, x: Array) -> tuple[float, Array]:
        value, slopes = self.loss(self.predict(x))
        return value, (slopes @ self.matrix) * self.scale / self.n_samples

    def hessian(self, x: Array, block: Indices) -> Array | Product:
        """Bᵀ·diag(loss″)·B/N, for the columns B in the block."""
        if 0 < block.size <= len(self._storage):
            return self._dense_hessian(x, block)
        columns, scale = self.matrix[:, block], self.scale[block]
        transposed = columns.T
        curvature = self.curvature(columns @ (scale * x[block])) / self.n_samples
        if sparse.issparse(columns) and block.size <= MOST_FORMED_COLUMNS:
            return (transposed @ (sparse.diags_array(curvature) @ columns)).toarray() * np.outer(scale, scale)
        return lambda v: scale * (transposed @ (curvature * (columns @ (scale * v))))

    def relative_gap(self, point: Point) -> float:
        """(ψ(x) − dual value)/ψ(x), which bounds the objective's relative error. Needs positive weights.

        The dual point is loss′(Ax), shrunk until |Aᵀθ/N| ≤ w.
        """
        shrink = 1 / max(1.0, float(np.max(np.abs(point.gradient) / point.weights)))
        penalty_gap = point.weights @ np.abs(point.x) + shrink * (point.gradient @ point.x)
        gap = self.conjugate_gap(point, shrink) + float(penalty_gap)
        return abs(gap) / point.objective if gap else 0.0

    def _keep_columns(self, block: Indices) -> Indices:
        """Copy the block's missing columns, over unwanted ones where possible, and return the slots filled."""
        slots = self._slots[block]
        fresh = block[slots < 0]
        if fresh.size == 0:
            return fresh
        self._columns = self._storage[: max(block.size, self._kept.size)]
        spare = np.ones(len(self._columns), bool)
        spare[slots[slots >= 0]] = False
        filled = np.flatnonzero(spare)[: fresh.size]
        self._slots[self._kept[filled[filled < self._kept.size]]] = -1
        self._kept = np.resize(self._kept, len(self._columns))
        self._slots[fresh], self._kept[filled] = filled, fresh
        columns = self.matrix[:, fresh]
        dense = columns if isinstance(columns, np.ndarray) else columns.toarray()
        self._columns[filled] = dense.T * self.scale[fresh, None]
        return filled

    def _dense_hessian(self, x: Array, block: Indices) -> Array:
        self._keep_columns(block)
        factor = self._columns[self._slots[block]]
        factor *= np.sqrt(self.curvature(self.predict(x)) / self.n_samples)
        return factor @ factor.T


class LeastSquares(LinearModel):
    """loss(z, y) = (z − y)²/2. Its Hessian is constant, so only the entries of new columns are computed."""

    _gram: Array

    def loss(self, predictions: Array) -> tuple[float, Array]:
        errors = predictions - self.targets
        return float(errors @ errors) / (2 * self.n_samples), errors

    def curvature(self, predictions: Array) -> Array:
        return np.ones_like(predictions)

    def conjugate_gap(self, point: Point, shrink: float) -> float:
        return (1 - shrink) ** 2 * point.value

    def _dense_hessian(self, x: Array, block: Indices) -> Array:
        filled = self._keep_columns(block)
        if filled.size == self._kept.size:
            self._gram = self._columns @ self._columns.T / self.n_samples
        elif filled.size:
            if len(self._gram) < self._kept.size:
                self._gram = np.pad(self._gram, (0, self._kept.size - len(self._gram)))
            products = self._columns[filled] @ self._columns.T / self.n_samples
            self._gram[filled], self._gram[:, filled] = products, products.T
        return self._gram.take(self._slots[block], axis=0).take(self._slots[block], axis=1)


class Logistic(LinearModel):
    """loss(z, y) = log(1 + exp(−y·z)), for y = ±1."""

    def loss(self, predictions: Array) -> tuple[float, Array]:
        losses, wrong = self._terms(predictions)
        return float(losses.mean()), -self.targets * wrong

    def curvature(self, predictions: Array) -> Array:
        odds = np.exp(-np.abs(predictions))
        return odds / (1 + odds) ** 2

    def conjugate_gap(self, point: Point, shrink: float) -> float:
        """The mean divergence KL(shrink·p ‖ p), for the probabilities p of the wrong label."""
        losses, wrong = self._terms(self.predict(point.x))
        right = 1 - shrink * wrong
        return float(np.mean(shrink * np.log(shrink) * wrong + xlogy(right, right) + right * losses))

    def _terms(self, predictions: Array) -> tuple[Array, Array]:
        """Each term's loss, and its probability of the wrong label."""
        margins = self.targets * predictions
        return np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0), expit(-margins)
