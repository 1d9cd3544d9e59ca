"""The natural residual F(x) = x − proxₜ(x − t∇f(x)) near one point, and the Newton step for F = 0."""

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from stro.optim.composite.problem import Hessian, Indices, Point, Problem, Smooth
from stro.optim.newton import NewtonRule
from stro.optim.proximal import soft_threshold
from stro.optim.result import Array

FEWEST_ENTERING = 50
ENTERING_SHARE = 0.5
POWER_ITERATIONS = 3
MOST_CG_ITERATIONS = 500
MOST_SOLVES = 100
RULE = NewtonRule(initial=1.0, after_good=0.7, after_failure=4.0, smallest=1e-22)


def next_multiplier(multiplier: float, succeeded: bool) -> float:
    """λ in the regularisation λ·|F|, after a Newton step that did or did not help."""
    factor = RULE.after_good if succeeded else RULE.after_failure
    return min(max(multiplier * factor, RULE.smallest), RULE.largest)


def working_set(point: Point) -> Indices:
    """The support of x, and the zeros that most want to leave zero. Its size follows the support's."""
    support = np.flatnonzero(point.x)
    entering = np.flatnonzero((point.x == 0) & (point.subgradient != 0))
    room = max(FEWEST_ENTERING, int(ENTERING_SHARE * support.size))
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


def solve_shifted(hessian: Hessian, free: Indices, shift: float, rhs: Array, guess: Array, rtol: float) -> Array:
    """Solve (H[free, free] + shift·I)·d = rhs, or raise LinAlgError on meeting curvature that is not positive.

    A formed H is factorised. Otherwise conjugate gradients run from `guess` to the relative tolerance `rtol`.
    """
    if isinstance(hessian, np.ndarray):
        matrix = hessian.take(free, axis=0).take(free, axis=1)
        matrix.flat[:: free.size + 1] += shift
        factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return cho_solve(factor, rhs, check_finite=False)

    padded = np.zeros(hessian.shape[0])

    def product(v: Array) -> Array:
        padded[free] = v
        result = hessian.matvec(padded)[free] + shift * v
        if not v @ result > 0:
            raise LinAlgError
        return result

    operator = LinearOperator((free.size, free.size), product, dtype=float)
    return cg(operator, rhs, x0=guess, rtol=rtol, maxiter=MOST_CG_ITERATIONS)[0]


class LocalModel:
    """ψ to second order on the working set of a point. All vectors here have one entry per member of `block`."""

    def __init__(self, problem: Problem, point: Point, batch: Smooth | None = None) -> None:
        self.point, self.block = point, working_set(point)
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
        signs = np.sign(proximal)
        slope = self.gradient + self.weights * signs
        rtol = min(0.1, np.sqrt(self.point.stationarity))
        solution = np.zeros_like(self.x)
        for _ in range(MOST_SOLVES):
            free = np.flatnonzero(signs)
            step = np.where(signs == 0, -self.x, 0.0)
            if free.size == 0:
                return step
            rhs = -(slope + self.hessian @ step if step.any() else slope)[free]
            try:
                step[free] = solve_shifted(self.hessian, free, shift, rhs, solution[free], rtol)
            except LinAlgError:
                shift = max(4 * shift, 1e-8 * self.lipschitz)
                continue
            crossed = (signs * (self.x + step) < 0) & (self.weights > 0)
            if not crossed.any():
                return step
            signs[crossed], solution = 0, step
        return proximal - self.x
