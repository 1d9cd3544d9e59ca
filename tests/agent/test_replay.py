import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from stro import STRO
from tests.toy_envs import Counter


@pytest.mark.parametrize("ending", [{"truncate": 5}, {"terminate": 5}, {}])
@pytest.mark.parametrize("window", [0, 50, 1000])
def test_each_row_is_followed_by_its_own_successor(ending, window):
    """The observation is the age, so a true successor is older by one."""
    model = STRO("MlpPolicy", make_vec_env(lambda: Counter(**ending), 3), n_steps=7, critic_window=window, seed=0)
    replay = model.learn(10 * 21)._learner.surrogate.critic.replay
    ages, facts = replay.segments(torch.arange(len(replay)), 1)
    (age, next_age), (reward, is_step, follows) = ages.view(2, -1), facts[0].T
    assert torch.equal(next_age[follows == 1], age[follows == 1] + 1)
    assert torch.equal(reward, is_step)
    assert set(age[(is_step == 1) & (follows == 0)].tolist()) == ({4} if "terminate" in ending else set())
    assert is_step.sum() == 210 if window == 1000 else len(replay) <= max(window, 35)


def test_the_critic_finds_the_values_of_a_countdown():
    model = STRO("MlpPolicy", Counter(terminate=6), n_steps=64, gamma=0.9, seed=0).learn(3000)
    values = model.policy.predict_values(torch.arange(6.0)[:, None]).detach().flatten()
    np.testing.assert_allclose(values, (1 - 0.9 ** np.arange(6, 0, -1)) / 0.1, rtol=0.02)


def test_a_sudden_large_reward_does_not_wreck_the_critic():
    env = Counter(terminate=6, reward=1e-9)
    model = STRO("MlpPolicy", env, n_steps=64, gamma=0.9, critic_window=0, seed=0).learn(640)
    env.reward = 1e6
    values = model.learn(3000).policy.predict_values(torch.arange(6.0)[:, None]).detach().flatten()
    np.testing.assert_allclose(values, 1e6 * (1 - 0.9 ** np.arange(6, 0, -1)) / 0.1, rtol=0.05)
