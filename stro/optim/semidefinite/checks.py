"""The tests of an answer or a certificate. Each sum is judged against its own terms, so units cannot sway them."""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import norm

from stro.optim.result import Array
from stro.optim.semidefinite.scaling import Data, NaturalUnits

_CERTAINTY = 1e-8  # the relative error that a certificate may have
_MARGIN = 1e3  # by which its gain must exceed that error
_ROUNDING = 1e-15


class Checks:
    """Everything here is in the user's units."""

    def __init__(self, data: Data, natural: NaturalUnits) -> None:
        self.data, self.sizes = data, abs(data.rows)
        self.columns, self.column_sizes = data.rows.T, self.sizes.T
        # Where the data is zero, all the terms of a sum may vanish. Then its natural unit stands in for them.
        entry_units = data.outer(natural.d)
        self._row_floor = np.where(data.b == 0, self.sizes @ entry_units / np.diff(data.rows.indptr).clip(min=1), 0.0)
        self._slack_floor = np.where(data.c == 0, natural.cost / entry_units, 0.0)[data.diagonal]
        costs = (abs(data.c) * entry_units)[data.c != 0]
        self.cost_floor = min(1.0, float(costs.min())) if len(costs) else natural.cost

    def error(self, x: Array, y: Array, dual_residual: Array) -> float:
        """The largest relative error in a constraint, an entry of C − Aᵀy − S, the norm of either, or the gap."""
        data = self.data
        primal_residual = data.rows @ x - data.b
        row_terms = abs(data.b) + self.sizes @ data.outer(np.sqrt(abs(x[data.diagonal]))) + self._row_floor
        entry_terms = abs(data.c) + self.column_sizes @ abs(y)
        entry_terms += data.outer(np.sqrt(entry_terms[data.diagonal] + self._slack_floor))
        cost = data.c @ x
        return max(
            _relative(primal_residual, row_terms),
            _relative(dual_residual, entry_terms),
            _relative_norm(primal_residual, data.b, row_terms),
            _relative_norm(dual_residual, data.c, entry_terms),
            float(abs(cost - data.b @ y) / (abs(cost) + self.cost_floor + 1e-6 * (abs(data.c) @ abs(x)))),
        )

    def proves_infeasible(self, y: Array, prominence: Array) -> bool:
        """Farkas: −Aᵀy in the cone and bᵀy > 0 leave no feasible x."""
        for kept in _leading(prominence):
            ray = y * kept
            if (allowed := _allowance(self.data.b, ray)) > _ROUNDING:
                terms = self.column_sizes @ abs(ray)
                if self._in_cone(-(self.columns @ ray), terms, allowed):
                    return True
        return False

    def proves_unbounded(self, x: Array, prominence: Array) -> bool:
        """Whether x holds a ray in the cone with A·ray = 0 and cᵀray < 0."""
        data = self.data
        for kept in _leading(prominence):
            ray = x * data.outer(kept)
            if (allowed := _allowance(-data.c, ray)) > _ROUNDING:
                terms = data.outer(np.sqrt(abs(ray[data.diagonal])))
                if _relative(data.rows @ ray, self.sizes @ terms) <= allowed and self._in_cone(ray, terms, allowed):
                    return True
        return False

    def _in_cone(self, v: Array, terms: Array, allowed: float) -> bool:
        """Whether v is semidefinite once each diagonal entry has grown by the allowed share of its terms."""
        scale = self.data.outer(np.sqrt(terms[self.data.diagonal]))
        if (abs(v) > allowed * terms)[scale == 0].any():
            return False
        v = v / np.where(scale > 0, scale, np.inf)
        return all(np.linalg.eigvalsh(stack.of(v)).min() >= -allowed for stack in self.data.layout.stacks)


def _leading(prominence: Array) -> Iterator[Array]:
    """Masks of the most prominent entries. An iterate is a long ray plus a remainder, which would spoil its zeros."""
    last = 0
    for share in 1e-2, 1e-4, 1e-6, 1e-9, 1e-12, 0.0:
        kept = prominence > share * prominence.max()
        if kept.sum() > last:
            last = kept.sum()
            yield kept * 1.0


def _allowance(gains: Array, ray: Array) -> float:
    """The relative error up to which a ray is believed. It is negative for one that gains nothing."""
    return min(_CERTAINTY, float(gains @ ray / (abs(gains) @ abs(ray) or 1.0)) / _MARGIN)


def _relative(residual: Array, terms: Array) -> float:
    return float((abs(residual) / (terms + np.finfo(float).tiny)).max())


def _relative_norm(residual: Array, given: Array, terms: Array) -> float:
    """The customary measure. Its 1 shrinks with the data, and grows where rounding in the terms would exceed it."""
    size = float(norm(given)) or 1.0
    return float(norm(residual) / (min(1.0, size) + size + 1e-5 * norm(terms)))
