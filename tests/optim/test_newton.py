from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stro.optim.newton import NewtonRule, SemiSmoothNewton, check_stopping_rule


def arctan_point(z):
    """Monotone, with its root at 0. Plain Newton diverges from any |z| above 1.4."""
    return SimpleNamespace(z=z, residual=np.arctan(z))


def arctan_direction(point, mu):
    return -point.residual / (1 / (1 + point.z**2) + mu)


@given(st.lists(st.floats(-50, 50), min_size=1, max_size=4))
def test_converges_from_where_plain_newton_diverges(start):
    newton = SemiSmoothNewton(arctan_point, arctan_direction, np.array(start))
    for _ in range(100):
        newton.step()
    assert abs(newton.point.z).max() < 1e-12


def test_the_tail_is_superlinear():
    newton = SemiSmoothNewton(arctan_point, arctan_direction, np.array([0.5, -0.3]))
    sizes = []
    for _ in range(4):
        assert newton.step()
        sizes.append(np.linalg.norm(newton.point.z))
    assert all(after < before**2 for before, after in pairwise(sizes))


def test_an_uphill_step_is_refused_and_raises_the_regularisation():
    newton = SemiSmoothNewton(arctan_point, lambda point, mu: -point.residual * 100, np.ones(1))
    assert not newton.step()
    assert newton.point.z == 1
    assert newton.multiplier > NewtonRule().initial


def test_a_step_that_only_fails_the_residual_test_still_moves_towards_the_root():
    newton = SemiSmoothNewton(arctan_point, lambda point, mu: np.array([-0.01]), np.array([5.0]))
    assert not newton.step()
    assert newton.point.z == pytest.approx(4.99)


@pytest.mark.parametrize(("long_step", "grows"), [(None, True), (0.9, True), (0.1, False)])
def test_a_search_chooses_the_point_and_its_length_steers_the_regularisation(long_step, grows):
    def halfway(point, trial):
        return arctan_point((point.z + trial.z) / 2)

    rule = NewtonRule(long_step=long_step)
    newton = SemiSmoothNewton(arctan_point, lambda point, mu: -point.z, np.ones(1), rule, halfway)
    assert not newton.step()
    assert newton.point.z == 0.5
    assert (newton.multiplier > rule.initial) == grows


@pytest.mark.parametrize(("tol", "max_iter"), [(0, 5), (np.nan, 5), (np.inf, 5), (1e-6, 0), (1e-6, 2.5)])
def test_a_meaningless_stopping_rule_is_refused(tol, max_iter):
    with pytest.raises(ValueError, match="must be"):
        check_stopping_rule(tol, max_iter)
