"""Adaptive regularised semi-smooth Newton for a monotone equation F(z) = 0.

Xiao, Li, Wen and Zhang, J. Sci. Comput. 76 (2018). The caller supplies the residual and the linear solver,
and owns the loop and the stopping test:

    newton = SemiSmoothNewton(evaluate, direction, z0)
    while not good_enough(newton.point):
        newton.step()
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np


class Point(Protocol):
    """An iterate and its residual, both flat vectors, with whatever else the direction solver wants to reuse."""

    @property
    def z(self) -> np.ndarray: ...

    @property
    def residual(self) -> np.ndarray: ...


P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class NewtonRule:
    """When a step is taken, and how λ moves in the regularisation μ = λ‖F‖."""

    initial: float = 0.1  # λ0
    memory: int = 10  # a step must beat the largest of this many accepted residuals
    decrease: float = 0.98  # ... by this factor
    useful_ratio: float = 1e-6  # η1
    good_ratio: float = 0.9  # η2
    after_good: float = 0.5  # γ1
    after_useful: float = 0.8  # γ2
    after_failure: float = 3.0  # γ3
    long_step: float | None = None  # a search that keeps this much of the step's length counts as good
    smallest: float = 1e-12
    largest: float = 1e12


class SemiSmoothNewton(Generic[P]):
    """The iteration, one step at a time.

    `evaluate(z)` returns the point at z, where F = I - T for a nonexpansive T. `direction(point, μ)` returns d
    with (J + μI)d ≈ -F, for a generalised Jacobian J of F at that point.

    A caller that has a merit function can pass `search(point, trial)`, which replaces the residual test and its
    safeguard. It returns `trial` itself to take the Newton step, or else the point to go to instead.
    """

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], P],
        direction: Callable[[P, float], np.ndarray],
        start: np.ndarray,
        rule: NewtonRule | None = None,
        search: Callable[[P, P], P] | None = None,
    ) -> None:
        self.evaluate, self.direction, self.search = evaluate, direction, search
        self.rule = rule or NewtonRule()
        self.multiplier = self.rule.initial  # λ
        self.restart(start)

    def restart(self, z: np.ndarray) -> None:
        """Move to z and forget earlier residuals, keeping λ. Call it whenever F itself changes."""
        self.point = self.evaluate(z)
        self._accepted = deque([_size(self.point)], maxlen=self.rule.memory)

    def step(self) -> bool:
        """Advance `point` by one iteration, and say whether the Newton step itself was taken."""
        rule, size = self.rule, _size(self.point)
        if size == 0:
            return True
        d = self.direction(self.point, self.multiplier * size)
        trial = self.evaluate(self.point.z + d)
        if self.search:
            before, self.point = self.point, self.search(self.point, trial)
            long = rule.long_step and np.linalg.norm(self.point.z - before.z) > rule.long_step * np.linalg.norm(d)
            factor = rule.after_good if long or self.point is trial else rule.after_failure
        else:
            factor = self._judge(trial, d)
        self.multiplier = min(max(self.multiplier * factor, rule.smallest), rule.largest)
        return self.point is trial

    def _judge(self, trial: P, d: np.ndarray) -> float:
        """Move as far as the trial point deserves, and return the factor for λ."""
        rule, before, after = self.rule, _size(self.point), _size(trial)
        ratio = -(trial.residual @ d) / max(d @ d, np.finfo(float).tiny)
        # The residual is tested first: on a linear piece the ratio equals μ, which vanishes near the solution.
        if after <= rule.decrease * max(self._accepted):
            self.point = trial
            self._accepted.append(after)
        elif ratio >= rule.useful_ratio:
            self.point = self._safeguard(trial)

        if ratio >= rule.good_ratio or after <= before / 2:
            return rule.after_good
        return rule.after_useful if ratio >= rule.useful_ratio or after < before else rule.after_failure

    def _safeguard(self, trial: P) -> P:
        """Project z on the hyperplane through the trial point that separates z from the solutions, or take T(z)."""
        here, normal = self.point, trial.residual
        projected = self.evaluate(here.z - (normal @ (here.z - trial.z)) / (normal @ normal) * normal)
        return projected if _size(projected) <= _size(here) else self.evaluate(here.z - here.residual)


def _size(point: Point) -> float:
    return float(np.linalg.norm(point.residual))


def check_stopping_rule(tol: float, max_iter: int) -> None:
    if not 0 < tol < np.inf:
        raise ValueError(f"tol must be positive and finite, not {tol}")
    if not isinstance(max_iter, int | np.integer) or max_iter < 1:
        raise ValueError(f"max_iter must be a whole number of at least 1, not {max_iter!r}")
