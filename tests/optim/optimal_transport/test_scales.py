"""`converged` must mean the optimum, and every node's own mass, whatever the sizes of the data."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment, linprog

from stro.optim import Status, transport

seeded = pytest.mark.parametrize("seed", range(8))


def magnitudes(rng, *shape):
    return 10 ** rng.uniform(-12, 12, shape)


def linear_program(u, v, cost, is_open):
    m, n = cost.shape
    sums = np.vstack([np.kron(np.eye(m), np.ones(n)), np.kron(np.ones(m), np.eye(n))])
    return linprog(cost[is_open], A_eq=sums[:, is_open.ravel()], b_eq=np.r_[u, v])


def assert_optimal(u, v, cost, optimum):
    result = transport(u, v, cost)
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=2e-9, abs=0)
    np.testing.assert_allclose(np.r_[result.x.sum(axis=1), result.x.sum(axis=0)], np.r_[u, v], rtol=2e-12)
    plan = result.x.tocoo()
    assert cost[plan.coords] @ plan.data == pytest.approx(optimum, rel=2e-9, abs=0)


def sparse_routes(rng, size):
    """Masses that a few of the arcs can carry, the costs, and which arcs are open."""
    m, n = rng.integers(2, size + 1, 2)
    is_open = rng.random((m, n)) < rng.uniform(0.2, 0.9)
    is_open[0, 0] = True
    flow = is_open * rng.integers(0, 9, (m, n)) + np.eye(m, n) * (np.arange(n) == 0)
    return flow.sum(axis=1), flow.sum(axis=0), rng.uniform(1, 2000, (m, n)), is_open


@seeded
@pytest.mark.parametrize("forbidden", [1e14, 1e18, 1e300, np.inf])
def test_a_huge_cost_forbids_an_arc_as_infinity_does(seed, forbidden):
    u, v, cost, is_open = sparse_routes(np.random.default_rng(seed), 6)
    assert_optimal(u, v, np.where(is_open, cost, forbidden), linear_program(u, v, cost, is_open).fun)


@seeded
def test_the_units_of_mass_and_cost_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    (u, v, cost, is_open), (mass, price) = sparse_routes(rng, 20), magnitudes(rng, 2)
    optimum = mass * price * linear_program(u, v, cost, is_open).fun
    assert_optimal(mass * u, mass * v, np.where(is_open, price * cost, np.inf), optimum)


@seeded
def test_each_row_and_column_of_costs_may_have_its_own_size(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 12)
    cost = magnitudes(rng, n, 1) * rng.uniform(1, 2, (n, n)) * magnitudes(rng, n)
    assert_optimal(np.ones(n), np.ones(n), cost, cost[linear_sum_assignment(cost)].sum())


@seeded
def test_each_node_may_have_a_mass_of_its_own_size(seed):
    """A plan is optimal if it uses only arcs that cost p_i + q_j, and all others cost more."""
    rng = np.random.default_rng(seed)
    m, n = rng.integers(2, 12, 2)
    used = (rng.random((m, n)) < 0.3) | np.eye(m, n, dtype=bool)
    plan = used * magnitudes(rng, m, 1) * magnitudes(rng, n)
    cost = rng.random((m, 1)) + rng.random(n) + ~used * rng.random((m, n))
    assert_optimal(plan.sum(axis=1), plan.sum(axis=0), cost, np.vdot(cost, plan))


@seeded
def test_a_dear_arc_is_used_where_it_must_be(seed):
    rng = np.random.default_rng(seed)
    cost, dear = rng.uniform(1, 2, (5, 5)), 10 ** rng.uniform(3, 24)
    cost[:3, 2:] *= dear  # three rows share two cheap columns
    assert_optimal(np.ones(5), np.ones(5), cost, cost[linear_sum_assignment(cost)].sum())


@pytest.mark.parametrize("seed", range(16))
def test_forbidden_arcs_leave_no_plan_just_when_the_linear_program_has_none(seed):
    rng = np.random.default_rng(seed)
    (u, v), cost = rng.dirichlet(np.full(8, 5), 2), rng.random((8, 8))
    is_open = rng.random((8, 8)) < 0.45
    reference, result = linear_program(u, v, cost, is_open), transport(u, v, np.where(is_open, cost, np.inf))
    assert result.status is (Status.CONVERGED if reference.success else Status.INFEASIBLE)
    assert result.objective == pytest.approx(reference.fun if reference.success else np.inf, rel=1e-8)


@pytest.mark.parametrize("light", [1.0, 1e-12, 1e-24])
def test_a_stranded_node_is_noticed_however_light(light):
    cost = [[1, 2, 3], [2, 1, 3], [np.inf, np.inf, 1]]
    assert transport([1, 1, 2 * light], [1 + light, 1, light], cost).status is Status.INFEASIBLE
