"""The "trust_region" method, after Chen, Milzarek and Wen, arXiv 2002.08513."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stro.optim.composite.local_model import RULE, LocalModel, next_multiplier
from stro.optim.composite.problem import Point, Problem
from stro.optim.result import Array

SAFEGUARD_RATIO, ACCEPT_RATIO, EXPAND_RATIO = 1e-4, 0.1, 0.75  # η0, η1, η2
FIRST_RADIUS = 1.0
FIRST_TRUNCATION = 1e-6


def first_kink(x: Array, step: Array) -> float:
    """Γ = min of −xᵢ/sᵢ over xᵢ·sᵢ < 0: the multiple of the step at which a coordinate first reaches zero."""
    closing = x * step < 0
    return float(np.min(-x[closing] / step[closing], initial=np.inf))


def truncate(x: Array, visits: Counter[int]) -> Array:
    """Zero the entries below ε, which halves each time it is used at the same number of zeros. Updates `visits`.

    This keeps the next kink, and so the safeguard's step, from shrinking to nothing. The total change is finite.
    """
    while True:
        nonzeros = int(np.count_nonzero(x))
        small = (x != 0) & (np.abs(x) < FIRST_TRUNCATION * 0.5 ** visits[nonzeros])
        if not small.any():
            return x
        visits[nonzeros] += 1
        x = np.where(small, 0.0, x)


class Subproblem:
    """The model −gᵀs − sᵀBs/2 of the fall in ψ, with g = F/t and B = (I − D)/t + D·H.

    D marks the nonzeros of the proximal point, and t = 1/|H|.
    """

    def __init__(self, model: LocalModel) -> None:
        self.model = model
        proximal = model.proximal_point(1 / model.lipschitz)
        self.active = proximal != 0
        self.g = np.where(self.active, model.gradient + model.weights * np.sign(proximal), model.x * model.lipschitz)

    def curvature(self, s: Array) -> float:
        return float(s @ np.where(self.active, self.model.hessian @ s, self.model.lipschitz * s))

    def predicted(self, s: Array) -> float:
        return -float(self.g @ s) - self.curvature(s) / 2

    def cauchy_step(self, radius: float) -> Array:
        """The best step along −g within the radius."""
        size, curvature = float(np.linalg.norm(self.g)), self.curvature(self.g)
        if size == 0:
            return self.g
        return -self.g * min(radius / size, size**2 / curvature if curvature > 0 else np.inf)

    def step(self, radius: float, multiplier: float) -> tuple[Array, bool]:
        """The Newton step cut to the radius, or the Cauchy step if that promises clearly more.

        The flag says that the Newton step overshot: it lost although it was the longer, so needs more regularisation.
        """
        newton = self.model.newton_step(multiplier * float(np.linalg.norm(self.g)))
        length = float(np.linalg.norm(newton))
        if length > radius:
            newton, length = newton * (radius / length), radius
        cauchy = self.cauchy_step(radius)
        if self.predicted(newton) >= (1 - min(0.5, length)) * self.predicted(cauchy):
            return newton, False
        return cauchy, length > float(np.linalg.norm(cauchy))

    def safeguard_step(self, step: Array, radius: float) -> Array:
        """The step cut at its first kink, or the Cauchy step cut likewise if too little of the promise is left."""
        share = min(1.0, first_kink(self.model.x, step))
        if self.predicted(share * step) < share / 2 * self.predicted(step):
            step = self.cauchy_step(radius)
            share = min(1.0, first_kink(self.model.x, step))
        return share * step

    def attempt(self, problem: Problem, step: Array) -> tuple[Point, float]:
        """The point that the step reaches, and the ratio of the actual to the predicted fall in ψ."""
        here = self.model.point
        trial = problem.at(here.x + self.model.expand(step))
        promised = max(self.predicted(step), 0.0)
        return trial, (here.objective - trial.objective + here.rounding) / (promised + here.rounding)


def trust_region(problem: Problem, x: Array) -> Iterator[Point]:
    point, radius, multiplier = problem.at(x), FIRST_RADIUS, RULE.initial
    visits: Counter[int] = Counter()
    yield point
    subproblem = Subproblem(LocalModel(problem, point))
    while True:
        step, overshot = subproblem.step(radius, multiplier)
        trial, ratio = subproblem.attempt(problem, step)
        multiplier = next_multiplier(multiplier, ratio >= ACCEPT_RATIO and not overshot)
        if ratio < ACCEPT_RATIO:
            cut = subproblem.safeguard_step(step, radius)
            if not np.array_equal(cut, step):
                trial, ratio = subproblem.attempt(problem, cut)

        if ratio < ACCEPT_RATIO:
            radius = max(min(radius, float(np.linalg.norm(step))) / 2, radius / 100)
        elif ratio > EXPAND_RATIO:
            radius *= 2
        if ratio >= SAFEGUARD_RATIO:
            truncated = truncate(trial.x, visits)
            point = trial if truncated is trial.x else problem.at(truncated)
        yield point
        if point is not subproblem.model.point:
            subproblem = Subproblem(LocalModel(problem, point))
