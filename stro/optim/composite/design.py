"""A regression's matrix in the variables in which it is solved, and the way back to the user's."""

import numpy as np
from scipy import linalg, sparse

from stro.optim.composite.linear_model import EPSILON, Matrix
from stro.optim.result import Array

MOST_WHITENED_ENTRIES = 10_000_000  # of a sparse matrix, once it is made dense


class Design:
    """The solver sees `matrix`·diag(`scale`), whose columns have unit size, and the l1 weights `weights`.

    An intercept is a last column of ones with weight 0. The others are centred, or one such as a date would be
    nearly the same column.
    """

    def __init__(self, matrix: Matrix, weight: float, intercept: bool, small_batches: bool) -> None:
        rows, columns = matrix.shape
        self._means: Array | None = None
        if intercept:
            matrix, self._means = _with_intercept(matrix)
        self.matrix, self.scale = matrix, _column_scale(matrix, small_batches)
        self._basis: Array | None = None
        self.can_whiten = weight == 0 and (isinstance(matrix, np.ndarray) or rows * columns <= MOST_WHITENED_ENTRIES)
        self.weights = weight * self.scale
        self.weights[columns:] = 0.0

    def coefficients(self, z: Array) -> tuple[Array, float]:
        """x and the intercept, for the solver's variables z."""
        x = z * self.scale if self._basis is None else self._basis @ z
        return (x, 0.0) if self._means is None else (x[:-1], float(x[-1] - self._means @ x[:-1]))

    def whiten(self, z: Array) -> Array:
        """Change to orthogonal columns, which takes away all ill-conditioning, and return z in the new variables.

        Only with no penalty does any basis serve.
        """
        dense = self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()
        left, values, right = linalg.svd(dense * self.scale, full_matrices=False, overwrite_a=True)
        rank = np.count_nonzero(values > (10 + np.sqrt(max(dense.shape))) * EPSILON * values[0])
        root = np.sqrt(len(dense))
        self._basis = self.scale[:, None] * right[:rank].T * (root / values[:rank])
        self.matrix, self.scale, self.weights = left[:, :rank] * root, np.ones(rank), np.zeros(rank)
        return values[:rank] / root * (right[:rank] @ z)


@np.errstate(invalid="ignore")  # NaN and infinity are named later
def centred(values: Array) -> tuple[Array, Array]:
    """The values less their mean along the first axis, and that mean. A constant becomes exactly 0."""
    shifted = values - values[0]
    rest = shifted.mean(axis=0)
    shifted -= rest
    return shifted, values[0] + rest


def _with_intercept(matrix: Matrix) -> tuple[Matrix, Array]:
    """The centred matrix with a column of ones, and what was taken from each column."""
    rows, columns = matrix.shape
    if isinstance(matrix, np.ndarray):
        matrix, means = centred(matrix)
        return np.column_stack([matrix, np.ones(rows)]), means
    # A column that is mostly zeros is already far from the ones, and centring would fill it in.
    is_full = np.bincount(matrix.indices, minlength=columns) > 0.9 * rows
    means = np.zeros(columns)
    full, means[is_full] = centred(matrix[:, is_full].toarray())
    parts = [matrix[:, ~is_full], sparse.csr_array(full), sparse.csr_array(np.ones((rows, 1)))]
    places = np.argsort(np.append(np.argsort(is_full, kind="stable"), columns))
    return sparse.hstack(parts, format="csr")[:, places], means


@np.errstate(over="ignore")
def _column_scale(matrix: Matrix, small_batches: bool) -> Array:
    """1/RMS of each column, which makes the methods indifferent to the features' units. It also finds NaN in A.

    For small batches the mean is over the nonzeros, as a magnified rare feature would swamp one.
    """
    rows, columns = matrix.shape
    if isinstance(matrix, np.ndarray):
        squares = np.einsum("ij,ij->j", matrix, matrix)
    else:
        squares = np.bincount(matrix.indices, matrix.data**2, columns)
    if not np.isfinite(squares).all():
        column = np.flatnonzero(~np.isfinite(squares))[0]
        raise ValueError(f"column {column} of A contains NaN, infinity or a number too large to square")
    counts = (matrix != 0).sum(axis=0) if small_batches else rows
    return np.sqrt(np.divide(counts, squares, out=np.ones(columns), where=squares > 1e-290))
