"""Transport under any matrix of costs."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from stro.optim.newton import check_stopping_rule
from stro.optim.optimal_transport.plan import Plan, normalised
from stro.optim.optimal_transport.pricing import Cheapest, Search
from stro.optim.result import Array, Result

_CHUNK_ENTRIES = 2**18


def transport(
    u: ArrayLike, v: ArrayLike, cost: ArrayLike, *, tol: float = 1e-9, max_iter: int = 5000
) -> Result[sparse.csr_array]:
    """Minimise ⟨cost, X⟩ over X ≥ 0 with row sums u and column sums v, which must have the same total.

    Whatever the status, `x` is a feasible plan, and `dual` holds potentials p, then q, with p_i + q_j ≤ cost_ij.
    So the optimum lies between uᵀp + vᵀq and `objective`, and `residual` is the relative gap between the two.
    """
    check_stopping_rule(tol, max_iter)
    (sources, total), (targets, demand) = normalised(u, "u", 1), normalised(v, "v", 1)
    if abs(total - demand) > 1e-6 * total:  # allows for masses normalised in single precision
        raise ValueError(f"u and v must have the same total; got {total:.9g} and {demand:.9g}")
    matrix = np.asarray(cost, dtype=float)
    if matrix.shape != (len(sources), len(targets)):
        raise ValueError(f"cost must have shape (len(u), len(v)) = {len(sources), len(targets)}; got {matrix.shape}")
    if not np.isfinite([matrix.min(), matrix.max()]).all():
        raise ValueError("cost contains NaN or infinity; give a forbidden arc a large finite cost")

    costs = MatrixCosts(matrix)
    nothing = Plan(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    search = Search(sources, targets, costs, nothing, costs.p, costs.q, sigma=0.1 / costs.unit)
    return search.solve(tol, max_iter, total)


class MatrixCosts:
    """Costs that are looked up in a matrix of shape (sources, targets)."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.p = matrix.min(axis=1)  # with q, the first feasible potentials
        self.q, partners = self.for_targets(self.p)
        reduced = matrix[partners, np.arange(len(self.q))[:, None]] - self.p[partners] - self.q[:, None]
        reduced = reduced[reduced > 1e-9 * reduced.mean()]
        self.unit = float(np.quantile(reduced, 0.25) if len(reduced) else np.ptp(matrix)) or 1.0

    def of(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        return self.matrix[rows, columns]

    def for_sources(self, q: Array) -> Cheapest:
        return _cheapest(self.matrix, q)

    def for_targets(self, p: Array) -> Cheapest:
        return _cheapest(self.matrix.T, p)


def _cheapest(matrix: Array, potentials: Array) -> Cheapest:
    """A few rows at a time, so that no second matrix is ever held."""
    m, n = matrix.shape
    count, height = min(n, 6 * max(1, n // m)), max(8, _CHUNK_ENTRIES // n)
    value, partners = np.empty(m), np.empty((m, count), int)
    for first in range(0, m, height):
        rows = slice(first, first + height)
        reduced = np.subtract(matrix[rows], potentials, order="C")
        value[rows], partners[rows] = reduced.min(axis=1), np.argpartition(reduced, count - 1)[:, :count]
    return Cheapest(value, partners)
