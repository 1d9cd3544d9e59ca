"""The pieces that the methods are built from."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from stro.optim.composite.linear_model import LeastSquares, Logistic
from stro.optim.composite.local_model import LocalModel
from stro.optim.composite.problem import Problem
from stro.optim.composite.quasi_newton import lbfgs_product
from stro.optim.composite.stochastic_newton import GrowthConditions
from stro.optim.composite.trust_region import Subproblem, first_kink, truncate

seeds = st.integers(0, 10**6)


def random_model(kind, rng, columns=30, density=1.0):
    matrix = sparse.random_array((100, columns), density=density, format="csr", rng=rng)
    return kind(matrix, rng.choice([-1.0, 1.0], 100), rng.uniform(0.5, 2, columns))


@pytest.mark.parametrize("kind", [LeastSquares, Logistic])
@pytest.mark.parametrize(("columns", "density"), [(30, 1.0), (30, 0.03), (1200, 0.03), (1200, 0.5)])
def test_hessians_match_finite_differences_as_the_block_changes(kind, columns, density):
    rng = np.random.default_rng(0)
    problem = Problem(random_model(kind, rng, columns, density), np.zeros(columns))
    for _ in range(3):
        block = np.flatnonzero(rng.random(columns) < 0.6)
        x, v = np.zeros((2, columns))
        x[block], v[block] = rng.standard_normal((2, block.size)) / 10
        expected = (problem.at(x + 1e-5 * v).gradient - problem.at(x - 1e-5 * v).gradient) / 2e-5
        np.testing.assert_allclose(problem.hessian(x, block) @ v[block], expected[block], atol=1e-8)


def test_data_passes_count_rows():
    rng = np.random.default_rng(0)
    problem, x = Problem(random_model(Logistic, rng, 600, 0.01), np.zeros(600)), np.zeros(600)
    problem.at(x)
    problem.at(x, problem.draw(20, rng))
    problem.hessian(x, np.arange(600), problem.draw(10, rng)) @ x
    assert problem.data_passes == pytest.approx(1 + 0.2 + 2 * 0.1)


@given(seeds)
def test_lbfgs_matches_the_dense_update_and_skips_negative_curvature(seed):
    rng = np.random.default_rng(seed)
    pairs = [(u, u * np.arange(1, 7)) for u in rng.standard_normal((4, 6))]
    inverse = np.eye(6) * np.mean([u @ y / (y @ y) for u, y in pairs])
    for u, y in pairs:
        left = np.eye(6) - np.outer(u, y) / (u @ y)
        inverse = left @ inverse @ left.T + np.outer(u, u) / (u @ y)
    v = rng.standard_normal(6)
    np.testing.assert_allclose(lbfgs_product([*pairs, (v, -v)], v, 0.0), inverse @ v, atol=1e-10)


@given(seeds)
def test_the_safeguard_step_descends_and_crosses_no_kink(seed):
    rng = np.random.default_rng(seed)
    problem, x = Problem(random_model(LeastSquares, rng), np.full(30, 0.3)), rng.standard_normal(30)
    subproblem = Subproblem(LocalModel(problem, problem.at(x)))
    step = subproblem.safeguard_step(-2 * x, radius=10.0)
    assert np.min(np.sign(x) * (x + step)) > -1e-12
    assert problem.at(x + step).objective < problem.at(x).objective


def test_first_kink():
    assert first_kink(np.array([1.0, -1.0, 0.0, 0.1]), np.array([-2.0, 4.0, -9.0, 1.0])) == 0.25
    assert first_kink(np.ones(2), np.ones(2)) == np.inf


def test_truncation_fades_so_a_small_solution_survives():
    x, visits = np.array([1.0, 1e-7]), Counter()
    assert [truncate(x, visits)[1] for _ in range(6)] == [0, 0, 0, 0, 1e-7, 1e-7]


def test_growth_conditions_tighten_and_track_the_last_accepted_residual():
    conditions = GrowthConditions(first=1.0, last=1.0)
    assert conditions.admit(1, residual=2.0, rise=0.0)
    assert not conditions.admit(100, residual=2.0, rise=0.0)
    assert not conditions.admit(100, residual=0.1, rise=1.0)
    assert conditions.admit(100, residual=1.5, rise=0.0)
    assert not conditions.admit(100, residual=1.5, rise=0.0)
