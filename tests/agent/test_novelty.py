"""The pull towards unusual observations, before a task has paid."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from stro import STRO
from stro.agent.surrogates.novelty import payments


class Ledge(gym.Env):
    """A line of places with nothing to find. Each step beyond the fourth from the middle costs 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)

    def __init__(self, unit=1.0, origin=0.0):
        self.unit, self.origin, self.places = unit, origin, []

    def _seen(self):
        return np.float32([self.place * self.unit + self.origin, 0.1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return self._seen(), {}

    def step(self, action):
        self.places.append(self.place)
        self.place, self.age = self.place + int(action) - 1, self.age + 1
        return self._seen(), -float(abs(self.place) > 4), False, self.age == 40, {}


def novelty_of(model):
    return model._learner.surrogate.novelty


@pytest.mark.parametrize(
    ("rewards", "end", "count"),
    [
        ([0, 0, 0, 0], True, 0),
        ([-1, -100, -1, -1], False, 0),
        ([5, 4, 5, 5], False, 0),
        ([0, 1, 0, 0], False, 1),
        ([-1, -100, -1, -1], True, 1),
        ([1, 1, 1, 1], True, 4),
    ],
)
def test_payments_are_prizes_and_ends_that_matter(rewards, end, count):
    assert payments(SimpleNamespace(rewards=torch.tensor(rewards), ends=torch.tensor([False] * 3 + [end]))) == count


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e6, 1e7)])
def test_novelty_is_the_log_of_the_squared_z_score_in_any_units(unit, origin):
    model = STRO("MlpPolicy", env := Ledge(unit, origin), seed=0, n_steps=64).learn(128)
    asked = np.array([0, 3, -7])
    observations = torch.tensor([[place * unit + origin, 0.1] for place in asked], dtype=torch.float32)
    expected = np.log1p((asked - np.mean(env.places)) ** 2 / np.var(env.places))
    assert novelty_of(model)._of(observations, observations) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_pull_gives_way_where_all_that_is_unusual_is_bad(seed):
    model = STRO("MlpPolicy", make_vec_env(Ledge, 8), seed=seed).learn(12_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-40:]) > -0.5  # a uniform policy loses about 8


def test_a_policy_that_has_learnt_something_is_not_pulled():
    blank, leaning = (STRO("MlpPolicy", Ledge(), seed=0, n_steps=64) for _ in range(2))
    leaning.policy.action_net.bias.data[1] = 3
    assert novelty_of(blank.learn(128)).weight > 0 == novelty_of(leaning.learn(128)).weight


@pytest.mark.parametrize("seed", range(4))
def test_the_cliffs_goal_is_found(seed):
    model = STRO("MlpPolicy", "CliffWalking-v1", n_envs=8, seed=seed).learn(20_000)
    assert np.median([episode["r"] for episode in model.ep_info_buffer]) >= -20
