"""The two ways to run Newton's method on the residual. Each yields its iterates, and ends when it stalls."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from stro.optim.newton import NewtonRule, SemiSmoothNewton
from stro.optim.result import Array
from stro.optim.semidefinite.blocks import join
from stro.optim.semidefinite.directions import Direction, iterative_direction
from stro.optim.semidefinite.problem import Problem
from stro.optim.semidefinite.splitting import Split, split

_PATIENCE = 20  # Newton steps in which to make twofold progress


def semi_smooth_steps(problem: Problem) -> Iterator[Split]:
    """Newton steps on the residual itself, after a warm start by first-order steps and again whenever they stall."""
    point = split(problem, np.zeros(problem.layout.size), 1.0)

    def direction(at: Split, mu: float) -> Array:
        return iterative_direction(problem, at.spectra, at.residual, mu)

    rounds: list[float] = []
    while _progressing(rounds, 1):
        for _ in range(8):
            point = _first_order_burst(problem, point)
            yield point
        evaluate = partial(split, problem, step=point.step)
        newton = SemiSmoothNewton(evaluate, direction, point.z, NewtonRule(initial=10.0))
        sizes: list[float] = []
        while _progressing(sizes, _PATIENCE):
            newton.step()
            point = newton.point
            sizes.append(float(norm(point.residual)))
            yield point
        rounds.append(min(sizes) / point.step**0.5)


def _first_order_burst(problem: Problem, point: Split) -> Split:
    """Ten over-relaxed Douglas-Rachford steps, then a step length nearer to the one that makes |X| = t|S|."""
    for _ in range(10):
        point = split(problem, point.z - 1.6 * point.residual, point.step)
    balanced = (norm(point.x) + 1e-3) / (norm(point.s) + 1e-3)
    step = float(np.sqrt(point.step * balanced))
    return split(problem, point.x - step * point.s, step)


def _progressing(sizes: list[float], window: int) -> bool:
    return len(sizes) <= window or min(sizes[-window:]) < min(sizes[:-window]) / 2


class _PathPoint(NamedTuple):
    z: Array  # Z, then τ
    residual: Array  # the distance from the path, then τ
    split: Split
    distance: float  # as a fraction of the largest that is allowed


class SmoothedPath:
    """Newton steps in (Z, τ) along F_τ(Z) = (τ/τ0)²·F_τ0(0), from Z = 0 at τ = τ0 to a solution at τ = 0.

    This is the infeasible central path. Smoothing lets the linear model see an eigenvalue change sign before it
    does, which is what defeats the plain iteration on degenerate and badly conditioned problems.
    """

    def __init__(self, problem: Problem, solve: Direction, start: float, width: float) -> None:
        self.problem, self.solve = problem, solve
        self.start = np.append(np.zeros(problem.layout.size), start)
        self.offset = split(problem, self.start[:-1], 1.0, start).residual / start**2
        self.width = width * np.sqrt(problem.layout.order)  # the distance allowed, over τ
        self.shrink = 0.3  # the next step aims at this fraction of τ

    def steps(self) -> Iterator[Split]:
        rule = NewtonRule(initial=1e-6, smallest=1e-6, largest=1e-5)
        newton = SemiSmoothNewton(self._evaluate, self._direction, self.start, rule, self._search)
        taus = [self.start[-1]]
        while taus[-1] > 1e-18 and _progressing(taus, _PATIENCE):
            newton.step()
            taus.append(newton.point.z[-1])
            yield newton.point.split

    def _evaluate(self, z: Array) -> _PathPoint:
        tau = z[-1]
        at = split(self.problem, z[:-1], 1.0, tau)
        error = at.residual - tau**2 * self.offset
        return _PathPoint(z, np.append(error, tau), at, float(norm(error) / (self.width * tau)))

    def _direction(self, point: _PathPoint, mu: float) -> Array:
        tau, spectra = point.z[-1], point.split.spectra
        shrink = self.shrink if point.distance < 0.5 else max(self.shrink, 0.8) if point.distance <= 1 else 1.0
        change = (shrink - 1) * tau
        dx_dtau = join(s.matrix(2 * tau / (s.positive + s.negative)) for s in spectra)
        slope = 2 * self.problem.range_part(dx_dtau) - dx_dtau - 2 * tau * self.offset
        # τ starts far above 1, and the smoothing alone regularises the system while it is large.
        return np.append(self.solve(spectra, point.residual[:-1] + change * slope, min(mu, 1e-8)), change)

    def _search(self, point: _PathPoint, trial: _PathPoint) -> _PathPoint:
        """Halve the step until it ends near the path, or nearer than it began, and adapt the next aim."""
        found = trial
        for _ in range(12):
            if found.distance <= 1 or found.distance * found.z[-1] < point.distance * point.z[-1]:
                break
            found = self._evaluate((point.z + found.z) / 2)
        if found is not trial:
            self.shrink = min(0.7, 2 * self.shrink)
        elif found.distance < 0.25:
            self.shrink = max(0.1, self.shrink / 2)
        return found
