import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stro.trust_region.estimators import advantages, episode_gain, paired_gain, whole_episodes
from stro.trust_region.ratio import RadiusRule, gain_ratio


@given(seed=st.integers(0, 1000), steps=st.integers(1, 40))
def test_advantages_equal_the_sum_that_defines_them(seed, steps):
    rng = np.random.default_rng(seed)
    errors, done, weights = rng.normal(size=(steps, 2)), rng.random((steps, 2)) < 0.2, 2 * rng.random((steps, 2))
    expected = np.zeros((steps, 2))
    for t in range(steps):
        for later in range(t, steps):
            traces = np.minimum(weights[t + 1 : later + 1], 1).prod(0) * (~done[t:later]).prod(0)
            expected[t] += 0.9 ** (later - t) * traces * errors[later]
    found = advantages(torch.tensor(errors), torch.tensor(done), 0.9, torch.tensor(weights))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("direction", [1, -1])
def test_paired_gain_matches_the_exact_gain_in_a_small_mdp(direction):
    """In a chain that never ends, the gain per step is the difference of the two average rewards."""
    rng = np.random.default_rng(0)
    moves, rewards, logits = rng.dirichlet(np.ones(4), (4, 3)), rng.normal(size=(4, 3)), rng.normal(size=(4, 3))
    old, new = (np.exp(z) / np.exp(z).sum(1, keepdims=True) for z in (logits, logits + direction * 0.5 * rewards))

    def average_reward_and_values(policy):
        chain, paid = np.einsum("sa,sat->st", policy, moves), (policy * rewards).sum(1)
        limit = np.linalg.matrix_power(chain, 200)
        return limit[0] @ paid, np.linalg.solve(np.eye(4) - chain + limit, paid - limit[0] @ paid)

    (before, values), (after, _) = average_reward_and_values(old), average_reward_and_values(new)
    state, errors, weights = np.zeros(200, int), [], []
    for _ in range(1000):
        action = (rng.random((200, 1)) > new[state].cumsum(1)).sum(1)
        following = (rng.random((200, 1)) > moves[state, action].cumsum(1)).sum(1)
        errors.append(rewards[state, action] - before + values[following] - values[state])
        weights.append(old[state, action] / new[state, action])
        state = following
    errors, weights = torch.tensor(np.array(errors)), torch.tensor(np.array(weights))
    gain = paired_gain(weights, advantages(errors, torch.zeros_like(errors, dtype=bool), 0.95, weights))
    assert gain.actual == pytest.approx(after - before, rel=0.05)
    assert 0 < gain.sigma < 0.2 * abs(gain.actual)


def test_sigma_is_the_spread_over_eight_envs_or_slices():
    weights, advantage = torch.rand(2, 16, 8, generator=torch.Generator().manual_seed(0))
    per_env = ((weights.mean() - weights) * (advantage - advantage.mean())).mean(0)
    assert paired_gain(weights, advantage).sigma == pytest.approx(per_env.std().item(), rel=1e-4)
    one_env = paired_gain(weights.T.reshape(-1, 1), advantage.T.reshape(-1, 1))
    assert one_env.sigma == pytest.approx(per_env.std().item(), rel=1e-4)


def test_only_whole_episodes_count():
    rewards, done = torch.arange(12.0).view(6, 2), torch.zeros(6, 2, dtype=bool)
    done[1] = done[4, 1] = True
    assert whole_episodes(rewards, done, torch.tensor([True, False])).tolist() == [[2, 2], [21, 3]]


def test_episode_gain_is_a_difference_of_means_with_a_pooled_deviation():
    gain = episode_gain(np.array([[1.0, 10], [3, 20]]), np.array([[6.0, 5], [8, 5]]))
    assert gain == pytest.approx((5, math.sqrt(2), 15, "episodes"))
    assert episode_gain(np.array([[1.0, 10]]), np.array([[6.0, 5]])).sigma == 0


@pytest.mark.parametrize(
    ("ratio", "accepted", "mu"), [(0.0, True, 2.0), (-0.05, True, 0.8), (-0.1, True, 0.8), (-0.2, False, 0.5)]
)
def test_three_way_update(ratio, accepted, mu):
    rule = RadiusRule(-0.1, 0.0, 3.0, 0.8, 0.5, mu_min=0.1, mu_max=2.0, anneal=0.5, fixed_radius=None)
    assert (rule.accepts(ratio), rule.next_mu(1.0, ratio)) == (accepted, mu)


def test_ratio_is_never_nan():
    assert [gain_ratio(1, 3, 1), gain_ratio(0, 0, 0), gain_ratio(math.nan, 1, 1)] == [0.25, 0, -math.inf]
