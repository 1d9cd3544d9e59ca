"""The problem in the units in which it is solved, and the way back to the user's."""

from typing import Any

import numpy as np
from numpy.linalg import norm
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from stro.optim.result import Array
from stro.optim.semidefinite.checks import Checks
from stro.optim.semidefinite.scaling import Data, equilibrate

_SUSPECTS = 10  # dependent rows that are tried for a contradiction
_DEPENDENT = 1e-11  # squared distance of a unit row from the span of the others


class Problem:
    """min cᵀx subject to Ax = b and x in the cone, equilibrated, with independent rows of unit length.

    b and c are scaled so that the shortest x with Ax = b, and the shortest c − Aᵀy, have length 1.
    """

    def __init__(self, data: Data, d: Array, sweeps: int) -> None:
        """X_pq starts in units of d_p·d_q, which up to `sweeps` rounds of equilibration then adjust."""
        self.layout, self._diagonal = data.layout, data.diagonal
        rows, self._row_scale, self.d = equilibrate(data, d, sweeps)
        self._entry_scale = data.outer(self.d)
        # Sparse products have a fixed cost, and a higher one per entry.
        self._all_rows = rows.toarray() if np.prod(rows.shape) < 30_000 + 5 * rows.nnz else rows
        self.rows, self.A = rows, self._all_rows
        self._kept = np.arange(len(data.b))
        self.gram = self.A @ self.A.T
        factor = _factorise(self.gram)
        independent = abs(factor.U.diagonal())[factor.perm_c] > _DEPENDENT
        if not independent.all():
            self._kept = np.flatnonzero(independent)
            self.rows, self.A = rows[self._kept], self.A[self._kept]
            self.gram = self.A @ self.A.T
            factor = _factorise(self.gram)
        self.At, self.solve_gram = self.A.T, factor.solve

        scaled_b, scaled_c = data.b * self._row_scale, data.c * self._entry_scale
        self._x_unit = _size_or_one(self.At @ self.solve_gram(scaled_b[self._kept]))
        self._s_unit = max(float(norm(scaled_c - self.range_part(scaled_c))), 1e-6 * _size_or_one(scaled_c))
        self._all_b, self.c = scaled_b / self._x_unit, scaled_c / self._s_unit
        self.b = self._all_b[self._kept]
        self._nearest_y = self.solve_gram(self.A @ self.c)

    def range_part(self, v: Array) -> Array:
        """The projection Aᵀ(AAᵀ)⁻¹Av on the span of the constraints."""
        return self.At @ self.solve_gram(self.A @ v)

    def in_user_units(self, x: Array, y: Array, dual_residual: Array) -> tuple[Array, Array, Array]:
        return (
            x * self._entry_scale * self._x_unit,
            self._for_all_rows(y) * self._row_scale * self._s_unit,
            dual_residual / self._entry_scale * self._s_unit,
        )

    def is_contradictory(self, checks: Checks) -> bool:
        """Whether a dependent row makes Ax = b impossible: some y has Aᵀy = 0 and bᵀy > 0."""
        misses = self._all_b - self._all_rows @ (self.At @ self.solve_gram(self.b))
        misses[self._kept] = 0.0
        for row in np.argsort(-abs(misses))[: min(_SUSPECTS, np.count_nonzero(misses))]:
            y = np.zeros_like(misses)
            y[row] = np.sign(misses[row])
            for _ in range(2):  # the second pass removes the rounding of the first
                y[self._kept] -= self.solve_gram(self.A @ (self._all_rows.T @ y))
            # A miss within rounding of b is no contradiction.
            if self._all_b @ y > 1e-7 * (abs(self._all_b) @ abs(y)) and self._is_farkas(checks, y):
                return True
        return False

    def proves_infeasible(self, checks: Checks, y: Array, s: Array) -> bool:
        """Whether y has run far out along a Farkas ray. The slack s tells when that is worth a look."""
        y = y - self._nearest_y
        return bool(norm(self.At @ y + s) < self.b @ y / 2) and self._is_farkas(checks, self._for_all_rows(y))

    def proves_unbounded(self, checks: Checks, x: Array) -> bool:
        """Whether x has run far out along a ray of falling cost."""
        if norm(self.A @ x) >= -0.1 * (self.c @ x):
            return False
        ray = x - self.range_part(x)
        return checks.proves_unbounded(ray * self._entry_scale, ray[self._diagonal])

    def _is_farkas(self, checks: Checks, y: Array) -> bool:
        return checks.proves_infeasible(y * self._row_scale, abs(y))

    def _for_all_rows(self, y: Array) -> Array:
        multipliers = np.zeros(len(self._all_b))
        multipliers[self._kept] = y
        return multipliers


def _factorise(gram: Any) -> SuperLU:
    """Elimination on the diagonal, as in Cholesky. The shift turns a dependent row into a tiny pivot."""
    m = gram.shape[0]
    shifted = sparse.csc_array(gram + 1e-15 * (sparse.eye_array(m) if sparse.issparse(gram) else np.eye(m)))
    return splu(shifted, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})


def _size_or_one(v: Array) -> float:
    return float(norm(v)) or 1.0
