import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse
from scipy.special import expit

from scripts.libsvm import OPTIMA, load_libsvm
from stro.optim import Status, l1_logistic, lasso

METHODS = ["newton", "trust_region", "stochastic_newton", "extra_step"]
VARIANTS = [{"method": method} for method in METHODS] + [{"method": "extra_step", "lbfgs": "full"}]
SOLVERS = {"lasso": lasso, "l1_logistic": l1_logistic}
every_method = pytest.mark.parametrize("method", METHODS)
every_solver = pytest.mark.parametrize("solver", [lasso, l1_logistic])
load = cache(load_libsvm)


def random_problem(seed, rows=60, columns=12):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((rows, columns)) + rng.standard_normal((rows, 1))
    return A, np.sign(A[:, 0] - A[:, -1] + rng.standard_normal(rows))


def smooth_part(solver, A, y, x):
    if solver is lasso:
        return np.mean((A @ x - y) ** 2) / 2, A.T @ (A @ x - y) / len(y)
    return np.mean(np.logaddexp(0, -y * (A @ x))), -A.T @ (y * expit(-y * (A @ x))) / len(y)


def reference_optimum(solver, A, y, weight):
    """By SciPy's L-BFGS-B, with x split into its positive and negative parts."""

    def split(parts):
        value, gradient = smooth_part(solver, A, y, np.subtract(*parts.reshape(2, -1)))
        return value + weight * parts.sum(), np.concatenate([gradient, -gradient]) + weight

    start, options = np.zeros(2 * A.shape[1]), {"ftol": 1e-16, "gtol": 1e-12}
    return optimize.minimize(split, start, jac=True, bounds=optimize.Bounds(0), method="L-BFGS-B", options=options).fun


def assert_optimal(solver, A, y, weight, result):
    assert result.converged
    gradient, support = smooth_part(solver, A, y, result.x)[1], result.x != 0
    assert np.abs(gradient).max() <= weight * (1 + 1e-4)
    np.testing.assert_allclose(gradient[support], -weight * np.sign(result.x[support]), rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(variant.values()))
@pytest.mark.parametrize(("data", "name", "weight"), OPTIMA)
def test_reaches_the_known_optima(test_data, data, name, weight, variant):
    A, y = load(test_data / "libsvm" / data)
    result = SOLVERS[name](A, y, weight, **variant)
    assert result.converged
    assert result.objective == pytest.approx(OPTIMA[data, name, weight], abs=1e-9)
    value = smooth_part(SOLVERS[name], A, y, result.x)[0] + weight * np.abs(result.x).sum()
    assert result.objective == pytest.approx(value, abs=1e-13)


@pytest.mark.parametrize("method", ["newton", "trust_region"])
@pytest.mark.parametrize(("data", "name", "weight"), OPTIMA)
def test_the_tail_is_superlinear(test_data, data, name, weight, method):
    history = np.array(SOLVERS[name](*load(test_data / "libsvm" / data), weight, method).history)
    ratios = history[1:] / history[:-1]
    assert ratios[-1] < 1e-3
    assert ratios[-1] < ratios[-3] / 10


@every_method
@every_solver
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), rows=st.sampled_from([8, 60, 400]), as_sparse=st.booleans())
def test_agrees_with_scipy(solver, method, seed, rows, as_sparse):
    A, y = random_problem(seed, rows)
    result = solver(sparse.coo_matrix(A) if as_sparse else A, y, 0.02, method)
    assert result.converged
    assert result.objective == pytest.approx(reference_optimum(solver, A, y, 0.02), rel=1e-8)


@every_method
@every_solver
@pytest.mark.parametrize("max_iter", [1, 2])
def test_an_early_stop_says_so_and_its_residual_bounds_the_error(solver, method, max_iter):
    A, y = random_problem(0, rows=9000)
    result = solver(A, y, 0.01, method, max_iter=max_iter)
    assert (result.status, result.iterations) == (Status.ITERATION_LIMIT, max_iter)
    assert 0 < 1 - reference_optimum(solver, A, y, 0.01) / result.objective <= result.residual


@every_method
def test_an_unreachable_tolerance_stalls(method):
    result = l1_logistic(*random_problem(1, columns=30), 1e-3, method, tol=1e-300)
    assert result.status is Status.STALLED or result.residual == 0
    assert result.residual < 1e-10


@every_method
def test_orthogonal_columns_give_the_closed_form(method):
    A = np.linalg.qr(np.random.default_rng(0).standard_normal((25, 4)))[0] * 5
    result = lasso(A, A @ [2.0, -1.0, 0.3, 0.0], 0.5, method)
    np.testing.assert_allclose(result.x, [1.5, -0.5, 0, 0], rtol=1e-7)


@every_method
def test_weight_zero_is_least_squares(method):
    A, y = random_problem(2)
    np.testing.assert_allclose(lasso(A, y, 0, method).x, np.linalg.lstsq(A, y)[0], atol=1e-7)


@every_method
@every_solver
def test_a_large_weight_or_an_empty_matrix_gives_zero(solver, method):
    A, y = random_problem(3)
    for result in solver(A, y, 10.0, method), solver(sparse.csr_array(A.shape), y, 0.1, method):
        assert result.converged
        assert not result.x.any()


@every_method
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(method, unit):
    A, y = random_problem(4)
    expected = lasso(A, y, 0.02).x
    np.testing.assert_allclose(lasso(A * unit, y, 0.02 * unit, method).x * unit, expected, atol=1e-6)
    np.testing.assert_allclose(lasso(A, y * unit, 0.02 * unit, method).x / unit, expected, atol=1e-6)


@every_method
@every_solver
def test_repeated_empty_and_badly_scaled_columns(solver, method):
    A, y = random_problem(5)
    A = np.column_stack([A * np.logspace(-3, 3, 12), A[:, 5], A[:, 5], np.zeros(len(y))])
    assert_optimal(solver, A, y, 0.01, solver(A, y, 0.01, method))


@pytest.mark.parametrize("method", METHODS[:3])
@every_solver
def test_wide_problems_whose_support_nearly_fills_the_rows(solver, method):
    A, y = random_problem(6, rows=50, columns=700)
    assert_optimal(solver, A, y, 1e-4, solver(A, y, 1e-4, method))


@every_method
@every_solver
def test_sparse_problems_too_large_to_factorise(solver, method):
    rng = np.random.default_rng(7)
    A, y = sparse.random_array((1500, 3000), density=0.004, rng=rng), rng.choice([-1.0, 1.0], 1500)
    result = solver(A, y, 4e-4, method)
    assert np.count_nonzero(result.x) > 500
    assert_optimal(solver, A, y, 4e-4, result)


@pytest.mark.parametrize("method", METHODS[2:])
def test_a_seed_fixes_the_batches(method):
    A, y = random_problem(8, rows=2000)
    first, again, other = (lasso(A, y, 0.01, method, max_iter=2, seed=seed).x for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_integer_sparse_input_is_left_as_it_was():
    A = sparse.csr_array(np.array([[2, 0], [0, 2]]))
    np.testing.assert_allclose(lasso(A, [4, 0], 1).x, [1.5, 0])
    assert A.dtype.kind == "i"
    assert A.data.tolist() == [2, 2]


@every_solver
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": np.ones(2)}, "A must be a matrix"),
        ({"A": np.ones((2, 0))}, "A must be a matrix"),
        ({"A": [[1, np.nan], [0, 1]]}, "column 1 of A contains NaN"),
        ({"A": sparse.csc_array([[np.inf, 0], [0, 1]])}, "column 0 of A"),
        ({"A": np.eye(2) * 1j}, "A must hold real numbers"),
        ({"y": [1, 1, 1]}, r"y must have shape \(2,\)"),
        ({"y": [[1], [1]]}, r"y must have shape \(2,\)"),
        ({"y": [1, np.nan]}, "y contains NaN"),
        ({"weight": -1}, "weight must be one number"),
        ({"weight": [1, 2]}, "weight must be one number"),
        ({"weight": np.nan}, "weight contains NaN"),
        ({"method": "saga"}, "method must be one of newton"),
        ({"lbfgs": "half"}, "lbfgs must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"max_iter": 0}, "max_iter must be"),
    ],
)
def test_bad_input_is_named(solver, change, message):
    with pytest.raises(ValueError, match=message):
        solver(**{"A": np.eye(2), "y": [1, -1], "weight": 0.1} | change)


def test_labels_zero_and_one_are_refused():
    with pytest.raises(ValueError, match=r"pass 2 \* y - 1"):
        l1_logistic(np.eye(2), [0, 1], 0.1)


def test_torch_is_not_imported():
    code = (
        "import sys; from stro.optim import lasso; lasso([[1]], [1], 0.1, 'extra_step'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
