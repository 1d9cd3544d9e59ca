import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import block_diag, solve_discrete_are
from scipy.optimize import linprog

from envs import regulator
from stro.optim import Status, read_sdpa, sdp
from stro.optim.semidefinite import solver

I2, CORNER, SWAP = np.eye(2), np.diag([1.0, 0.0]), np.array([[0.0, 1.0], [1.0, 0.0]])


def symmetric(rng, *shape):
    square = rng.normal(size=shape)
    return square + square.mT


def planted(seed, n=8, m=12, rank=2):
    """A problem built around a complementary pair X and S, and its optimum."""
    rng = np.random.default_rng(seed)
    Q = np.linalg.qr(rng.normal(size=(n, n))).Q
    X, S = Q[:, :rank] @ Q[:, :rank].T, Q[:, rank:] @ Q[:, rank:].T
    A = symmetric(rng, m, n, n)
    C = S + np.tensordot(rng.normal(size=m), A, 1)
    return C, A, np.tensordot(A, X, 2), np.vdot(C, X)


@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 4))
def test_the_answer_meets_the_optimality_conditions(seed, m, rank):
    C, A, b, optimum = planted(seed, m=m, rank=rank)
    result = sdp(C, A, b)
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=1e-5, abs=1e-5)
    assert result.objective == pytest.approx(np.vdot(C, result.x))
    assert np.linalg.norm(np.tensordot(A, result.x, 2) - b) <= 1e-6 * (1 + np.linalg.norm(b))
    assert np.linalg.eigvalsh(result.x)[0] >= -1e-12
    assert np.linalg.eigvalsh(C - np.tensordot(result.dual, A, 1))[0] >= -1e-6 * (1 + np.linalg.norm(C))


@pytest.mark.parametrize(("cost_unit", "b_unit"), [(1e-9, 1), (1, 1e-9), (1e9, 1e9), (1e9, 1e-9)])
def test_the_units_of_the_data_do_not_matter(cost_unit, b_unit):
    C, A, b, optimum = planted(0)
    rows = np.logspace(-6, 6, len(b))
    result = sdp(C * cost_unit, A * rows[:, None, None], b * rows * b_unit)
    assert result.converged
    assert result.objective / (cost_unit * b_unit) == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix])
def test_unit_trace_gives_the_smallest_eigenvalue(form):
    C = symmetric(np.random.default_rng(1), 6, 6)
    result = sdp(form(C), [form(np.eye(6))], [1], tol=1e-10)
    assert result.objective == pytest.approx(np.linalg.eigvalsh(C)[0], rel=1e-9)


def test_blocks_come_back_in_the_order_given():
    C = [np.eye(3), np.array([2.0, 1.0]), -SWAP, 2 * np.eye(3)]
    constraints = [[(np.eye(len(c)) if c.ndim == 2 else np.ones(2)) * (c is own) for c in C] for own in C]
    result = sdp(C, constraints, [1, 2, 4, 3])
    assert [block.shape for block in result.x] == [block.shape for block in C]
    np.testing.assert_allclose(result.x[1], [0, 2], atol=1e-4)
    np.testing.assert_allclose(result.x[2], [[2, 2], [2, 2]], atol=1e-4)
    assert [np.trace(result.x[0]), np.trace(result.x[3])] == pytest.approx([1, 3], abs=1e-4)


def test_a_diagonal_block_is_a_linear_program():
    rng = np.random.default_rng(2)
    c, A = rng.random(30), rng.normal(size=(8, 30))
    b = A @ rng.random(30)
    assert sdp(c, A, b).objective == pytest.approx(linprog(c, A_eq=A, b_eq=b).fun, rel=1e-5)


def test_redundant_constraints_change_nothing():
    C, A, b, optimum = planted(3)
    result = sdp(C, [A[0] - 2 * A[5], 0 * C, *A, A[1]], [b[0] - 2 * b[5], 0, *b, b[1]])
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=1e-5)


def test_without_room_for_the_direct_solver_it_still_converges(monkeypatch):
    monkeypatch.setattr(solver, "_DIRECT_ENTRIES", 0)
    C, A, b, optimum = planted(4)
    result = sdp(C, A, b)
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize(
    ("problem", "status", "objective"),
    [
        ((I2, [I2], [-1]), Status.INFEASIBLE, np.inf),
        ((I2, [I2, 2 * I2], [1, 1]), Status.INFEASIBLE, np.inf),
        ((I2, [I2, SWAP], [1, 2]), Status.INFEASIBLE, np.inf),
        ((-I2, [CORNER], [1]), Status.UNBOUNDED, -np.inf),
    ],
)
def test_a_problem_without_a_solution_says_so(problem, status, objective):
    result = sdp(*problem)
    assert (result.status, result.objective) == (status, objective)


@pytest.mark.parametrize("problem", [(I2, [CORNER, SWAP], [0, 2]), (SWAP, [CORNER], [1])])
def test_a_problem_with_neither_solution_nor_certificate_is_no_success(problem):
    assert not sdp(*problem).converged


def test_running_out_of_iterations_or_of_digits_is_no_success():
    problem = planted(5)[:3]
    cut_short, too_exact = sdp(*problem, max_iter=3), sdp(*problem, tol=1e-30)
    assert (cut_short.status, cut_short.iterations) == (Status.ITERATION_LIMIT, 3)
    assert too_exact.status is Status.STALLED
    assert too_exact.residual == min(too_exact.history) < 1e-10


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        ((np.ones((2, 3)), [I2], [1]), "C must be a square matrix"),
        (("text", [I2], [1]), "C must be a matrix of numbers"),
        ((I2, [I2, np.eye(3)], [1, 1]), r"constraints\[1\] has blocks of shapes"),
        ((I2, [I2], [1, 2]), "one number for each of the 1 constraints"),
        ((I2, [], []), "at least one constraint"),
        ((I2 * np.nan, [I2], [1]), "C contains NaN"),
        ((I2, [I2], [np.inf]), "b contains NaN or infinity"),
        ((I2, [I2, np.triu(SWAP)], [1, 0]), r"constraints\[1\] is not symmetric"),
        ((I2 * 1j, [I2], [1]), "complex"),
        ((sparse.coo_array((10**6, 10**6)), [I2], [1]), "above the limit"),
    ],
)
def test_bad_input_is_refused_with_the_cause(problem, cause):
    with pytest.raises(ValueError, match=cause):
        sdp(*problem)


@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("truss1", -8.999996),
        ("truss4", -9.009996),
        ("theta1", 23.0),
        ("theta2", 32.87917),
        ("theta3", 42.16698),
        ("mcp100", 226.1574),
        ("mcp250-1", 317.2643),
        ("gpp100", -44.9435),
        ("qap5", -436.0),
        ("control1", 17.78463),
        ("arch0", 0.566517),
    ],
)
def test_sdplib(test_data, name, optimum):
    result = sdp(*read_sdpa(test_data / "sdplib" / f"{name}.dat-s"))
    assert result.converged
    assert -result.objective == pytest.approx(optimum, rel=2e-6)


def test_sdplib_hinf1_to_the_digits_of_its_table(test_data):
    """It has no interior, and whether the last digit of the default tolerance is reached depends on rounding."""
    result = sdp(*read_sdpa(test_data / "sdplib" / "hinf1.dat-s"), tol=2e-5)
    assert result.converged
    assert -result.objective == pytest.approx(2.0326, rel=1e-4)


@pytest.mark.parametrize(("name", "status"), [("infp1", Status.UNBOUNDED), ("infd1", Status.INFEASIBLE)])
def test_sdplib_without_solutions(test_data, name, status):
    assert sdp(*read_sdpa(test_data / "sdplib" / f"{name}.dat-s")).status is status


def test_the_regulator_agrees_with_its_riccati_solution():
    """X is the steady covariance of (state, action) under unit noise, and the multipliers are the cost to go."""
    A, B, Q, R = regulator.A, regulator.B, regulator.Q, regulator.R
    n = len(A)
    state, successor = np.eye(n, n + len(R)), np.hstack([A, B])
    i, j = np.triu_indices(n)
    balance = state[i, :, None] * state[j, None] - successor[i, :, None] * successor[j, None]
    result = sdp(block_diag(Q, R), (balance + balance.mT) / 2, i == j, tol=1e-9)

    P = solve_discrete_are(A, B, Q, R)
    gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    assert result.converged
    assert result.objective == pytest.approx(np.trace(P), rel=1e-8)
    np.testing.assert_allclose(result.dual / np.where(i == j, 1, 2), P[i, j], rtol=1e-5)
    np.testing.assert_allclose(-np.linalg.solve(result.x[:n, :n], result.x[:n, n:]).T, gain, rtol=1e-5)
