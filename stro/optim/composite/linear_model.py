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
        self._block: Indices = np.empty(0, np.intp)
        self._columns = np.empty((0, self.n_samples))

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
        kept = x[self._block]
        if np.count_nonzero(kept) == np.count_nonzero(x):
            return kept @ self._columns
        return self.matrix @ (x * self.scale)

    def evaluate(self, x: Array) -> tuple[float, Array]:
        value, slopes = self.loss(self.predict(x))
        return value, (slopes @ self.matrix) * self.scale / self.n_samples

    def hessian(self, x: Array, block: Indices) -> Array | Product:
        """Bᵀ·diag(loss″)·B/N, for the columns B in the block."""
        is_dense = self.matrix.size >= DENSE_ABOVE * self.n_samples * x.size
        if is_dense and block.size <= max(MOST_FORMED_COLUMNS, 3 * self.n_samples):
            if not np.array_equal(block, self._block):
                self._keep_columns(block)
            return self._dense_hessian(x)
        columns, scale = self.matrix[:, block], self.scale[block]
        transposed = columns.T
        curvature = self.curvature(columns @ (scale * x[block])) / self.n_samples
        if block.size <= MOST_FORMED_COLUMNS:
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

    def _keep_columns(self, block: Indices) -> None:
        known = np.isin(block, self._block)
        fresh = self.matrix[:, block[~known]]
        columns = np.empty((block.size, self.n_samples))
        columns[known] = self._columns[np.searchsorted(self._block, block[known])]
        columns[~known] = (fresh if isinstance(fresh, np.ndarray) else fresh.toarray()).T * self.scale[
            block[~known], None
        ]
        self._block, self._columns = block, columns

    def _dense_hessian(self, x: Array) -> Array:
        factor = self._columns * np.sqrt(self.curvature(self.predict(x)) / self.n_samples)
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

    def _keep_columns(self, block: Indices) -> None:
        previous, fresh = self._block, ~np.isin(block, self._block)
        super()._keep_columns(block)
        if fresh.all():
            self._gram = self._columns @ self._columns.T / self.n_samples
            return
        places = np.searchsorted(previous, block)
        self._gram = self._gram.take(places, axis=0, mode="clip").take(places, axis=1, mode="clip")
        products = self._columns[fresh] @ self._columns.T / self.n_samples
        self._gram[fresh], self._gram[:, fresh] = products, products.T

    def _dense_hessian(self, x: Array) -> Array:
        return self._gram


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
