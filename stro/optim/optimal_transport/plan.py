"""Masses, and sparse plans that move them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stro.optim.result import Array

_NEGLIGIBLE = 1e-100  # of the total mass
SLACK = 1e-12  # the share of its own mass by which a node of a feasible plan may be out


class Plan(NamedTuple):
    """`flow[k]` goes from source `rows[k]` to target `columns[k]`."""

    rows: np.ndarray
    columns: np.ndarray
    flow: Array

    def support(self) -> "Plan":
        used = self.flow > 0
        return Plan(self.rows[used], self.columns[used], self.flow[used])

    def meets(self, u: Array, v: Array) -> bool:
        """Whether every node, however light, sends or receives its own mass."""
        sides = (self.rows, u), (self.columns, v)
        return all((abs(_missing(nodes, self.flow, mass)) <= SLACK * mass).all() for nodes, mass in sides)


def normalised(masses: ArrayLike, name: str, ndim: int) -> tuple[Array, float]:
    """The masses over their total, and that total."""
    array = np.asarray(masses, dtype=float)
    if array.ndim != ndim:
        raise ValueError(f"{name} must be a {ndim}-D array of masses; got shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")
    if (array < 0).any():
        raise ValueError(f"{name} contains a negative mass, {array.min():g}")
    total = float(array.sum())
    if total == 0:
        raise ValueError(f"{name} has no mass")
    return np.where(array > _NEGLIGIBLE * total, array / total, 0.0), total


def rounded(plan: Plan, u: Array, v: Array) -> Plan:
    """A nearby plan with row sums u and column sums v. An arc may appear twice in it.

    Rows and columns that carry too much are scaled down (Altschuler, Weed and Rigollet, 2017), and what is then
    missing goes by the north-west corner rule, which needs fewer than len(u) + len(v) more arcs.
    """
    rows, columns, flow = plan
    sides = (rows, u), (columns, v)
    for nodes, mass in sides:
        flow = flow * (mass[nodes] / np.maximum(np.bincount(nodes, flow, len(mass)), mass)[nodes])
    missing = [_missing(nodes, flow, mass).clip(min=0) for nodes, mass in sides]
    # The least go first, or they would vanish in the running sums.
    sources, targets = map(np.argsort, missing)
    supply, demand = np.cumsum(missing[0][sources]), np.cumsum(missing[1][targets])
    if min(supply[-1], demand[-1]) > 0:  # the totals differ by rounding, which no one node should bear
        demand *= supply[-1] / demand[-1]
    ends = np.sort(np.concatenate([supply, demand]))
    ends = ends[ends <= min(supply[-1], demand[-1])]
    extra = sources[np.searchsorted(supply, ends)], targets[np.searchsorted(demand, ends)], np.diff(ends, prepend=0.0)
    return Plan(*map(np.concatenate, zip((rows, columns, flow), extra, strict=True))).support()


def _missing(nodes: np.ndarray, flow: Array, mass: Array) -> Array:
    return mass - np.bincount(nodes, flow, len(mass))
