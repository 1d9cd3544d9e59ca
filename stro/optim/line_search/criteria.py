"""How a step is judged under a Gaussian belief: the Wolfe probability and the expected improvement."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special.cython_special import owens_t

DECREASE = 0.05  # c1
CURVATURE = 0.5  # c2


def normal_cdf(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2


def bivariate_normal_cdf(h: float, k: float, correlation: float) -> float:
    """P(X ≤ h, Y ≤ k) for standard normals of the given correlation, in closed form through Owen's T function."""
    rho = min(max(correlation, -1 + 1e-15), 1 - 1e-15)
    h, k = h or 1e-100, k or 1e-100  # the formula divides by both, and is continuous at 0
    spread = math.sqrt(1 - rho * rho)
    wedges = owens_t(h, (k / h - rho) / spread) + owens_t(k, (h / k - rho) / spread)
    return (normal_cdf(h) + normal_cdf(k) - ((h < 0) != (k < 0))) / 2 - wedges


def standard_deviation(variance: float) -> float:
    """Never zero, so that a certain quantity is the limit of an uncertain one and needs no case of its own."""
    return math.sqrt(max(variance, 1e-60))


class Margins(NamedTuple):
    """The joint Gaussian of a = f(0) + c1 t f'(0) − f(t) and b = f'(t) − c2 f'(0)."""

    a: float
    b: float
    a_var: float
    b_var: float
    cross: float


def wolfe_margins(t: float, mean: list[float], covariance: list[list[float]]) -> Margins:
    """`mean` (4,) and `covariance` (4, 4) describe (f(0), f'(0), f(t), f'(t))."""

    def margins(x: Sequence[float]) -> tuple[float, float]:
        return x[0] + DECREASE * t * x[1] - x[2], x[3] - CURVATURE * x[1]

    with_a, with_b = zip(*map(margins, covariance), strict=True)
    a_var, cross = margins(with_a)
    return Margins(*margins(mean), a_var, margins(with_b)[1], cross)


def wolfe_probability(t: float, mean: list[float], covariance: list[list[float]]) -> float:
    """P(a ≥ 0, 0 ≤ b ≤ 2 c2 (|E f'(0)| + 2 sd f'(0))): the strong Wolfe conditions, in the terms of `wolfe_margins`."""
    a, b, a_var, b_var, cross = wolfe_margins(t, mean, covariance)
    b_max = 2 * CURVATURE * (abs(mean[1]) + 2 * standard_deviation(covariance[1][1]))
    a_sd, b_sd = standard_deviation(a_var), standard_deviation(b_var)
    correlation = cross / (a_sd * b_sd)
    weak = bivariate_normal_cdf(a / a_sd, b / b_sd, correlation)
    return max(weak - bivariate_normal_cdf(a / a_sd, (b - b_max) / b_sd, correlation), 0.0)


def decrease_probability(t: float, mean: list[float], covariance: list[list[float]]) -> float:
    """P(a ≥ 0): the sufficient-decrease condition alone, in the terms of `wolfe_margins`."""
    margins = wolfe_margins(t, mean, covariance)
    return normal_cdf(margins.a / standard_deviation(margins.a_var))


def expected_improvement(best: float, mean: float, variance: float) -> float:
    """E max(0, best − f) for f ~ N(mean, variance)."""
    sd = standard_deviation(variance)
    z = (best - mean) / sd
    return sd * (z * normal_cdf(z) + math.exp(-z * z / 2) / math.sqrt(2 * math.pi))
