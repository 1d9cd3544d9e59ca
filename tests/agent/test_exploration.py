"""The pull towards every action, the entropy floor, and the random walk before the first reward."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import bernoulli
from stable_baselines3.common.env_util import make_vec_env

from stro import STRO
from stro.trust_region.subproblem import Subproblem
from tests.agent.helpers import learn_and_log, weights

GAP = 0.3


class Road(gym.Env):
    """Pays for getting 32 places ahead in 64 steps, which a uniform policy all but never does."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.age = max(self.place + int(action) - 1, 0), self.age + 1
        crossed = self.place == 32
        return np.zeros(1, np.float32), float(crossed), crossed, self.age == 64, {}


@pytest.mark.parametrize(("floor", "pull", "score"), [(0, 0, 0), (0.5, 0, 1), (0, 0.05, 1)])
def test_the_walk_finds_a_reward_that_a_uniform_policy_does_not(floor, pull, score):
    settings = {"entropy_floor": floor, "exploration": pull, "gamma": 0.95, "fixed_radius": 0.03}
    model = STRO("MlpPolicy", Road(), seed=0, n_steps=128, **settings)
    model.learn(16_000)
    assert np.median([episode["r"] for episode in model.ep_info_buffer][-20:]) == score


def test_a_policy_that_has_learnt_something_does_not_walk():
    model = STRO("MlpPolicy", Road(), seed=0, n_steps=128, entropy_floor=0.5, exploration=0, normalize=False)
    model.policy.action_net.bias.data[0] = 2
    before = weights(model, actor_only=True)
    assert torch.equal(weights(model.learn(1280), actor_only=True), before)


def test_a_reward_ends_the_walk_and_a_stall_begins_it_again(monkeypatch):
    rewards = iter([0] * 70 + [1])  # in the third rollout
    env = gym.wrappers.TransformReward(Road(), lambda _: next(rewards, 0))
    model = STRO("MlpPolicy", env, seed=0, n_steps=32, entropy_floor=0.5, fixed_radius=1e-4)
    search, walks = Subproblem._search, []

    def stall_once(*arguments):
        walks.append(model._learner.surrogate.walk.wandering)
        return None if len(walks) == 4 else search(*arguments)

    monkeypatch.setattr(Subproblem, "_search", stall_once)
    model.learn(8 * 32)
    assert walks[:6] == [True, True, False, False, True, True]


class NoisyCoin(Road):
    """Each 1 pays GAP more than a 0, under unit noise."""

    def __init__(self, action_space):
        self.action_space = action_space

    def step(self, action):
        return np.zeros(1, np.float32), GAP * np.sum(action) + self.np_random.normal(), True, False, {}


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)], ids=str)
def test_entropy_settles_where_the_shortfalls_bonus_balances_the_gain(space):
    def share(logit):
        return bernoulli(expit(logit)).entropy() / np.log(2)

    balance = brentq(lambda logit: logit * (0.8 - share(logit)) - GAP, 0, 10)
    model = STRO(
        "MlpPolicy", NoisyCoin(space), seed=0, n_steps=512, entropy_floor=0.8, exploration=0, fixed_radius=0.02
    )
    log = learn_and_log(model, 10**9, step=lambda hooks: hooks.num_timesteps < 30 * 512)
    entropy = np.mean([update.entropy for update in log[15:]]) / np.prod(space.shape)
    assert entropy / np.log(2) == pytest.approx(share(balance), abs=0.07)


def test_the_pull_leaves_the_worse_action_the_share_where_it_balances_the_gain():
    pull = 0.2
    balance = brentq(lambda p: GAP * p * (1 - p) - pull * (0.5 - p), 0, 0.5)
    model = STRO("MlpPolicy", NoisyCoin(spaces.Discrete(2)), seed=0, n_steps=512, exploration=pull, anneal=0, mu=0.03)
    entropy = np.mean([update.entropy for update in learn_and_log(model, 30 * 512)[10:]])
    assert entropy == pytest.approx(bernoulli(balance).entropy(), abs=0.04)


class Bandit(Road):
    action_space, pay = spaces.Discrete(200), np.random.default_rng(0).permutation(200) / 200

    def step(self, action):
        return np.zeros(1, np.float32), self.pay[action], True, False, {}


@pytest.mark.parametrize("seed", range(3))
def test_one_of_the_four_best_of_200_arms_is_found(seed):
    model = STRO("MlpPolicy", make_vec_env(Bandit, 8), seed=seed).learn(20_000)
    assert Bandit.pay[model.predict(np.zeros(1), deterministic=True)[0]] >= 0.98
