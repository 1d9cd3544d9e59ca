"""Each status must hold constraint by constraint, whatever the units of the rows, the variables and the cost."""

import numpy as np
import pytest
from scipy.optimize import linprog

from stro.optim import Status, sdp

seeded = pytest.mark.parametrize("seed", range(4))
rescalings = pytest.mark.parametrize("parts", ["rows", "columns", "rows columns cost b"])


def rescaled(rng, parts, C, A, b):
    """The same problem with entries up to 1e±12 times as large for each part, and the factor on its optimum."""

    def factors(part, *shape):
        return 10 ** (rng.uniform(-12, 12, shape) * (part in parts.split()))

    rows, columns, cost, size = factors("rows", len(b)), factors("columns", len(C)), factors("cost"), factors("b")
    if C.ndim == 2:
        columns = np.sqrt(np.outer(columns, columns))
    return (cost * C * columns, [r * a * columns for r, a in zip(rows, A, strict=True)], size * rows * b), cost * size


def assert_solved(problem, optimum):
    result = sdp(*problem)
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=2e-5, abs=0)
    sizes = result.x if result.x.ndim == 1 else np.sqrt(np.outer(result.x.diagonal(), result.x.diagonal()))
    for a, b in zip(*problem[1:], strict=True):
        assert abs(np.vdot(a, result.x) - b) <= 1e-6 * (abs(b) + np.vdot(abs(a), sizes))


def symmetric(rng, *shape):
    square = rng.normal(size=shape)
    return square + square.mT


def definite(rng, n):
    square = rng.normal(size=(n, n))
    return square @ square.T + np.eye(n)


@seeded
@rescalings
@pytest.mark.parametrize("density", [0.4, 1.0])
def test_a_linear_program_agrees_with_scipy(seed, parts, density):
    rng = np.random.default_rng(seed)
    c, A = rng.random(12) + 0.1, rng.normal(size=(5, 12)) * (rng.random((5, 12)) < density) + np.eye(5, 12)
    b = A @ rng.random(12)
    problem, factor = rescaled(rng, parts, c, A, b)
    assert_solved(problem, factor * linprog(c, A_eq=A, b_eq=b).fun)


@seeded
@rescalings
def test_a_planted_optimum_is_found(seed, parts):
    rng = np.random.default_rng(seed)
    Q, A = np.linalg.qr(rng.normal(size=(6, 6))).Q, symmetric(rng, 8, 6, 6)
    X, S = Q[:, :2] @ Q[:, :2].T, Q[:, 2:] @ Q[:, 2:].T
    C = S + np.tensordot(rng.normal(size=8), A, 1)
    problem, factor = rescaled(rng, parts, C, A, np.tensordot(A, X, 2))
    assert_solved(problem, factor * np.vdot(C, X))


@pytest.mark.parametrize("seed", range(4, 8))
@pytest.mark.parametrize("orders", [6, 12])
def test_a_fixed_diagonal_may_have_entries_of_any_size(seed, orders):
    """With C = −ccᵀ, the best X has rank one and the signs of c."""
    rng = np.random.default_rng(seed)
    c, b = rng.normal(size=4), 10 ** rng.uniform(-orders, orders, 4)
    assert_solved((-np.outer(c, c), [np.diag(row) for row in np.eye(4)], b), -((abs(c) @ np.sqrt(b)) ** 2))


@seeded
def test_each_cost_may_have_its_own_size(seed):
    rng = np.random.default_rng(seed)
    c = 10 ** rng.uniform(-12, 12, 5)
    assert_solved((np.diag(c), [np.eye(5)], [1.0]), c.min())


@seeded
@rescalings
def test_an_infeasible_problem_stays_so(seed, parts):
    """The constraints add up to ⟨P, X⟩ = −1, for a positive definite P."""
    rng = np.random.default_rng(seed)
    A, b = symmetric(rng, 4, 5, 5), rng.normal(size=4)
    A[0], b[0] = definite(rng, 5) - A[1:].sum(axis=0), -1 - b[1:].sum()
    result = sdp(*rescaled(rng, parts, definite(rng, 5), A, b)[0])
    assert result.status is Status.INFEASIBLE


@seeded
@rescalings
def test_an_unbounded_problem_stays_so(seed, parts):
    """Adding the identity to X keeps the constraints and lowers the cost."""
    rng = np.random.default_rng(seed)
    A = symmetric(rng, 5, 5, 5)
    A -= np.trace(A, axis1=1, axis2=2)[:, None, None] * np.eye(5) / 5
    result = sdp(*rescaled(rng, parts, A[0] - np.eye(5), A[1:], np.tensordot(A[1:], definite(rng, 5), 2))[0])
    assert result.status is Status.UNBOUNDED


@pytest.mark.parametrize("large", [1e7, 1e8, 1e12, 1e24])
@pytest.mark.parametrize("small", [1.0, 1e-12])
def test_a_large_entry_hides_neither_a_contradiction_nor_a_ray(large, small):
    assert sdp(np.eye(2), [np.diag([1, 0]), np.diag([0, 1])], [large, -small]).status is Status.INFEASIBLE
    assert sdp(np.diag([large, -small, 1]), [np.diag([0, 0, 1])], [1]).status is Status.UNBOUNDED


def test_a_ray_of_falling_cost_does_not_make_an_infeasible_problem_unbounded():
    assert sdp(np.diag([-1e6, 1]), [np.diag([0, 1])], [-1e-6]).status is Status.INFEASIBLE
