"""The "stochastic_newton" method, after Milzarek, Xiao, Cen, Wen and Ulbrich, arXiv 1803.03466."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Self

import numpy as np

from stro.optim.composite.local_model import LocalModel, next_multiplier
from stro.optim.composite.problem import Indices, Point, Problem, Smooth
from stro.optim.composite.semismooth import newton
from stro.optim.result import Array

FIRST_SHARE, SMALLEST_BATCH, GROWTH = 0.01, 32, 3.0
HESSIAN_SHARE = 0.1
CONTRACTION = 0.85  # η
MOST_INNER_STEPS, INNER_TOLERANCE = 20, 0.01
FIRST_MULTIPLIER = 0.3


@dataclass
class GrowthConditions:
    """With r the residual at the Newton point z, and θ the residual at the last one that passed:

        r ≤ (η + νₖ)·θ + ε¹ₖ        ψ(z) ≤ ψ(x) + β·√(θ·r) + ε²ₖ

    νₖ = k^−1.1, ε¹ₖ = θ₀·νₖ² and ε²ₖ = β·θ₀·νₖ, so ν, √ε¹ and ε² are summable. β = 0.01·θ₀ gives the
    second condition the units of ψ.
    """

    first: float  # θ₀
    last: float  # θ

    def admit(self, k: int, residual: float, rise: float) -> bool:
        """Test a Newton point at iteration k ≥ 1, and remember its residual if it passes."""
        nu, beta = k**-1.1, 0.01 * self.first
        residual_is_bounded = residual <= (CONTRACTION + nu) * self.last + self.first * nu**2
        rise_is_bounded = rise <= beta * (np.sqrt(self.last * residual) + self.first * nu)
        if residual_is_bounded and rise_is_bounded:
            self.last = residual
            return True
        return False


class Quadratic:
    """gᵀd + dᵀ(H + shift·I)d/2 for d = x − x₀: the sampled model of f, on its working set."""

    n_samples, entering_share = 1, 1.0

    def __init__(self, model: LocalModel, shift: float) -> None:
        self.model, self.matrix = model, model.hessian + shift * np.eye(model.x.size)

    def evaluate(self, x: Array) -> tuple[float, Array]:
        d = x - self.model.x
        gradient = self.model.gradient + self.matrix @ d
        return float(d @ (self.model.gradient + gradient)) / 2, gradient

    def hessian(self, x: Array, block: Indices) -> Array:
        return self.matrix[np.ix_(block, block)]

    def batch(self, rows: Indices) -> Self:
        return self


def sampled_step(model: LocalModel, shift: float) -> Array:
    """The Newton step. A formed Hessian allows more steps on the same sample, which read no data."""
    if not isinstance(model.hessian, np.ndarray):
        return model.newton_step(shift)
    for point in islice(newton(Problem(Quadratic(model, shift), model.weights), model.x), MOST_INNER_STEPS):
        if point.stationarity <= INNER_TOLERANCE * model.point.stationarity:
            break
    return point.x - model.x


def stochastic_newton(problem: Problem, x: Array, rng: np.random.Generator) -> Iterator[Point]:
    """The gradient's batch grows to all the data. The Hessian's is drawn apart, and grows when progress is slow.

    A Newton point that fails the growth conditions is still taken if it lowers ψ, since that is all that the
    proximal gradient step in its place would promise.
    """
    n_samples = problem.smooth.n_samples
    size, hessian_size = max(FIRST_SHARE * n_samples, SMALLEST_BATCH), max(HESSIAN_SHARE * n_samples, SMALLEST_BATCH)
    batch, multiplier = problem.draw(size, rng), FIRST_MULTIPLIER
    point = problem.at(x, batch)
    conditions = GrowthConditions(point.stationarity, point.stationarity)
    for k in count(1):
        yield point
        size = min(GROWTH * size, n_samples)
        following = problem.draw(size, rng)
        if not 0 < point.stationarity < np.inf:  # this batch has nothing to say
            point, batch = problem.at(point.x, following), following
            continue

        model = LocalModel(problem, point, problem.draw(min(size, hessian_size), rng))
        shift = multiplier * point.stationarity
        z = point.x + model.expand(sampled_step(model, shift))
        trial = problem.at(z, following)
        compared = problem.at(z, batch) if point.sampled else trial  # on one batch, the noise in ψ cancels
        descended = compared.improves_on(point)
        multiplier = next_multiplier(multiplier, descended)
        if not point.sampled and not (descended and trial.stationarity < point.stationarity / 2):
            hessian_size = min(2 * hessian_size, n_samples)

        if not (conditions.admit(k, trial.stationarity, compared.objective - point.objective) or descended):
            trial = proximal_gradient_point(problem, model, shift, following)
        point, batch = trial, following


def proximal_gradient_point(problem: Problem, model: LocalModel, shift: float, batch: Smooth) -> Point:
    """x − F(x) on the next batch; or x again, if the step length turns out too long."""
    point = model.point
    trial = problem.at(point.x + model.expand(model.proximal_point(1 / (model.lipschitz + shift)) - model.x), batch)
    if point.sampled:
        return trial if trial.objective < np.inf else problem.at(point.x, batch)
    return trial if trial.improves_on(point) else point
