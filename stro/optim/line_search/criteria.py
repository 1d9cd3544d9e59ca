"""How a step is judged under a Gaussian belief: the Wolfe probability and the expected improvement."""

import math

import numpy as np
from scipy.special import owens_t

DECREASE = 0.05  # c1
CURVATURE = 0.5  # c2


def normal_cdf(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2


def bivariate_normal_cdf(h: float, k: float, correlation: float) -> float:
    """P(X ≤ h, Y ≤ k) for standard normals of the given correlation, in closed form through Owen's T function."""
    rho = min(max(correlation, -1 + 1e-15), 1 - 1e-15)
    h, k = h or 1e-100, k or 1e-100  # the formula divides by both, and is continuous at 0
    spread = math.sqrt(1 - rho * rho)
    wedges = float(owens_t(h, (k / h - rho) / spread) + owens_t(k, (h / k - rho) / spread))
    return (normal_cdf(h) + normal_cdf(k) - ((h < 0) != (k < 0))) / 2 - wedges


def standard_deviation(variance: float) -> float:
    """Never zero, so that a certain quantity is the limit of an uncertain one and needs no case of its own."""
    return math.sqrt(max(variance, 1e-60))


def wolfe_margins(t: float, mean: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean (2,) and covariance (2, 2) of a = f(0) + c1 t f'(0) − f(t) and b = f'(t) − c2 f'(0).

    `mean` (4,) and `covariance` (4, 4) describe (f(0), f'(0), f(t), f'(t)).
    """
    margins = np.array([[1.0, DECREASE * t, -1.0, 0.0], [0.0, -CURVATURE, 0.0, 1.0]])
    return margins @ mean, margins @ covariance @ margins.T


def wolfe_probability(t: float, mean: np.ndarray, covariance: np.ndarray) -> float:
    """P(a ≥ 0, 0 ≤ b ≤ 2 c2 (|E f'(0)| + 2 sd f'(0))): the strong Wolfe conditions, in the terms of `wolfe_margins`."""
    (a, b), ((a_var, cross), (_, b_var)) = (moment.tolist() for moment in wolfe_margins(t, mean, covariance))
    b_max = 2 * CURVATURE * (abs(float(mean[1])) + 2 * standard_deviation(covariance[1, 1]))
    a_sd, b_sd = standard_deviation(a_var), standard_deviation(b_var)
    correlation = cross / (a_sd * b_sd)
    weak = bivariate_normal_cdf(a / a_sd, b / b_sd, correlation)
    return max(weak - bivariate_normal_cdf(a / a_sd, (b - b_max) / b_sd, correlation), 0.0)


def decrease_probability(t: float, mean: np.ndarray, covariance: np.ndarray) -> float:
    """P(a ≥ 0): the sufficient-decrease condition alone, in the terms of `wolfe_margins`."""
    margin_mean, margin_covariance = wolfe_margins(t, mean, covariance)
    return normal_cdf(float(margin_mean[0]) / standard_deviation(margin_covariance[0, 0]))


def expected_improvement(best: float, mean: float, variance: float) -> float:
    """E max(0, best − f) for f ~ N(mean, variance)."""
    sd = standard_deviation(variance)
    z = (best - mean) / sd
    return sd * (z * normal_cdf(z) + math.exp(-z * z / 2) / math.sqrt(2 * math.pi))
