import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stro.optim.line_search.posterior import Posterior, kernel

seeds = st.integers(0, 2**32 - 1)


def random_observations(rng):
    knots = np.cumsum([0.0, *rng.uniform(0.1, 2, rng.integers(1, 7))])
    return [(float(t), rng.normal(), rng.normal()) for t in knots]


def gram(left, right):
    return np.block([[np.array(kernel(a, b)) for b in right] for a in left])


@given(seeds)
def test_kernel_entries_are_derivatives_of_the_value_covariance(seed):
    a, b = np.random.default_rng(seed).uniform(0, 5, 2)
    h = 1e-5
    (value, by_b), (by_a, by_both) = kernel(a, b)
    low = min(a, b) + 10
    assert value == pytest.approx(low**3 / 3 + abs(a - b) * low**2 / 2)
    assert by_a == pytest.approx((kernel(a + h, b)[0][0] - kernel(a - h, b)[0][0]) / (2 * h))
    assert by_b == pytest.approx((kernel(a, b + h)[0][0] - kernel(a, b - h)[0][0]) / (2 * h))
    assert by_both == pytest.approx((kernel(a + h, b)[0][1] - kernel(a - h, b)[0][1]) / (2 * h))


@given(seeds)
def test_belief_matches_textbook_regression_at_between_and_beyond_the_knots(seed):
    rng = np.random.default_rng(seed)
    observations = random_observations(rng)
    knots, data = np.array(observations)[:, 0], np.array(observations)[:, 1:].ravel()
    noise = 10 ** rng.uniform(-3, 3, 2)
    posterior = Posterior(observations[::-1], *noise)
    for t in [*knots, *rng.uniform(0, knots[-1], 3), knots[-1] + 1.5]:
        cross = gram([0, t], knots)
        gain = np.linalg.solve(gram(knots, knots) + np.diag(np.tile(noise, len(knots))), cross.T).T
        mean, covariance = posterior.joint(t)
        np.testing.assert_allclose(mean, gain @ data, atol=1e-6)
        np.testing.assert_allclose(covariance, gram([0, t], [0, t]) - gain @ cross.T, atol=1e-6)


@given(seeds)
def test_minima_are_those_of_the_mean_on_a_grid(seed):
    posterior = Posterior(random_observations(np.random.default_rng(seed)), 0.01, 0.01)
    grid = np.linspace(0, posterior.knots[-1], 600)
    slopes = np.array([posterior.joint(t)[0][3] for t in grid])
    np.testing.assert_allclose(posterior.minima(), grid[1:][(slopes[:-1] < 0) & (slopes[1:] > 0)], atol=grid[1])


def test_noiseless_data_stay_exact_at_close_knots():
    posterior = Posterior([(t, (t - 3e-7) ** 2, 2 * (t - 3e-7)) for t in (0.0, 1e-6, 1.0)], 0.0, 0.0)
    assert posterior.minima() == [pytest.approx(3e-7)]
