"""f(x) = mean of loss(aᵢᵀx, yᵢ), for a dense or sparse matrix with rows aᵢ."""

from abc import ABC, abstractmethod
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsmr
from scipy.special import expit, xlog1py, xlogy

from stro.optim.composite.newton_system import MOST_CG_ITERATIONS
from stro.optim.composite.problem import Indices, Point, Product
from stro.optim.proximal import soft_threshold
from stro.optim.result import Array

Matrix: TypeAlias = Array | sparse.csr_array

DENSE_ABOVE = 0.05  # the share of nonzeros from which dense products are the faster
MOST_FORMED_COLUMNS = 500  # past this, a sparse or very wide block is cheaper to multiply by than to factorise
NEARLY_FREE = 1e-5  # a weight, for unit columns and targets, so small that the gradient's rounding shows beside it
EPSILON = np.finfo(float).eps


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
        self._last: tuple[Array, Array] | None = None  # x and its predictions
        self._free: tuple[Indices, Matrix] | None = None  # the columns that the last dual point was moved along

    @abstractmethod
    def loss(self, predictions: Array) -> float:
        """The mean loss."""

    @abstractmethod
    def slopes(self, predictions: Array) -> Array:
        """Each term's derivative."""

    @abstractmethod
    def curvature(self, predictions: Array) -> Array:
        """Each term's second derivative."""

    @abstractmethod
    def conjugate_gap(self, predictions: Array, dual: Array) -> float:
        """The mean of loss(z) + loss*(θ) − θ·z, for the predictions z and the dual point θ."""

    def invisible_gap(self, x: Array) -> float:
        """The loss that rounding alone can cause in an exact fit."""
        return 0.0

    def batch(self, rows: Indices) -> Self:
        return type(self)(self.matrix[rows], self.targets[rows], self.scale)

    def predict(self, x: Array) -> Array:
        """The last answer is kept, as the gradient, the gap and the Hessian each ask for it."""
        if self._last is None or not np.array_equal(self._last[0], x):
            kept = x[self._kept]
            all_kept = np.count_nonzero(kept) == np.count_nonzero(x)
            self._last = x.copy(), kept @ self._columns if all_kept else self.matrix @ (x * self.scale)
        return self._last[1]

    def evaluate(self, x: Array) -> tuple[float, Array]:
        predictions = self.predict(x)
        return self.loss(predictions), self._correlations(self.slopes(predictions))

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
        """(ψ(x) − dual value)/ψ(x), which bounds the objective's relative error.

        A dual point θ needs |Aᵀθ/N| ≤ w. It starts as loss′(Ax), and shrinks until that holds. Shrinking cannot
        meet a weight of 0, so θ is first moved to where the columns that are free, or nearly so, hold exactly.
        """
        predictions, weights = self.predict(point.x), point.weights
        dual = self.slopes(predictions)
        gap = self._gap(point, predictions, dual, point.gradient)
        free = np.flatnonzero((weights == 0) | ((weights < NEARLY_FREE) & (point.x != 0)))
        if free.size:
            wanted = -(weights * np.sign(point.x))[free]
            noise = 100 * EPSILON * np.sqrt(np.mean(dual**2))
            dual = dual + self._least_change(predictions, free, wanted - point.gradient[free], noise / 10)
            gradient = self._correlations(dual)
            gradient[free] = wanted + soft_threshold(gradient[free] - wanted, noise)
            gap = min(gap, self._gap(point, predictions, dual, gradient))
        gap = min(gap, point.objective) - self.invisible_gap(point.x)  # θ = 0 has the value 0
        return gap / point.objective if gap > 0 else 0.0

    def _gap(self, point: Point, predictions: Array, dual: Array, gradient: Array) -> float:
        over = np.abs(gradient) > point.weights
        shrink = float(np.min(point.weights[over] / np.abs(gradient[over]), initial=1.0))
        penalty_gap = point.weights @ np.abs(point.x) + shrink * (gradient @ point.x)
        return abs(self.conjugate_gap(predictions, shrink * dual) + float(penalty_gap))

    def _correlations(self, dual: Array) -> Array:
        return (dual @ self.matrix) * self.scale / self.n_samples

    def _least_change(self, predictions: Array, block: Indices, change: Array, accuracy: float) -> Array:
        """The Δθ that changes the block's entries of Aᵀθ/N by `change` ± `accuracy`, and widens the gap least."""
        if self._free is None or not np.array_equal(self._free[0], block):
            self._free = block, self.matrix if block.size == self.scale.size else self.matrix[:, block]
        columns, scale, root = self._free[1], self.scale[block], np.sqrt(self.curvature(predictions))
        operator = LinearOperator(
            (block.size, self.n_samples),
            matvec=lambda v: scale * ((root * v) @ columns),
            rmatvec=lambda v: root * (columns @ (scale * v)),
            dtype=float,
        )
        limit = min(10 * block.size, MOST_CG_ITERATIONS)
        share = accuracy / (np.linalg.norm(change) or 1.0)
        return root * lsmr(operator, self.n_samples * change, atol=EPSILON, btol=share, conlim=0, maxiter=limit)[0]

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

    def loss(self, predictions: Array) -> float:
        errors = predictions - self.targets
        return float(errors @ errors) / (2 * self.n_samples)

    def slopes(self, predictions: Array) -> Array:
        return predictions - self.targets

    def curvature(self, predictions: Array) -> Array:
        return np.ones_like(predictions)

    def conjugate_gap(self, predictions: Array, dual: Array) -> float:
        return self.loss(predictions - dual)

    def invisible_gap(self, x: Array) -> float:
        return float(10 * EPSILON * np.abs(x).sum()) ** 2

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

    def loss(self, predictions: Array) -> float:
        return float(self._losses(predictions).mean())

    def slopes(self, predictions: Array) -> Array:
        return -self.targets * expit(-self.targets * predictions)

    def curvature(self, predictions: Array) -> Array:
        odds = np.exp(-np.abs(predictions))
        return odds / (1 + odds) ** 2

    def conjugate_gap(self, predictions: Array, dual: Array) -> float:
        """The mean divergence KL(q ‖ p), where p is the probability of the wrong label, and q = −y·θ."""
        losses, wrong = self._losses(predictions), -self.targets * dual
        if (wrong < -1e-6 * losses).any() or (wrong > 1).any():  # a row that a free column separates has q = 0
            return np.inf
        wrong = wrong.clip(min=0)
        entropies = xlogy(wrong, wrong) + xlog1py(1 - wrong, -wrong)
        return float(np.mean(entropies + losses + wrong * self.targets * predictions))

    def _losses(self, predictions: Array) -> Array:
        margins = self.targets * predictions
        return np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)
