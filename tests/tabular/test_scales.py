"""`converged` must mean the optimum, however long the horizon and whatever the sizes of the rewards."""

from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import linprog

from stro import solve_tabular

seeded = pytest.mark.parametrize("seed", range(6))
exact = np.vectorize(Fraction, otypes=[object])


def random_mdp(rng):
    """Well mixed, or with so few successors that some states never meet."""
    states, actions = rng.integers(2, 7), rng.integers(2, 4)
    reached = rng.random((states, actions, states)) < rng.choice([0.0, 0.3, 1.0])
    counts = reached * rng.integers(1, 9, reached.shape) + np.eye(states)[rng.integers(states, size=(states, actions))]
    return counts / counts.sum(axis=2, keepdims=True), rng.random((states, actions)), np.eye(states)[0]


def exact_values(P, R, gamma, policy):
    """By Gauss-Jordan elimination on fractions."""
    system = np.c_[exact(np.eye(len(R))) - gamma * (policy[..., None] * P).sum(axis=1), (policy * R).sum(axis=1)]
    for s in range(len(R)):
        pivot = system[s] / system[s, s]
        system -= np.outer(system[:, s], pivot)
        system[s] = pivot
    return system[:, -1]


def assert_optimal(P, R, start, gamma):
    """Each state's value is compared with that of policy iteration without rounding."""
    result = solve_tabular(P, R, start, gamma)
    P, policy = (exact(each) / exact(each).sum(axis=-1, keepdims=True) for each in (P, result.policy))
    R, gamma = exact(R), Fraction(gamma)
    reached = best = exact_values(P, R, gamma, policy)
    while ((Q := R + gamma * P @ best).max(axis=1) > best).any():
        best = exact_values(P, R, gamma, exact(np.eye(R.shape[1]))[Q.argmax(axis=1)])
    assert result.converged
    np.testing.assert_allclose(reached.astype(float), best.astype(float), rtol=1e-9)
    np.testing.assert_allclose(result.values, best.astype(float), rtol=1e-9)
    assert (best - reached).max() <= result.error_bound


@seeded
@pytest.mark.parametrize("horizon", [1e6, 1e8, 1e10, 1e12])
def test_a_long_horizon_gives_the_optimum(seed, horizon):
    assert_optimal(*random_mdp(np.random.default_rng(seed)), 1 - 1 / horizon)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("horizon", [1e8, 1e12])
def test_ties_settle_over_a_long_horizon(seed, horizon):
    P, R, start = random_mdp(np.random.default_rng(seed))
    assert_optimal(P, R.round() + 0.1, start, 1 - 1 / horizon)


@seeded
@pytest.mark.parametrize("gamma", [0.9, 1 - 1e-8])
@pytest.mark.parametrize("scaled", ["all", "states", "actions"])
def test_rewards_may_have_any_sizes(seed, gamma, scaled):
    rng = np.random.default_rng(seed)
    P, R, start = random_mdp(rng)
    shape = {"all": (), "states": (len(R), 1), "actions": R.shape[1]}[scaled]
    assert_optimal(P, R * 10 ** rng.uniform(-12, 12, shape), start, gamma)


@seeded
@pytest.mark.parametrize("penalty", [1e12, 1e18])
def test_a_huge_penalty_only_rules_out_its_action(seed, penalty):
    rng = np.random.default_rng(seed)
    P, R, start = random_mdp(rng)
    R[rng.random(len(R)) < 0.7, 0] = -penalty
    assert_optimal(P, R, start, 0.99)


@seeded
def test_a_huge_bonus_on_every_step_leaves_the_policy_alone(seed):
    P, R, start = random_mdp(np.random.default_rng(seed))
    plain, result = solve_tabular(P, R, start, 0.99), solve_tabular(P, R + 1e10, start, 0.99)
    assert result.converged
    np.testing.assert_array_equal(result.policy.argmax(axis=1), plain.policy.argmax(axis=1))


@seeded
def test_gamma_near_one_earns_the_best_average_reward_of_the_linear_program(seed):
    rng = np.random.default_rng(seed)
    P, R = rng.dirichlet(np.ones(20), (20, 4)), rng.random((20, 4))
    balance = (np.eye(20)[:, None] - P).reshape(80, 20).T
    best = linprog(-R.ravel(), A_eq=np.vstack([balance, np.ones(80)]), b_eq=np.eye(21)[-1])
    result = solve_tabular(P, R, np.eye(20)[0], 1 - 1e-8)
    assert result.converged
    assert result.objective * 1e-8 == pytest.approx(-best.fun, rel=1e-6)


def test_gamma_near_one_finds_the_shortest_way_round_the_cliff():
    result = solve_tabular(gym.make("CliffWalking-v1"), gamma=1 - 1e-14)
    assert result.converged
    assert result.objective == pytest.approx(-13, rel=1e-9)
