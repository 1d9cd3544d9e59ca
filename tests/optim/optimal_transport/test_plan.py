import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stro.optim.optimal_transport.plan import Plan, rounded


@given(st.integers(0, 10_000), st.integers(0, 30))
def test_any_plan_is_rounded_to_the_marginals_with_few_more_arcs(seed, arcs):
    rng = np.random.default_rng(seed)
    u, v = rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(7))
    plan = rounded(Plan(rng.integers(5, size=arcs), rng.integers(7, size=arcs), rng.random(arcs) / 10), u, v)
    np.testing.assert_allclose(np.bincount(plan.rows, plan.flow), u, atol=1e-15)
    np.testing.assert_allclose(np.bincount(plan.columns, plan.flow), v, atol=1e-15)
    assert plan.flow.min() > 0
    assert len(plan.flow) < arcs + 5 + 7
