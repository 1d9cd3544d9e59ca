"""Units, and one wild number, make no difference to what is learnt."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from stro import STRO

UNITS = dict.fromkeys(["observation", "action", "reward"], (1.0, 0.0))


class Point(gym.Env):
    """x' = x + 0.3u in the plane, at a cost of |x|². `units` hold a scale and a shift, in multiples of that scale."""

    def __init__(self, units=UNITS, wild=None):
        self.units, self.wild, self.calls, self.costs = units, wild or {}, 0, []
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(*(self._out("action", np.full(2, end)) for end in (-1, 1)), dtype=np.float64)

    def _out(self, kind, value):
        scale, shift = self.units[kind]
        return scale * (self.wild.get((kind, self.calls), 0) + value + shift)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.age = self.np_random.uniform(-1, 1, 2), 0
        return self._out("observation", self.x), {}

    def step(self, action):
        scale, shift = self.units["action"]
        self.x, self.age, self.calls = self.x + 0.3 * (action / scale - shift), self.age + 1, self.calls + 1
        self.costs.append(self.x @ self.x)
        return self._out("observation", self.x), self._out("reward", -self.costs[-1]), False, self.age == 25, {}


def curve(surrogate, steps, seed=0, units=UNITS, wild=None):
    """The mean cost of a step in each quarter of the run. Only the first environment is wild."""
    envs = iter([Point(units, wild), *(Point(units) for _ in range(7))])
    env = make_vec_env(lambda: next(envs), 8)
    STRO("MlpPolicy", env, surrogate=surrogate, gamma=0.95, first_rollout=128, seed=seed).learn(steps)
    return np.mean(env.get_attr("costs"), 0)[: steps // 8].reshape(4, -1).mean(1)


both = pytest.mark.parametrize("surrogate", ["sampled", "learned"])


@both
@pytest.mark.parametrize("seed", range(3))
def test_scaling_and_shifting_leave_the_curve_as_it_was(surrogate, seed):
    rng = np.random.default_rng(seed)
    units = {kind: (10 ** rng.uniform(-8, 8), rng.uniform(-100, 100)) for kind in UNITS}
    expected = curve(surrogate, 2048, seed)
    assert expected[-1] < 0.5 * expected[0]
    np.testing.assert_allclose(curve(surrogate, 2048, seed, units), expected, rtol=0.1)


@both
@pytest.mark.parametrize(
    "wild", [{("observation", 3): 9999}, {("observation", 300): -1e9}, {("reward", 3): 1e9}, {("reward", 300): -1e6}]
)
def test_one_wild_number_costs_little(surrogate, wild):
    assert curve(surrogate, 6144, wild=wild)[-1] < 0.1  # doing nothing costs 0.67


class Bell(Point):
    """Pays on a bell curve round the goal. The first rewards are as faint as its far tail, near 1e-42."""

    def step(self, action):
        observation, cost, *rest = super().step(action)
        return observation, np.exp(cost * 2 - 96 * (self.calls < 140)), *rest


@both
@pytest.mark.parametrize("seed", range(2))
def test_rewards_that_begin_vanishingly_small_are_learnt_from(surrogate, seed):
    env = make_vec_env(Bell, 8)
    STRO("MlpPolicy", env, surrogate=surrogate, gamma=0.95, first_rollout=128, seed=seed).learn(8192)
    assert np.mean(np.mean(env.get_attr("costs"), 0)[-200:]) < 0.15
