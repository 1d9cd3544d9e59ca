"""Transport under any matrix of costs."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from stro.optim.newton import check_stopping_rule
from stro.optim.optimal_transport.plan import SLACK, Plan, normalised
from stro.optim.optimal_transport.pricing import Cheapest, Search, where_mass
from stro.optim.result import Array, Result

_CHUNK_ENTRIES = 2**18


def transport(
    u: ArrayLike, v: ArrayLike, cost: ArrayLike, *, tol: float = 1e-9, max_iter: int = 5000
) -> Result[sparse.csr_array]:
    """Minimise ⟨cost, X⟩ over X ≥ 0 with row sums u and column sums v, which must have the same total.

    A cost of `inf` forbids an arc. `x` is a feasible plan, and `dual` holds potentials p, then q, with
    p_i + q_j ≤ cost_ij. So the optimum lies between uᵀp + vᵀq and `objective`, and `residual` is the relative gap
    between the two. If no feasible plan exists, or none was found in time, `objective` is `inf`.
    """
    check_stopping_rule(tol, max_iter)
    (sources, total), (targets, demand) = normalised(u, "u", 1), normalised(v, "v", 1)
    if abs(total - demand) > 1e-6 * total:  # allows for masses normalised in single precision
        raise ValueError(f"u and v must have the same total; got {total:.9g} and {demand:.9g}")
    matrix = np.asarray(cost, dtype=float)
    if matrix.shape != (len(sources), len(targets)):
        raise ValueError(f"cost must have shape (len(u), len(v)) = {len(sources), len(targets)}; got {matrix.shape}")
    if not matrix.min() > -np.inf:
        raise ValueError("cost contains NaN or -inf; to forbid an arc, give it a cost of +inf")

    costs = MatrixCosts(matrix, sources, targets)
    nothing = Plan(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    search = Search(sources, targets, costs, nothing, costs.p, costs.q, sigma=0.1 / costs.unit)
    return search.solve(tol, max_iter, total)


class MatrixCosts:
    """Costs that are looked up in a matrix of shape (sources, targets)."""

    def __init__(self, matrix: Array, u: Array, v: Array) -> None:
        self.matrix = matrix
        self.p = self.for_sources(where_mass(np.zeros_like(v), v)).value  # with q, the first feasible potentials
        self.q, partners = self.for_targets(where_mass(self.p, u))
        near = matrix[partners, np.arange(len(v))[:, None]]
        used = np.isfinite(near) & (u[partners] > 0) & (v[:, None] > 0)
        near, reduced = near[used], (near - self.p[partners] - self.q[:, None])[used]
        sizes = abs(near[near != 0])
        self.finest = float(sizes.min()) if len(sizes) else 0.0
        # Arcs far dearer than what the plan must pay anyway are probably never used, however many there are.
        dear = 1e4 * max(float(u @ abs(self.p) + v @ abs(self.q)), self.finest)
        reduced = reduced[(reduced > 1e-12 * abs(near)) & (reduced <= dear)]
        self.unit = float(np.quantile(reduced, 0.25)) if len(reduced) else self.finest or 1.0

    def of(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        return self.matrix[rows, columns]

    def for_sources(self, q: Array) -> Cheapest:
        return _cheapest(self.matrix, q)

    def for_targets(self, p: Array) -> Cheapest:
        return _cheapest(self.matrix.T, p)

    def strands_mass(self, u: Array, v: Array, p: Array, q: Array) -> bool:
        return _overfull(self.matrix, u, v, p) or _overfull(self.matrix.T, v, u, q)


def _overfull(matrix: Array, u: Array, v: Array, potentials: Array) -> bool:
    """Hall's test: whether the k rows of highest potential hold more than the columns open to them, for some k."""
    reached, held, room = np.zeros(len(v), bool), 0.0, 0.0
    for row in np.argsort(-potentials):
        if u[row] > 0:
            fresh = np.isfinite(matrix[row]) & ~reached
            reached |= fresh
            held, room = held + u[row], room + v[fresh].sum()
            if held > (1 + 2 * SLACK) * room:
                return True
    return False


def _cheapest(matrix: Array, potentials: Array) -> Cheapest:
    """A few rows at a time, so that no second matrix is ever held."""
    m, n = matrix.shape
    count, height = min(n, 6 * max(1, n // m)), max(8, _CHUNK_ENTRIES // n)
    value, partners = np.empty(m), np.empty((m, count), int)
    for first in range(0, m, height):
        rows = slice(first, first + height)
        reduced = np.subtract(matrix[rows], potentials, order="C")
        value[rows], partners[rows] = reduced.min(axis=1), np.argpartition(reduced, count - 1)[:, :count]
    return Cheapest(np.where(value < np.inf, value, 0.0), partners)  # any potential suits a node with no open arc
