"""Runs one of the methods until it meets the tolerance, stalls or reaches its limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from stro.optim.composite.extra_step import extra_step
from stro.optim.composite.problem import Point, Problem
from stro.optim.composite.quasi_newton import Lbfgs, is_coordinate
from stro.optim.composite.semismooth import newton
from stro.optim.composite.stochastic_newton import stochastic_newton
from stro.optim.composite.trust_region import trust_region
from stro.optim.newton import check_stopping_rule
from stro.optim.result import Array, Result, Status

Method = Literal["newton", "trust_region", "stochastic_newton", "extra_step"]

TOLERANCE, MAX_ITER = 1e-9, 1000
PATIENCE = 50  # iterations without a new best objective or residual
UNBOUNDED_BELOW = -1e20  # times the size of the first objective


def real_array(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype == object:  # as from a table whose columns differ in type
        if strangers := {
            kind for kind in set(map(type, array.flat)) if not issubclass(kind, Real | np.bool_ | Decimal)
        }:
            index, entry = next(item for item in np.ndenumerate(array) if type(item[1]) in strangers)
            raise ValueError(f"{name} must hold real numbers, but {name}{list(index) or ''} is {entry!r}")
    elif array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array.astype(float, copy=False)


def finite_array(name: str, values: ArrayLike) -> Array:
    array = real_array(name, values)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")
    return array


def iterates(problem: Problem, x0: Array, method: Method, lbfgs: Lbfgs, seed: int) -> Iterator[Point]:
    """The start, and then the point after each iteration, without end."""
    rng = np.random.default_rng(seed)
    methods: dict[str, Callable[[Problem, Array], Iterator[Point]]] = {
        "newton": newton,
        "trust_region": trust_region,
        "stochastic_newton": partial(stochastic_newton, rng=rng),
        "extra_step": partial(extra_step, rng=rng, coordinate=is_coordinate(lbfgs)),
    }
    if method not in methods:
        raise ValueError(f"method must be one of {', '.join(methods)}; got {method!r}")
    return methods[method](problem, x0)


@np.errstate(all="ignore")  # a trial point may overflow, and is then rejected
def solve(
    problem: Problem, points: Iterator[Point], measure: Callable[[Point], float], tol: float, max_iter: int
) -> Result[Array]:
    """Follow `points` until `measure` is at most `tol`. An estimate from a batch never decides that."""
    check_stopping_rule(tol, max_iter)
    history: list[float] = []
    lowest = smallest = flattest = np.inf
    status, improved = Status.ITERATION_LIMIT, 0
    for iteration, point in enumerate(points):
        if point.sampled:
            if iteration < max_iter:
                continue
            point = problem.at(point.x)
        if not history:
            floor = UNBOUNDED_BELOW * max(1.0, abs(point.objective))
        history.append(residual := measure(point))
        if point.objective < lowest - point.rounding or residual < smallest or point.stationarity < flattest / 2:
            lowest, smallest, improved = min(lowest, point.objective), min(smallest, residual), iteration
            flattest = min(flattest, point.stationarity)

        if residual <= tol and point.objective < np.inf:
            status = Status.CONVERGED
        elif point.objective < floor:
            status = Status.UNBOUNDED
        elif iteration - improved >= PATIENCE:
            status = Status.STALLED
        elif iteration < max_iter:
            continue
        break
    return Result(
        point.x, point.objective, status, iteration, residual, history=tuple(history), data_passes=problem.data_passes
    )


def joined(legs: list[Result[Array]]) -> Result[Array]:
    """The last of several runs, each from where the one before stopped, with the work of them all."""
    return replace(
        legs[-1],
        iterations=sum(leg.iterations for leg in legs),
        history=tuple(residual for leg in legs for residual in leg.history),
        data_passes=sum(leg.data_passes or 0.0 for leg in legs),
    )
