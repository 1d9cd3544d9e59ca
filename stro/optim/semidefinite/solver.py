"""Semidefinite programs: the choice of iteration, and when to stop."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stro.optim.newton import check_stopping_rule
from stro.optim.result import Array, Result, Status
from stro.optim.semidefinite.directions import DirectSolver, iterative_direction
from stro.optim.semidefinite.iterations import SmoothedPath, semi_smooth_steps
from stro.optim.semidefinite.problem import Problem
from stro.optim.semidefinite.splitting import Split

_DIRECT_ENTRIES = 50_000_000  # the most numbers that a direct solver may hold: 400 MB


def sdp(C: Any, constraints: Iterable[Any], b: ArrayLike, *, tol: float = 1e-6, max_iter: int = 500) -> Result[Any]:
    """Minimise ⟨C, X⟩ subject to ⟨constraints[i], X⟩ = b[i], over positive semidefinite X.

    C is a symmetric matrix, dense or sparse, or a list of the blocks of a block-diagonal one, in which a vector
    stands for a diagonal block. Each constraint has the form of C, and so does the result's `x`, but dense.

    `dual` is y, with C − Σ y[i]·constraints[i] positive semidefinite. `residual` is the largest of the relative
    primal residual, dual residual and duality gap. Short of convergence, the result holds the best iterate.
    """
    check_stopping_rule(tol, max_iter)
    problem = Problem(C, constraints, b)
    history: list[float] = []

    def result(x: Array, y: Array, status: Status, residual: float) -> Result[Any]:
        X, dual, objective = problem.in_user_units(x, y)
        objective = {Status.INFEASIBLE: math.inf, Status.UNBOUNDED: -math.inf}.get(status, objective)
        return Result(X, objective, status, len(history), residual, dual, tuple(history))

    x, y, least = np.zeros_like(problem.c), np.zeros_like(problem.b), math.inf
    if problem.is_contradictory():
        return result(x, y, Status.INFEASIBLE, least)
    for point in islice(_iterates(problem), max_iter):
        history.append(error := problem.error(point.x, point.y, point.residual / point.step))
        if error <= tol:
            return result(point.x, point.y, Status.CONVERGED, error)
        if problem.proves_infeasible(point.y, point.s):
            return result(point.x, point.y, Status.INFEASIBLE, error)
        if problem.proves_unbounded(point.x):
            return result(point.x, point.y, Status.UNBOUNDED, error)
        if error < least:
            x, y, least = point.x, point.y, error
    return result(x, y, Status.ITERATION_LIMIT if len(history) == max_iter else Status.STALLED, least)


def _iterates(problem: Problem) -> Iterator[Split]:
    """The iteration that suits the problem's shape and, if it stalls, the other one."""
    m, stacks = len(problem.b), problem.layout.stacks
    eigen_work = sum((span.stop - span.start) * order for span, order in stacks)
    # A direct solve is worth a few hundred products of conjugate gradients, and small ones cost next to nothing.
    few_constraints = m**2 * problem.layout.size <= 1000 * eigen_work + 3000 * problem.rows.nnz + 2e8
    smoothed, plain = _smoothed_steps(problem), semi_smooth_steps(problem)
    return chain(smoothed, plain) if few_constraints else chain(plain, smoothed)


def _smoothed_steps(problem: Problem) -> Iterator[Split]:
    m = len(problem.b)
    if m * (problem.layout.size / 2 + 3 * m) > _DIRECT_ENTRIES:
        yield from SmoothedPath(problem, partial(iterative_direction, problem), start=1.0, width=2.0).steps()
        return
    solve = DirectSolver(problem).direction
    # The second path is slower, and reaches solutions that are much larger than the data.
    for start, width in (100.0, 2.0), (1e5, 0.5):
        yield from SmoothedPath(problem, solve, start, width).steps()
