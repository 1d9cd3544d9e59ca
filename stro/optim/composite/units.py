"""Solving for a function whose units are unknown: a stopping test that finds them out, and restarts in better ones."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from stro.optim.composite.problem import Indices, Point, Problem, Product, Smooth
from stro.optim.composite.quasi_newton import Lbfgs
from stro.optim.composite.solve import Method, iterates, joined, solve
from stro.optim.newton import check_stopping_rule
from stro.optim.result import Array, Result, Status

NUDGE = 1e-6  # the relative change of x by which the gradient is probed
FIRST_LEG = 200  # iterations before the units are reconsidered
SWEEPS = 12


@dataclass(frozen=True)
class Rescaled:
    """z ↦ f(units·z)/height."""

    smooth: Smooth
    units: Array
    height: float

    @property
    def n_samples(self) -> int:
        return self.smooth.n_samples

    @property
    def entering_share(self) -> float:
        return self.smooth.entering_share

    def evaluate(self, x: Array) -> tuple[float, Array]:
        value, gradient = self.smooth.evaluate(self.units * x)
        return value / self.height, gradient * self.units / self.height

    def hessian(self, x: Array, block: Indices) -> Product:
        hessian, units = self.smooth.hessian(self.units * x, block), self.units[block]
        product = hessian if callable(hessian) else hessian.dot
        return lambda v: units * product(units * v) / self.height

    def batch(self, rows: Indices) -> Self:
        return replace(self, smooth=self.smooth.batch(rows))


def solve_in_any_units(
    problem: Problem, x0: Array, method: Method, lbfgs: Lbfgs, seed: int, tol: float, max_iter: int
) -> Result[Array]:
    """Solve in the user's units and, while that stalls or drags, go on in units fitted to the curvature."""
    check_stopping_rule(tol, max_iter)
    rng = np.random.default_rng(seed)
    x, units, height = x0, np.ones_like(x0), 1.0
    legs: list[Result[Array]] = []
    while True:
        scaled = Problem(Rescaled(problem.smooth, units, height), problem.weights * units / height)
        measure = partial(_residual, scaled, NUDGE * abs(x0) / units, units / height, rng)
        left = max_iter - sum(leg.iterations for leg in legs)
        points = iterates(scaled, x / units, method, lbfgs, seed)
        leg = solve(scaled, points, measure, tol, min(left, FIRST_LEG * 2 ** len(legs)))
        x = leg.x * units
        legs.append(replace(leg, x=x, objective=leg.objective * height))
        problem.data_passes += scaled.data_passes
        if status := _verdict(legs, out_of_iterations=leg.iterations == left):
            break
        units, height = _fitted_units(problem, problem.at(x), rng)
    return replace(joined(legs), status=status, data_passes=problem.data_passes)


def _verdict(legs: list[Result[Array]], out_of_iterations: bool) -> Status | None:
    """None to go on. A long fall is believed only if new units find no bottom either."""
    last, earlier = legs[-1], legs[:-1]
    if last.converged or (out_of_iterations and not earlier):
        return last.status
    if earlier and earlier[-1].status is Status.UNBOUNDED:
        return Status.UNBOUNDED
    no_better = earlier and last.residual >= min(leg.residual for leg in earlier) / 2
    return last.status if out_of_iterations or (last.status is Status.STALLED and no_better) else None


def _response(problem: Problem, point: Point, sizes: Array, rng: np.random.Generator) -> Array:
    """About |H|·sizes, from the change in the gradient along a random direction. It is 0 where that is not finite."""
    nudged = problem.at(point.x + NUDGE * sizes * rng.uniform(-1, 1, sizes.size))
    return np.nan_to_num(abs(nudged.gradient - point.gradient) / NUDGE, posinf=0.0)


def _residual(problem: Problem, least_size: Array, user_unit: Array, rng: np.random.Generator, point: Point) -> float:
    """The norm of the shortest subgradient, with each entry over a unit of its own.

    That is its weight, plus what it would change by if x changed by its own size. For an entry in large units the
    test is stricter: it is in the user's own unit, as far as rounding allows.
    """
    own = point.weights + _response(problem, point, abs(point.x) + least_size, rng)
    unit = np.clip(user_unit, 1e-5 * own, own)
    return float(np.linalg.norm(np.where(point.subgradient == 0, 0.0, point.subgradient / unit)))


@np.errstate(all="ignore")
def _fitted_units(problem: Problem, point: Point, rng: np.random.Generator) -> tuple[Array, float]:
    """Units for x and f in which each row of the Hessian has a size near 1, by Ruiz's iteration on random probes."""
    height = max(abs(point.objective), float(abs(point.subgradient) @ abs(point.x))) or 1.0
    units = sizes = np.where(point.x == 0, 1.0, abs(point.x))
    for _ in range(SWEEPS):
        rows = units * np.mean([_response(problem, point, units, rng) for _ in range(3)], axis=0) / height
        units = units / np.sqrt(np.where(rows > 0, rows, 1e-6))  # a nudge that changes nothing was too small
    return np.where(rows > 0, units, sizes), height
