"""`converged` must mean the optimum, whatever the units and the conditioning of the data."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.special import expit

from stro.optim import l1_logistic, lasso, minimize

seeded = pytest.mark.parametrize("seed", range(4))
every_form = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])


def magnitudes(rng, *shape):
    return 10 ** rng.uniform(-12, 12, shape)


def least_squares(A, y):
    """The least loss, by a QR factorisation."""
    Q = np.linalg.qr(A).Q
    return np.mean((y - Q @ (Q.T @ y)) ** 2) / 2


def vandermonde(columns):
    t = np.linspace(0, 1, 200)
    return np.vander(t, columns), np.sin(12 * t)


@every_form
@pytest.mark.parametrize("method", ["newton", "trust_region", "stochastic_newton", "extra_step"])
@pytest.mark.parametrize("columns", [8, 12, 15])
def test_weight_zero_fits_a_polynomial_as_least_squares_does(form, method, columns):
    A, y = vandermonde(columns)
    result = lasso(form(A), y, 0, method)
    assert result.converged
    assert np.mean((A @ result.x - y) ** 2) / 2 == pytest.approx(least_squares(A, y), rel=1e-4, abs=0)


@pytest.mark.parametrize("weight", [1e-9, 1e-14, 1e-20, 1e-30])
def test_the_residual_bounds_the_error_when_the_weight_is_tiny(weight):
    A, y = vandermonde(12)
    result = lasso(A, y, weight, max_iter=100)
    rival = least_squares(A, y) + weight * abs(np.linalg.lstsq(A, y)[0]).sum()
    assert 1 - rival / result.objective <= result.residual + 1e-6


@seeded
@every_form
def test_weight_zero_with_columns_and_targets_of_any_size(seed, form):
    rng = np.random.default_rng(seed)
    A, y, columns, unit = rng.normal(size=(40, 6)), rng.normal(size=40), magnitudes(rng, 6), magnitudes(rng)
    result = lasso(form(A * columns), y * unit, 0)
    assert result.converged
    np.testing.assert_allclose(result.x * columns / unit, np.linalg.lstsq(A, y)[0], atol=1e-5)
    assert result.objective == pytest.approx(unit**2 * least_squares(A, y), rel=1e-9, abs=0)


@seeded
def test_weight_zero_with_rows_of_any_size(seed):
    """Rows that come in pairs with opposite errors leave the optimum where it was planted."""
    rng = np.random.default_rng(seed)
    A, x, rows = rng.normal(size=(20, 4)), rng.normal(size=4), np.tile(magnitudes(rng, 20), 2)
    result = lasso(np.vstack([A, A]) * rows[:, None], np.r_[A @ x + 1, A @ x - 1] * rows, 0)
    assert result.converged
    assert result.objective == pytest.approx(np.mean(rows**2) / 2, rel=2e-9, abs=0)


@seeded
@every_form
def test_orthogonal_columns_of_any_size_give_the_closed_form(seed, form):
    rng = np.random.default_rng(seed)
    Q, columns, unit = np.linalg.qr(rng.normal(size=(36, 8))).Q * 6, magnitudes(rng, 8), magnitudes(rng)
    A, y, weight = Q * columns, unit * rng.normal(size=36), 0.05 * unit * rng.choice(columns)
    pull = A.T @ y / 36
    x = np.sign(pull) * (abs(pull) - weight).clip(min=0) / columns**2
    result = lasso(form(A), y, weight)
    assert result.converged
    assert result.objective == pytest.approx(np.mean((A @ x - y) ** 2) / 2 + weight * abs(x).sum(), rel=2e-9, abs=0)


@seeded
def test_logistic_columns_of_any_size_each_meet_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    A, y, columns = rng.normal(size=(80, 6)), rng.choice([-1.0, 1.0], 80), magnitudes(rng, 6)
    result = l1_logistic(A * columns, y, 0.01)
    assert result.converged
    gradient, weights = -A.T @ (y * expit(-y * (A @ (columns * result.x)))) / 80, 0.01 / columns
    assert (abs(gradient + weights * np.sign(result.x)) <= 1e-4 + weights * (result.x == 0)).all()


@seeded
@pytest.mark.parametrize("spread", [0, 1], ids=["one unit", "a unit each"])
def test_minimize_finds_the_closed_form_in_any_units(seed, spread):
    rng = np.random.default_rng(seed)
    centre, height = rng.normal(size=4), float(magnitudes(rng))
    units = magnitudes(rng, 4) if spread else np.full(4, magnitudes(rng))

    def bowl(x):
        return height * ((x / torch.from_numpy(units) - torch.from_numpy(centre)) ** 2).sum() / 2

    result = minimize(bowl, np.zeros(4), 0.3 * height / units)
    assert result.converged
    np.testing.assert_allclose(result.x / units, np.sign(centre) * (abs(centre) - 0.3).clip(min=0), atol=1e-7)
