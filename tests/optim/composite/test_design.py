"""Intercepts, and tables as input."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression

from stro.optim import l1_logistic, lasso

every_method = pytest.mark.parametrize("method", ["newton", "trust_region", "stochastic_newton", "extra_step"])
every_form = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
seeded = pytest.mark.parametrize("seed", range(2))


def offset_data(seed):
    """Columns with means of their own, every other one mostly zeros."""
    rng = np.random.default_rng(seed)
    A = (rng.normal(size=(120, 8)) + rng.normal(size=8)) * (rng.random((120, 8)) < np.tile([1, 0.3], 4))
    return A, 5 + 2 * A[:, 0] - A[:, 1] + rng.normal(size=120)


def labels(y):
    return np.where(y > np.quantile(y, 0.3), 1.0, -1.0)


def assert_same_fit(result, reference):
    assert result.converged
    np.testing.assert_allclose(result.x, reference.coef_.ravel(), atol=2e-4)
    assert result.intercept == pytest.approx(np.ravel(reference.intercept_)[0], abs=5e-4)


@seeded
@every_form
@every_method
@pytest.mark.parametrize("weight", [0, 0.1])
def test_the_lasso_agrees_with_scikit_learn(seed, form, method, weight):
    A, y = offset_data(seed)
    reference = (Lasso(weight, tol=1e-12) if weight else LinearRegression()).fit(A, y)
    result = lasso(form(A), y, weight, method, intercept=True)
    assert_same_fit(result, reference)
    optimum = np.mean((reference.predict(A) - y) ** 2) / 2 + weight * abs(reference.coef_).sum()
    assert result.objective == pytest.approx(optimum, rel=2e-9)


@seeded
@every_form
@every_method
def test_logistic_regression_agrees_with_scikit_learn(seed, form, method):
    A, y = offset_data(seed)
    # SAGA leaves the intercept unpenalised, as liblinear does not.
    reference = LogisticRegression(
        C=1 / (0.02 * 120), l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5, random_state=0
    )
    assert_same_fit(l1_logistic(form(A), labels(y), 0.02, method, intercept=True), reference.fit(A, labels(y)))


@every_form
@pytest.mark.parametrize("solver", [lasso, l1_logistic])
def test_a_huge_offset_in_a_column_moves_only_the_intercept(form, solver):
    A, y = offset_data(2)
    plain = solver(A, labels(y), 0.02, intercept=True)
    result = solver(form(A + 1e9 * np.eye(8)[0]), labels(y), 0.02, intercept=True)
    assert result.converged
    np.testing.assert_allclose(result.x, plain.x, atol=1e-5)
    assert result.intercept + 1e9 * result.x[0] == pytest.approx(plain.intercept, abs=1e-4)


def test_a_large_weight_leaves_the_mean_or_the_log_odds():
    A, y = offset_data(3)
    regression, classifier = lasso(A, y, 100, intercept=True), l1_logistic(A, labels(y), 100, intercept=True)
    assert not np.r_[regression.x, classifier.x].any()
    assert regression.intercept == pytest.approx(y.mean())
    assert classifier.intercept == pytest.approx(np.log(0.7 / 0.3), abs=1e-4)


def test_there_is_no_intercept_unless_it_is_asked_for():
    A, y = offset_data(4)
    assert_same_fit(lasso(A, y, 0.1), Lasso(0.1, fit_intercept=False, tol=1e-12).fit(A, y))


def test_one_class_has_no_finite_intercept():
    with pytest.raises(ValueError, match="every label is -1"):
        l1_logistic(np.eye(2), [-1, -1], 0.1, intercept=True)


@pytest.mark.parametrize("kind", ["plain", "nullable"])
def test_a_table_with_dummy_columns_is_solved(kind):
    A, y = offset_data(5)
    table = pd.DataFrame({"size": A[:, 0], "count": np.arange(120) % 7, "colour": np.where(y > 5, "red", "blue")})
    table = pd.get_dummies(table.convert_dtypes() if kind == "nullable" else table, drop_first=True)
    reference = Lasso(0.05, tol=1e-12).fit(table.to_numpy(float), y)
    assert_same_fit(lasso(table, pd.Series(y), 0.05, intercept=True), reference)


@pytest.mark.parametrize("entry", ["3", None, pd.NA, 1j])
def test_an_entry_of_a_table_that_is_no_number_is_named(entry):
    table = pd.DataFrame({"flag": [True, False], "size": pd.Series([1.0, entry], dtype=object)})
    with pytest.raises(ValueError, match=r"A\[1, 1\] is"):
        lasso(table, [1, 2], 0.1)
