"""The outer loop: price every arc, take a proximal step on the promising ones, and bound the optimum."""

import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from stro.optim.optimal_transport.plan import Plan, rounded
from stro.optim.optimal_transport.restricted import RULE, ProximalStep
from stro.optim.result import Array, Result, Status

_STEPS_PER_ROUND = 30
_ACCURACY = 0.1  # of a proximal step, relative to its length
_PATIENCE = 50  # rounds in which to halve the gap


class Cheapest(NamedTuple):
    """For each node on one side, with potentials q on the other: min_j (C_ij − q_j), and a few j near it."""

    value: Array  # (nodes,)
    partners: np.ndarray  # (nodes, few)


class Costs(Protocol):
    @property
    def unit(self) -> float:
        """The typical difference in cost between a node's cheapest arcs."""

    def of(self, rows: np.ndarray, columns: np.ndarray) -> Array: ...

    def for_sources(self, q: Array) -> Cheapest: ...

    def for_targets(self, p: Array) -> Cheapest: ...


class Search:
    """A proximal point iteration on a changing set of arcs, between masses u and v that each sum to 1.

    `plan`, `p` and `q` are the iterate, which meets the constraints only in the limit. The bounds `upper` and
    `lower` always hold: they are the values of a feasible plan, and of potentials feasible on all the arcs.
    """

    def __init__(self, u: Array, v: Array, costs: Costs, plan: Plan, p: Array, q: Array, sigma: float) -> None:
        self.u, self.v, self.costs = u, v, costs
        self.plan, self.p, self.q, self.sigma = plan, p, q, sigma
        self.steps, self.multiplier = 0, RULE.initial
        # While the arcs at hand offer only a very dear route, its true cost would throw the potentials far off.
        self._cap = 100 * costs.unit
        self.upper, self.lower = math.inf, -math.inf
        self._raise_lower(costs.for_sources(np.zeros_like(v)).value, np.zeros_like(v))  # settles an optimum of 0
        self._price()

    def solve(self, tol: float, max_iter: int, total: float = 1.0) -> Result[sparse.csr_array]:
        """Iterate until the relative gap is `tol`. The plan and objective are for a mass of `total`."""
        gaps, accuracy = [self._gap(self.upper)], _ACCURACY
        while gaps[-1] > tol and self.steps < max_iter and (len(gaps) <= _PATIENCE or gaps[-1] < gaps[-_PATIENCE] / 2):
            # Once only the marginals keep the gap open, one exact step closes it.
            nearly = abs(self._gap(self._terms(self.plan).sum())) <= tol
            self.advance(0.0 if nearly else accuracy, max_iter - self.steps)
            gaps.append(self._gap(self.upper))
            # The errors of inexact steps can keep each other going, and then the gap stays put.
            accuracy = accuracy / 4 if gaps[-1] > 0.9 * gaps[-2] else min(2 * accuracy, _ACCURACY)
        stopped = Status.ITERATION_LIMIT if self.steps == max_iter else Status.STALLED

        p = self.costs.for_sources(_where_mass(self._best_q, self.v)).value
        rows, columns, flow = self._best_plan
        return Result(
            x=sparse.csr_array((total * flow, (rows, columns)), shape=(len(self.u), len(self.v))),
            objective=total * self.upper,
            status=Status.CONVERGED if gaps[-1] <= tol else stopped,
            iterations=self.steps,
            residual=max(gaps[-1], 0.0),
            dual=np.concatenate([p, self.costs.for_targets(p).value]),
            history=tuple(gaps),
        )

    def advance(self, accuracy: float = _ACCURACY, max_steps: int = _STEPS_PER_ROUND) -> None:
        """One round: a proximal step on the working set, then new prices and bounds."""
        centre = self._working_set()
        reduced = self._reduced_costs(centre)
        step = ProximalStep(centre, self.sigma * np.minimum(reduced, self._cap), self.u, self.v)
        self.plan, change, steps, self.multiplier = step.solve(
            accuracy, min(max_steps, _STEPS_PER_ROUND), self.multiplier
        )
        self.p = self.p + change[: len(self.u)] / self.sigma
        self.q = self.q + change[len(self.u) :] / self.sigma
        self.steps += steps
        if self.plan.flow[reduced > self._cap].any():
            self._cap *= 3
        if steps < _STEPS_PER_ROUND / 2:  # a longer proximal step gains more, but is harder for Newton
            self.sigma = min(3 * self.sigma, 1e9 / self.costs.unit)
        elif steps == _STEPS_PER_ROUND:
            self.sigma /= 3
        self._price()

    def _price(self) -> None:
        self.sources = self.costs.for_sources(_where_mass(self.q, self.v))
        self.targets = self.costs.for_targets(_where_mass(self.p, self.u))
        self._raise_lower(self.sources.value, self.q)
        self._raise_lower(self.p, self.targets.value)

        self._feasible = rounded(self.plan.support(), self.u, self.v)
        terms = self._terms(self._feasible)
        if terms.sum() < self.upper:
            self.upper, self._best_plan = float(terms.sum()), self._feasible
            self._gap_scale = max(abs(self.upper), 1e-5 * float(self.costs.unit + abs(terms).sum()))

    def _raise_lower(self, p: Array, q: Array) -> None:
        if (value := float(self.u @ p + self.v @ q)) > self.lower:
            self.lower, self._best_q = value, q

    def _gap(self, cost: float) -> float:
        return (cost - self.lower) / self._gap_scale

    def _terms(self, plan: Plan) -> Array:
        return self.costs.of(plan.rows, plan.columns) * plan.flow

    def _reduced_costs(self, arcs: Plan) -> Array:
        return self.costs.of(arcs.rows, arcs.columns) - self.p[arcs.rows] - self.q[arcs.columns]

    def _working_set(self) -> Plan:
        """The plan on the arcs of a feasible one, each node's cheapest arcs, and the cheapest of those last tried."""
        m, n = len(self.u), len(self.v)
        tried = self.plan.rows * n + self.plan.columns
        if len(tried) > (count := 3 * (m + n)):
            tried = tried[np.argpartition(self._reduced_costs(self.plan), count)[:count]]
        used = self.plan.support()
        arcs = np.concatenate(
            [
                used.rows * n + used.columns,
                self._feasible.rows * n + self._feasible.columns,
                (np.arange(m)[:, None] * n + self.sources.partners).ravel(),
                (self.targets.partners * n + np.arange(n)[:, None]).ravel(),
                tried,
            ]
        )
        arcs.sort()  # several times faster than np.unique
        arcs = arcs[(np.diff(arcs, prepend=-1) > 0) & (self.u[arcs // n] > 0) & (self.v[arcs % n] > 0)]
        flow = np.zeros(len(arcs))
        flow[np.searchsorted(arcs, used.rows * n + used.columns)] = used.flow
        return Plan(arcs // n, arcs % n, flow)


def _where_mass(potentials: Array, mass: Array) -> Array:
    """A node without mass constrains nothing."""
    return np.where(mass > 0, potentials, -np.inf)
