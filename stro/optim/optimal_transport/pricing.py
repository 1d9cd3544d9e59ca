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

    @property
    def finest(self) -> float:
        """The smallest of those arcs' costs, other than zero."""

    def of(self, rows: np.ndarray, columns: np.ndarray) -> Array: ...

    def for_sources(self, q: Array) -> Cheapest: ...

    def for_targets(self, p: Array) -> Cheapest: ...

    def strands_mass(self, u: Array, v: Array, p: Array, q: Array) -> bool:
        """Whether the potentials point to nodes whose mass the forbidden arcs leave no room for."""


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
        self._cap, self._growth, self._capped_flow = 100 * costs.unit, 1.0, 0.0
        self.upper, self.lower = math.inf, -math.inf
        self._best_plan = Plan(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
        zeros = np.zeros_like(v)
        self._raise_lower(costs.for_sources(where_mass(zeros, v)).value, zeros)  # settles an optimum of 0
        self._price()

    def solve(self, tol: float, max_iter: int, total: float = 1.0) -> Result[sparse.csr_array]:
        """Iterate until the relative gap is `tol`. The plan and objective are for a mass of `total`."""
        gaps, accuracy = [self._gap(self._best_plan)], _ACCURACY
        estimates: list[float] = []
        while (status := self._verdict(gaps[-1] <= tol, max_iter, estimates)) is None:
            # Once only the marginals keep the gap open, one exact step closes it.
            nearly = self._gap(self.plan.support()) <= tol
            self.advance(0.0 if nearly else accuracy, max_iter - self.steps)
            gaps.append(self._gap(self._best_plan))
            if self._capped_flow:
                estimates.clear()
            estimates.append(min([self._estimate(), *estimates[-1:]]))
            # The errors of inexact steps can keep each other going, and then the gap stays put.
            stuck = len(estimates) > 1 and estimates[-1] > 0.9 * estimates[-2]
            accuracy = accuracy / 4 if stuck else min(2 * accuracy, _ACCURACY)

        p = self.costs.for_sources(where_mass(self._best_q, self.v)).value
        rows, columns, flow = self._best_plan
        return Result(
            x=sparse.csr_array((total * flow, (rows, columns)), shape=(len(self.u), len(self.v))),
            objective=total * self.upper,
            status=status,
            iterations=self.steps,
            residual=gaps[-1],
            dual=np.concatenate([p, self.costs.for_targets(p).value]),
            history=tuple(gaps),
        )

    def _verdict(self, converged: bool, max_iter: int, estimates: list[float]) -> Status | None:
        if converged:
            return Status.CONVERGED
        if self.upper == math.inf and self.costs.strands_mass(self.u, self.v, self.p, self.q):
            return Status.INFEASIBLE
        if self.steps == max_iter:
            return Status.ITERATION_LIMIT
        stalled = len(estimates) > _PATIENCE and estimates[-1] >= estimates[-_PATIENCE] / 2
        return Status.STALLED if stalled or self._cap > 1e305 else None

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
        self._adapt_cap(float(self.plan.flow[reduced > self._cap].sum()))
        if steps < _STEPS_PER_ROUND / 2:  # a longer proximal step gains more, but is harder for Newton
            self.sigma = min(3 * self.sigma, 1e9 / self.costs.unit)
        elif steps == _STEPS_PER_ROUND:
            self.sigma /= 3
        self._price()

    def _adapt_cap(self, capped_flow: float) -> None:
        """Raise the cap while arcs above it are used, and ever faster while that drives no flow off them."""
        stuck = capped_flow > 0.9 * self._capped_flow > 0
        self._growth, self._capped_flow = min(2 * self._growth, 1e3) if stuck else 1.0, capped_flow
        if capped_flow:
            self._cap *= 3 * self._growth
        if stuck:  # σ·cap must not grow with it, or Newton fails
            self.sigma /= 9 * self._growth

    def _price(self) -> None:
        self.sources = self.costs.for_sources(where_mass(self.q, self.v))
        self.targets = self.costs.for_targets(where_mass(self.p, self.u))
        self._raise_lower(self.sources.value, self.q)
        self._raise_lower(self.p, self.targets.value)

        # Rounding is blind to costs, so a plan that needs none is better off without it.
        plan = self.plan.support()
        self._feasible = rounded(plan, self.u, self.v)
        for candidate in plan, self._feasible:
            if (cost := float(self._terms(candidate).sum())) < self.upper and candidate.meets(self.u, self.v):
                self.upper, self._best_plan = cost, candidate

    def _raise_lower(self, p: Array, q: Array) -> None:
        rounding = np.finfo(float).eps * (self.u @ abs(p) + self.v @ abs(q))
        if (value := float(self.u @ p + self.v @ q - rounding)) > self.lower:
            self.lower, self._best_q = value, q

    def _gap(self, plan: Plan) -> float:
        """The distance of the plan's cost from the lower bound, relative to that cost."""
        terms = self._terms(plan)
        cost = float(terms.sum())
        if not len(terms) or cost == math.inf:
            return math.inf
        scale = max(abs(cost), 1e-5 * float(self.costs.finest + abs(terms).sum()))
        return abs(cost - self.lower) / (scale or self.costs.unit)

    def _estimate(self) -> float:
        """The absolute gap with reduced costs capped, which shows progress while rounding uses forbidden arcs."""
        rows, columns, flow = self._feasible
        capped = np.minimum(self.costs.of(rows, columns), self.p[rows] + self.q[columns] + self._cap)
        return float(capped @ flow) - self.lower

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


def where_mass(potentials: Array, mass: Array) -> Array:
    """A node without mass constrains nothing."""
    return np.where(mass > 0, potentials, -np.inf)
