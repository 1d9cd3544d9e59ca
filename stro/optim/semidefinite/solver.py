"""Semidefinite programs: the choice of units and of iteration, and when to stop."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stro.optim.newton import check_stopping_rule
from stro.optim.result import Array, Result, Status
from stro.optim.semidefinite.checks import Checks
from stro.optim.semidefinite.directions import DirectSolver, iterative_direction
from stro.optim.semidefinite.iterations import SmoothedPath, semi_smooth_steps
from stro.optim.semidefinite.problem import Problem
from stro.optim.semidefinite.scaling import Data, NaturalUnits
from stro.optim.semidefinite.splitting import Split

_DIRECT_ENTRIES = 50_000_000  # the most numbers that a direct solver may hold: 400 MB
_SWEEPS = 20
_ALIKE = 1e5  # the spread between two sets of units up to which they are much the same


def sdp(C: Any, constraints: Iterable[Any], b: ArrayLike, *, tol: float = 1e-6, max_iter: int = 500) -> Result[Any]:
    """Minimise ⟨C, X⟩ subject to ⟨constraints[i], X⟩ = b[i], over positive semidefinite X.

    C is a symmetric matrix, dense or sparse, or a list of the blocks of a block-diagonal one, in which a vector
    stands for a diagonal block. Each constraint has the form of C, and so does the result's `x`, but dense.

    `dual` is y, with C − Σ y[i]·constraints[i] positive semidefinite. `residual` is the largest relative error
    in any one constraint, in any entry of the dual equation, and in the duality gap. Short of convergence, the
    result holds the best iterate.
    """
    check_stopping_rule(tol, max_iter)
    data = Data.checked(C, constraints, b)
    result = _Search(data).solve(tol, max_iter)
    if result.status is Status.UNBOUNDED:  # a ray of falling cost means nothing if no X is feasible
        feasibility = _Search(Data(data.layout, 0 * data.c, data.rows, data.b)).solve(tol, max_iter)
        if feasibility.status is Status.INFEASIBLE:
            return replace(feasibility, iterations=result.iterations, history=result.history)
    return result


class _Search:
    """Tries one set of units and one iteration after another, and keeps the best point in the user's units."""

    def __init__(self, data: Data) -> None:
        self.data, self.natural = data, NaturalUnits(data)
        self.checks = Checks(data, self.natural)
        self.x, self.y, self.least = np.zeros_like(data.c), np.zeros_like(data.b), math.inf
        self.latest = self.x, self.y
        self.history: list[float] = []

    def solve(self, tol: float, max_iter: int) -> Result[Any]:
        status = Status.STALLED
        for problem, points in self._attempts():
            if found := self._follow(problem, points, tol, max_iter):
                status = found
                break
        objective = {Status.INFEASIBLE: math.inf, Status.UNBOUNDED: -math.inf}.get(status, float(self.data.c @ self.x))
        X = self.data.layout.matrix(self.x)
        return Result(X, objective, status, len(self.history), self.least, self.y, tuple(self.history))

    def _follow(self, problem: Problem, points: Iterator[Split], tol: float, max_iter: int) -> Status | None:
        """The final status, or None if the iteration stalls."""
        if problem.is_contradictory(self.checks):
            return Status.INFEASIBLE
        for point in islice(points, max_iter - len(self.history)):
            x, y, dual_residual = problem.in_user_units(point.x, point.y, point.residual / point.step)
            self.history.append(error := self.checks.error(x, y, dual_residual))
            self.latest = x, y
            if error < self.least:
                self.x, self.y, self.least = x, y, error
            if error <= tol:
                return Status.CONVERGED
            if problem.proves_infeasible(self.checks, point.y, point.s):
                return Status.INFEASIBLE
            if problem.proves_unbounded(self.checks, point.x):
                return Status.UNBOUNDED
        return Status.ITERATION_LIMIT if len(self.history) == max_iter else None

    def _attempts(self) -> Iterator[tuple[Problem, Iterator[Split]]]:
        """The best iteration in each set of units, and then the others."""
        later = []
        for problem in self._scalings():
            first, *others = _iterations(problem)
            yield problem, first
            later += [(problem, points) for points in others]
        yield from later

    def _scalings(self) -> Iterator[Problem]:
        """The problem with even constraints, in its natural units, and in those of the point where it stalled."""
        data, natural = self.data, self.natural
        plain = Problem(data, np.ones(data.layout.order), _SWEEPS)
        # A few stray entries, such as rounding errors, pull the natural units off but leave them no more even.
        natural_first = natural.unevenness(plain.d) > 2 * natural.unevenness(natural.d) + 4
        if natural_first:
            yield Problem(data, natural.d, 0)
        yield plain
        tried = [plain.d, natural.d] if natural_first else [plain.d]
        fits = self._fitted_units, self._balanced_units, self._balanced_units, self._fitted_units
        for d in chain((fit(*self.latest) for fit in fits), [natural.d]):
            if all(np.ptp(2 * np.log(d / other)) > np.log(_ALIKE) for other in tried):
                tried.append(d)
                yield Problem(data, d, 0)

    def _fitted_units(self, x: Array, y: Array) -> Array:
        """The units nearest to the natural ones in which no diagonal entry of X or S is far above the objective's."""
        data = self.data
        slack = abs(data.c - y @ data.rows)[data.diagonal]
        with np.errstate(divide="ignore"):
            largest = (abs(data.c @ x) + self.checks.cost_floor) / slack
        return np.sqrt(np.maximum(np.minimum(self.natural.d**2, largest), x[data.diagonal]))

    def _balanced_units(self, x: Array, y: Array) -> Array:
        """The units in which each diagonal entry of X is as large as the terms of S there, so they share the digits."""
        data = self.data
        primal, terms = x[data.diagonal], (abs(data.c) + abs(y) @ self.checks.sizes)[data.diagonal]
        known, d = (primal > 0) & (terms > 0), self.natural.d.copy()
        d[known] = (primal[known] / terms[known] * (abs(data.c @ x) + self.checks.cost_floor)) ** 0.25
        return d


def _iterations(problem: Problem) -> list[Iterator[Split]]:
    """The iteration that suits the problem's shape, and then those to turn to if it stalls."""
    m, stacks = len(problem.b), problem.layout.stacks
    eigen_work = sum((span.stop - span.start) * order for span, order in stacks)
    # A direct solve is worth a few hundred products of conjugate gradients, and small ones cost next to nothing.
    few_constraints = m**2 * problem.layout.size <= 1000 * eigen_work + 3000 * problem.rows.nnz + 2e8
    # The second path is slower, and reaches solutions that are much larger than the data.
    direct = m * (problem.layout.size / 2 + 3 * m) <= _DIRECT_ENTRIES
    paths = [(100.0, 2.0), (1e5, 0.5)] if direct else [(1.0, 2.0)]
    smoothed, plain = [_smoothed_steps(problem, direct, *path) for path in paths], semi_smooth_steps(problem)
    return [*smoothed, plain] if few_constraints else [plain, *smoothed]


def _smoothed_steps(problem: Problem, direct: bool, start: float, width: float) -> Iterator[Split]:
    solve = DirectSolver(problem).direction if direct else partial(iterative_direction, problem)
    yield from SmoothedPath(problem, solve, start, width).steps()
