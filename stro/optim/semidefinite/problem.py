"""The problem in the units in which it is solved, and the tests of an answer in the user's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.linalg import norm
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from stro.optim.result import Array
from stro.optim.semidefinite.blocks import Layout, join

_CERTAINTY = 1e-9  # a ray is a certificate if it leaves no solution shorter than the inverse of this, in scaled units
_ROUNDING = 1e-12  # the cosine below which a dot product's sign is not believed
_DEPENDENT = 1e-11  # squared distance of a unit row from the span of the others


class Problem:
    """min cᵀx subject to Ax = b and x in the cone, equilibrated, with independent rows of unit length.

    b and c are scaled so that the shortest x with Ax = b, and the shortest c − Aᵀy, have length 1.
    """

    def __init__(self, C: Any, constraints: Iterable[Any], b: ArrayLike) -> None:
        self.layout = Layout(C)
        matrices, given_b = list(constraints), np.asarray(b, dtype=float)
        if given_b.shape != (len(matrices),):
            raise ValueError(f"b must hold one number for each of the {len(matrices)} constraints; got {given_b.shape}")
        if not np.isfinite(given_b).all():
            raise ValueError("b contains NaN or infinity")
        given = self.layout.rows([C, *matrices], ["C", *(f"constraints[{i}]" for i in range(len(matrices)))])
        given_c, rows = given[:1].toarray()[0], given[1:]
        if not rows.nnz:
            raise ValueError("sdp needs at least one constraint that is not zero")
        self._b_size, self._c_size = _size_or_one(given_b), _size_or_one(given_c)

        self._row_scale, self._entry_scale = _equilibrate(rows, self.layout)
        # Sparse products have a fixed cost, and a higher one per entry.
        self._all_rows = rows.toarray() if np.prod(rows.shape) < 30_000 + 5 * rows.nnz else rows
        self.rows, self.A = rows, self._all_rows
        self._kept = np.arange(len(matrices))
        self.gram = self.A @ self.A.T
        factor = _factorise(self.gram)
        independent = abs(factor.U.diagonal())[factor.perm_c] > _DEPENDENT
        if not independent.all():
            self._kept = np.flatnonzero(independent)
            self.rows, self.A = rows[self._kept], self.A[self._kept]
            self.gram = self.A @ self.A.T
            factor = _factorise(self.gram)
        self.At, self.solve_gram = self.A.T, factor.solve

        scaled_b, scaled_c = given_b * self._row_scale, given_c * self._entry_scale
        self._x_unit = _size_or_one(self.At @ self.solve_gram(scaled_b[self._kept]))
        self._s_unit = max(float(norm(scaled_c - self.range_part(scaled_c))), 1e-6 * _size_or_one(scaled_c))
        self._all_b, self.c = scaled_b / self._x_unit, scaled_c / self._s_unit
        self.b = self._all_b[self._kept]
        self._nearest_y = self.solve_gram(self.A @ self.c)

    def range_part(self, v: Array) -> Array:
        """The projection Aᵀ(AAᵀ)⁻¹Av on the span of the constraints."""
        return self.At @ self.solve_gram(self.A @ v)

    def error(self, x: Array, y: Array, dual_residual: Array) -> float:
        """The largest of the relative primal residual, dual residual and duality gap, in the user's units.

        The customary 1 in each denominator shrinks with the data, and the scaled primal residual counts too, so
        that neither a problem nor one constraint passes by being written in small numbers.
        """
        primal_residual = self._all_rows @ x - self._all_b
        unit = self._x_unit * self._s_unit
        primal, dual = unit * (self.c @ x), unit * (self.b @ y)
        return float(
            max(
                norm(primal_residual) / (1 + norm(self._all_b) + 1e-3 * norm(x)),
                norm(primal_residual / self._row_scale) * self._x_unit / (min(1, self._b_size) + self._b_size),
                norm(dual_residual / self._entry_scale) * self._s_unit / (min(1, self._c_size) + self._c_size),
                abs(primal - dual) / (min(1.0, unit * _size_or_one(self.c)) + abs(primal)),
            )
        )

    def is_contradictory(self) -> bool:
        """Whether the dependent rows make Ax = b impossible: some y has Aᵀy = 0 and bᵀy > 0."""
        y = self._all_b - self._all_rows @ (self.At @ self.solve_gram(self.b))
        y[self._kept] = 0.0
        y[self._kept] -= self.solve_gram(self.A @ (self._all_rows.T @ y))
        return bool(norm(y) > 1e-7 and norm(self._all_rows.T @ y) < 1e-5 * (self._all_b @ y))

    def proves_infeasible(self, y: Array, s: Array) -> bool:
        """Farkas: −Aᵀy in the cone and bᵀy > 0 leave no feasible x. The slack s tells when that is worth a look."""
        y = y - self._nearest_y
        gain, combination = self.b @ y - _ROUNDING * norm(self.b) * norm(y), self.At @ y
        return bool(norm(combination + s) < gain / 2) and self._outside_cone(-combination) < _CERTAINTY * gain

    def proves_unbounded(self, x: Array) -> bool:
        """Whether x has run far out along a ray in the cone with A·ray = 0 and cᵀray < 0."""
        if norm(self.A @ x) >= -0.1 * (self.c @ x):
            return False
        ray = x - self.range_part(x)
        gain = -self.c @ ray - _ROUNDING * norm(self.c) * norm(ray)
        return bool(self._outside_cone(ray) + norm(self._all_rows @ ray) < _CERTAINTY * gain)

    def _outside_cone(self, v: Array) -> float:
        return float(norm(join(np.linalg.eigvalsh(stack.of(v)) for stack in self.layout.stacks).clip(max=0)))

    def in_user_units(self, x: Array, y: Array) -> tuple[Array | list[Array], Array, float]:
        """X, the multipliers and the objective."""
        multipliers = np.zeros(len(self._all_b))
        multipliers[self._kept] = y
        return (
            self.layout.matrix(x * self._entry_scale * self._x_unit),
            multipliers * self._row_scale * self._s_unit,
            float(self.c @ x * self._x_unit * self._s_unit),
        )


def _equilibrate(rows: sparse.csr_array, layout: Layout) -> tuple[Array, Array]:
    """Replace each A_i by r_i·D·A_i·D in place, and return r and the factor D_pp·D_qq of each entry.

    D is Ruiz's scaling of the nonzeros' mean size. A congruence is the only change of variable that keeps the cone.
    """
    m = rows.shape[0]
    owner = np.repeat(np.arange(m), np.diff(rows.indptr))
    left, right = layout.indices()
    p, q = left[rows.indices], right[rows.indices]
    r, d = np.ones(m), np.ones(layout.order)
    for _ in range(20):
        r /= _typical(rows.data * r[owner] * d[p] * d[q], owner, m)
        typical = _typical(rows.data * r[owner] * d[p] * d[q], p, layout.order)
        if typical.max() < 1.2 * typical.min():
            break
        d /= np.sqrt(typical)
    rows.data *= r[owner] * d[p] * d[q]
    lengths = np.sqrt(np.bincount(owner, rows.data**2, m))
    lengths[lengths == 0] = 1.0
    rows.data /= lengths[owner]
    return r / lengths, d[left] * d[right]


def _typical(values: Array, groups: np.ndarray, count: int) -> Array:
    """The root mean square in each group, or 1 for an empty one."""
    sums = np.bincount(groups, values**2, count)
    return np.where(sums > 0, np.sqrt(sums / np.bincount(groups, minlength=count).clip(min=1)), 1.0)


def _factorise(gram: Any) -> SuperLU:
    """Elimination on the diagonal, as in Cholesky. The shift turns a dependent row into a tiny pivot."""
    m = gram.shape[0]
    shifted = sparse.csc_array(gram + 1e-15 * (sparse.eye_array(m) if sparse.issparse(gram) else np.eye(m)))
    return splu(shifted, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})


def _size_or_one(v: Array) -> float:
    return float(norm(v)) or 1.0
