import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from stro.optim.line_search import criteria
from stro.optim.line_search.posterior import Posterior


def test_worked_example():
    belief = Posterior([(0.0, 0.0, -1.0), (1.0, -0.4, 0.2)], 0.09, 0.09).joint(1.0)
    expected = (0.344738, 0.549692, 0.072176, 0.094883, -0.015434)
    assert criteria.wolfe_margins(1.0, *belief) == pytest.approx(expected, abs=1e-6)
    assert criteria.wolfe_probability(1.0, *belief) == pytest.approx(0.863020, abs=1e-6)


@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-0.999, 0.999))
def test_bivariate_normal_matches_scipy(h, k, rho):
    expected = stats.multivariate_normal(cov=[[1, rho], [rho, 1]]).cdf([h, k])
    assert criteria.bivariate_normal_cdf(h, k, rho) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("rho", "expected"), [(1, stats.norm.cdf(0.3)), (-1, stats.norm.cdf(0.3) - stats.norm.cdf(-1))]
)
def test_bivariate_normal_at_perfect_correlation(rho, expected):
    assert criteria.bivariate_normal_cdf(0.3, 1.0, rho) == pytest.approx(expected)


@given(st.integers(0, 2**32 - 1))
def test_criteria_match_monte_carlo(seed):
    rng = np.random.default_rng(seed)
    observations = [(0.0, 0.0, -1.0), (1.0, rng.normal(-0.4, 0.4), rng.normal(0, 0.6))]
    t = rng.uniform(0.1, 2.5)
    mean, covariance = Posterior(observations, *rng.uniform(0.01, 1, 2)).joint(t)
    f0, g0, f, g = rng.multivariate_normal(mean, covariance, 100_000).T
    decrease = f <= f0 + 0.05 * t * g0
    curvature = (g >= 0.5 * g0) & (g - 0.5 * g0 <= abs(mean[1]) + 2 * covariance[1][1] ** 0.5)
    assert criteria.wolfe_probability(t, mean, covariance) == pytest.approx((decrease & curvature).mean(), abs=0.007)
    assert criteria.decrease_probability(t, mean, covariance) == pytest.approx(decrease.mean(), abs=0.007)
    improvement = criteria.expected_improvement(-0.3, mean[2], covariance[2][2])
    assert improvement == pytest.approx(np.maximum(-0.3 - f, 0).mean(), abs=0.02)


@pytest.mark.parametrize("variance", [0.0, 1e-14])
@pytest.mark.parametrize("value", [-0.6, -0.051, -0.049, 0.3])
@pytest.mark.parametrize("slope", [-0.51, -0.49, 0.0, 0.49, 0.51])
def test_without_noise_the_probability_is_the_strong_wolfe_test(variance, value, slope):
    belief = Posterior([(0.0, 0.0, -1.0), (1.0, value, slope)], variance, variance).joint(1.0)
    assert criteria.wolfe_probability(1.0, *belief) == pytest.approx(float(value <= -0.05 and abs(slope) <= 0.5))
