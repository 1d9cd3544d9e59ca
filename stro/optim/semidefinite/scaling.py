"""The problem as given, and the units in which it may be solved.

Each A_i becomes r_i·D·A_i·D for a diagonal D: a congruence is the only change of variable that keeps the cone.
"""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from stro.optim.result import Array
from stro.optim.semidefinite.blocks import Layout


class Data:
    """min cᵀx subject to rows·x = b and x in the cone, in the user's units."""

    def __init__(self, layout: Layout, c: Array, rows: sparse.csr_array, b: Array) -> None:
        self.layout, self.c, self.rows, self.b = layout, c, rows, b
        self.left, self.right = layout.indices()
        self.diagonal = np.flatnonzero(self.left == self.right)
        self.owner = np.repeat(np.arange(len(b)), np.diff(rows.indptr))  # the constraint of each nonzero

    @classmethod
    def checked(cls, C: Any, constraints: Iterable[Any], b: ArrayLike) -> Self:
        layout, matrices, b = Layout(C), list(constraints), np.asarray(b, dtype=float)
        if b.shape != (len(matrices),):
            raise ValueError(f"b must hold one number for each of the {len(matrices)} constraints; got {b.shape}")
        if not np.isfinite(b).all():
            raise ValueError("b contains NaN or infinity")
        given = layout.rows([C, *matrices], ["C", *(f"constraints[{i}]" for i in range(len(matrices)))])
        if not (rows := given[1:]).nnz:
            raise ValueError("sdp needs at least one constraint that is not zero")
        return cls(layout, given[:1].toarray()[0], rows, b)

    def outer(self, d: Array) -> Array:
        """d_p·d_q for each entry (p, q)."""
        return d[self.left] * d[self.right]


class NaturalUnits:
    """The units that bring the nonzeros of the constraints, C and b nearest to 1, by least squares on their logarithms.

    X_pq is measured in d_p·d_q, and the objective in `cost`. Rescaling a constraint, a variable or the cost changes
    these units by just as much, so the problem in them stays the same.
    """

    def __init__(self, data: Data) -> None:
        m, costed, fixed = len(data.b), np.flatnonzero(data.c), np.flatnonzero(data.b)
        entries, size = np.concatenate([data.rows.indices, costed]), m + 1 + data.layout.order
        self._owner = np.concatenate([data.owner, np.full(len(costed), m), fixed])  # C counts as row m
        self._p, self._q = data.left[entries], data.right[entries]
        self._logs = np.log(abs(np.concatenate([data.rows.data, data.c[costed], data.b[fixed]])))
        # The unknowns are log r, then log d. The equation of an entry has three of them, and that of b_i has one.
        triples = np.column_stack([self._owner[: len(entries)], m + 1 + self._p, m + 1 + self._q])
        unknowns = np.concatenate([triples.ravel(), fixed])
        ends = np.concatenate([np.arange(0, triples.size, 3), triples.size + np.arange(len(fixed) + 1)])
        design = sparse.csr_array((np.ones(len(unknowns)), unknowns, ends), shape=(len(self._logs), size))
        normal = design.T @ design + 1e-8 * sparse.eye_array(size, format="csc")
        solution = splu(normal, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0).solve(-self._logs @ design)
        self.d, self.cost = np.exp(solution[m + 1 :]), float(np.exp(-solution[m]))

    def unevenness(self, d: Array) -> float:
        """The variance of the entries' logarithms within each row, with X in units of d_p·d_q times any one number."""
        shift = np.log(d) - np.log(d / self.d).mean()
        logs = self._logs.copy()
        logs[: len(self._p)] += shift[self._p] + shift[self._q]
        means = np.bincount(self._owner, logs) / np.bincount(self._owner).clip(min=1)
        return float(np.mean((logs - means[self._owner]) ** 2))


def equilibrate(data: Data, start: Array, sweeps: int) -> tuple[sparse.csr_array, Array, Array]:
    """The rows r_i·D·A_i·D of unit length, r and D: Ruiz's scaling of the nonzeros' mean size, from D = `start`."""
    rows, owner, m = data.rows.copy(), data.owner, len(data.b)
    p, q = data.left[rows.indices], data.right[rows.indices]
    r, d = np.ones(m), start.copy()
    for _ in range(sweeps):
        r /= _typical(rows.data * r[owner] * d[p] * d[q], owner, m)
        typical = _typical(rows.data * r[owner] * d[p] * d[q], p, len(d))
        if typical.max() < 1.2 * typical.min():
            break
        d /= np.sqrt(typical)
    rows.data *= r[owner] * d[p] * d[q]
    lengths = np.sqrt(np.bincount(owner, rows.data**2, m))
    lengths[lengths == 0] = 1.0
    rows.data /= lengths[owner]
    return rows, r / lengths, d


def _typical(values: Array, groups: np.ndarray, count: int) -> Array:
    """The root mean square in each group, or 1 for an empty one."""
    sums = np.bincount(groups, values**2, count)
    return np.where(sums > 0, np.sqrt(sums / np.bincount(groups, minlength=count).clip(min=1)), 1.0)
