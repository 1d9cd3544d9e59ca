import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment, linprog

from stro.optim import Status, transport


def certified_gap(result, u, v, cost):
    """The relative gap, once the plan and the potentials are both seen to be feasible."""
    plan, (p, q) = result.x.toarray(), np.split(result.dual, [len(u)])
    assert plan.min() >= 0
    np.testing.assert_allclose(np.r_[plan.sum(axis=1), plan.sum(axis=0)], np.r_[u, v], rtol=2e-12)
    assert (cost - p[:, None] - q).min() >= -1e-14 * abs(cost).max()
    assert result.objective == pytest.approx(np.vdot(cost, plan), rel=1e-12)
    return (result.objective - u @ p - v @ q) / abs(result.objective)


@given(st.integers(0, 10_000), st.integers(1, 25), st.integers(1, 25))
def test_agrees_with_a_linear_program(seed, m, n):
    rng = np.random.default_rng(seed)
    table = rng.random((m, n)) * (rng.random((m, n)) < 0.1) + np.eye(m, n) * (np.arange(n) == 0)
    u, v, cost = table.sum(axis=1), table.sum(axis=0), rng.normal(size=(m, n))
    sums = np.vstack([np.kron(np.eye(m), np.ones(n)), np.kron(np.ones(m), np.eye(n))])
    result = transport(u, v, cost)
    assert result.converged
    assert result.objective == pytest.approx(linprog(cost.ravel(), A_eq=sums, b_eq=np.r_[u, v]).fun, rel=1e-8)
    assert certified_gap(result, u, v, cost) <= 1e-9


@pytest.mark.parametrize("kind", ["real", "ties", "tiny", "forbidden arcs", "many magnitudes"])
def test_agrees_with_an_assignment(kind):
    rng = np.random.default_rng(0)
    real = rng.random((150, 150))
    cost = {
        "real": real,
        "ties": np.ceil(20 * real),
        "tiny": 1e-12 * real,
        "forbidden arcs": np.where(rng.random(real.shape) < 0.8, 1e9, real),
        "many magnitudes": 10 ** (12 * real),
    }[kind]
    result = transport(np.ones(150), np.ones(150), cost)
    assert result.converged
    assert result.objective == pytest.approx(cost[linear_sum_assignment(cost)].sum(), rel=1e-9, abs=0)


@pytest.mark.parametrize("max_iter", [2, 9])
def test_a_run_cut_short_is_no_success_but_its_bounds_hold(max_iter):
    rng = np.random.default_rng(1)
    (u, v), cost = rng.dirichlet(np.ones(60), 2), rng.random((60, 60))
    result = transport(u, v, cost, max_iter=max_iter)
    assert (result.status, result.iterations) == (Status.ITERATION_LIMIT, max_iter)
    assert 1e-9 < certified_gap(result, u, v, cost) <= result.residual + 1e-12


@pytest.mark.parametrize(
    ("u", "v", "cost", "cause"),
    [
        ([1, 1], [1, 2], np.ones((2, 2)), "same total; got 2 and 3"),
        ([2, -1], [1], np.ones((2, 1)), "u contains a negative mass"),
        ([1], [np.nan], [[1]], "v contains NaN"),
        ([0], [0], [[1]], "u has no mass"),
        ([[1]], [1], [[1]], "u must be a 1-D array"),
        ([1, 1], [2], np.ones((1, 2)), r"cost must have shape .* \(2, 1\)"),
        ([1], [1], [[-np.inf]], "cost contains NaN or -inf"),
        ([1], [1], [[np.nan]], "cost contains NaN or -inf"),
    ],
)
def test_bad_input_is_refused_with_the_cause(u, v, cost, cause):
    with pytest.raises(ValueError, match=cause):
        transport(u, v, cost)
