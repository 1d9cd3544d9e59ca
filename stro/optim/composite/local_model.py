"""The natural residual F(x) = x − proxₜ(x − t∇f(x)) near one point, and the Newton step for F = 0."""

import numpy as np
from scipy.linalg import LinAlgError

from stro.optim.composite.newton_system import FactoredSystem, IterativeSystem
from stro.optim.composite.problem import Hessian, Indices, Point, Problem, Smooth
from stro.optim.newton import NewtonRule
from stro.optim.proximal import soft_threshold
from stro.optim.result import Array

FEWEST_ENTERING = 60
POWER_ITERATIONS = 3
MOST_SHIFTS = 30
RULE = NewtonRule(initial=0.5, after_good=0.7, after_failure=4.0, smallest=1e-22)


def next_multiplier(multiplier: float, succeeded: bool) -> float:
    """λ in the regularisation λ·|F|, after a Newton step that did or did not help."""
    factor = RULE.after_good if succeeded else RULE.after_failure
    return min(max(multiplier * factor, RULE.smallest), RULE.largest)


def working_set(point: Point, entering_share: float) -> Indices:
    """The support of x, and the zeros that most want to leave zero. Its size follows the support's."""
    support = np.flatnonzero(point.x)
    entering = np.flatnonzero((point.x == 0) & (point.subgradient != 0))
    room = max(FEWEST_ENTERING, int(entering_share * support.size))
    if entering.size > room:
        entering = entering[np.argpartition(-np.abs(point.subgradient[entering]), room)[:room]]
    return np.sort(np.concatenate([support, entering]))


def spectral_norm(hessian: Hessian, start: Array) -> float:
    """An estimate of |H| from below, by power iteration; 1 if H is flat along `start` or is not finite."""
    size = np.linalg.norm(start)
    for _ in range(POWER_ITERATIONS):
        start = hessian @ (start / size)
        size = np.linalg.norm(start)
        if not 0 < size < np.inf:
            return 1.0
    return float(size)


class LocalModel:
    """ψ to second order on the working set of a point. All vectors here have one entry per member of `block`."""

    def __init__(self, problem: Problem, point: Point, batch: Smooth | None = None) -> None:
        self.point, self.block = point, working_set(point, problem.smooth.entering_share)
        self.x, self.gradient, self.weights = point.x[self.block], point.gradient[self.block], point.weights[self.block]
        self.hessian = problem.hessian(point.x, self.block, batch)
        self.lipschitz = spectral_norm(self.hessian, point.subgradient[self.block])

    def proximal_point(self, t: float) -> Array:
        """proxₜ(x − t∇f(x)), which is x − F(x)."""
        return soft_threshold(self.x - t * self.gradient, t * self.weights)

    def expand(self, step: Array) -> Array:
        """The step as a vector over all coordinates."""
        full = np.zeros_like(self.point.x)
        full[self.block] = step
        return full

    def newton_step(self, shift: float) -> Array:
        """The regularised semi-smooth Newton step d, with the shift raised as far as negative curvature demands.

        With s the signs of the proximal point, I = {s ≠ 0} and O the rest,

            d_O = −x_O,    (H_II + shift·I)·d_I = −∇f_I − w_I·s_I − H_IO·d_O.

        That linearisation holds only while x + d has the signs s. So coordinates that cross zero move from I to O,
        and the system is solved again. If no shift helps, the result is the proximal gradient step.
        """
        proximal = self.proximal_point(1 / (self.lipschitz + shift))
        for _ in range(MOST_SHIFTS):
            try:
                return self._step_on_orthant(np.sign(proximal), shift)
            except LinAlgError:
                shift = max(4 * shift, 1e-8 * self.lipschitz)
        return proximal - self.x

    def _step_on_orthant(self, signs: Array, shift: float) -> Array:
        rhs, pinned = -(self.gradient + self.weights * signs), signs == 0
        system = (
            FactoredSystem(self.hessian, shift, rhs)
            if isinstance(self.hessian, np.ndarray)
            else IterativeSystem(self.hessian, shift, rhs, rtol=min(0.1, np.sqrt(self.point.stationarity)))
        )
        while True:
            step = system.solve(pinned, -self.x)
            crossed = (signs * (self.x + step) < 0) & (self.weights > 0)
            if not crossed.any():
                return step
            pinned = pinned | crossed
