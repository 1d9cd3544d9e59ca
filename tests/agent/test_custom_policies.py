"""A policy of the user's is trained as it is written, and stro's own compute what their `forward` does."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import distributions, nn

from stro import STRO
from stro.agent.policies.networks import MlpPolicy
from stro.agent.policies.shortcuts import OwnBridge, bridge_for
from stro.errors import InputError
from tests.agent.helpers import Hooks
from tests.toy_envs import Target

PLANE = spaces.Box(-1, 1, (2,))
QUICK = {"n_steps": 128, "gamma": 0.3}
seeds = pytest.mark.parametrize("seed", range(2))


def played(model, steps):
    actions = []
    model.learn(steps, Hooks(step=lambda callback: actions.append(callback.locals["actions"].copy())))
    return np.concatenate(actions)


def miss(model, env):
    return max(env.error(i, model.predict(cue, deterministic=True)[0]) for i, cue in enumerate(env.cues))


@pytest.mark.parametrize("base", [ActorCriticPolicy, MlpPolicy])
def test_an_action_that_the_policy_masks_is_never_played(base):
    env = Target()

    class Masking(base):
        def _get_action_dist_from_latent(self, latent):
            return self.action_dist.proba_distribution(self.action_net(latent) - 1e9 * torch.eye(3)[env.best[0]])

    model = STRO(Masking, env, seed=0, **QUICK)
    assert env.best[0] not in played(model, 1024)
    assert model.predict(env.cues[1], deterministic=True)[0] == env.best[1]


def test_forward_and_predict_values_are_the_policys_own():
    class Overriding(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            actions = super().forward(obs, deterministic)[0].clamp(max=1)
            return actions, self.predict_values(obs), self.evaluate_actions(obs, actions)[1]

        def predict_values(self, obs):
            return super().predict_values(obs) * 0 + 42

    model = STRO(Overriding, Target(), seed=0, **QUICK)
    assert played(model, 384).max() == 1
    assert (model.rollout_buffer.values == 42).all()


def test_a_policy_assigned_later_is_the_one_that_learns():
    env = Target()
    model = STRO("MlpPolicy", env, seed=0, **QUICK).learn(256)
    model.policy = ActorCriticPolicy(env.observation_space, env.action_space, lambda _: 0.0, net_arch=[9])
    assert miss(model.learn(1500), env) == 0


@seeds
def test_a_callback_may_replace_log_std_with_a_frozen_one(seed):
    def fix_noise(callback):
        callback.model.policy.log_std = nn.Parameter(torch.full((2,), -1.5), requires_grad=False)

    env = Target(action_space=PLANE)
    model = STRO("MlpPolicy", env, seed=seed, **QUICK).learn(3000, Hooks(start=fix_noise))
    assert miss(model, env) < 0.05 and (model.policy.log_std == -1.5).all()


def policy_with(make):
    class Noise(DiagGaussianDistribution):
        def proba_distribution(self, mean_actions, log_std):
            self.distribution = make(mean_actions, log_std.exp().expand_as(mean_actions))
            return self

    class Policy(ActorCriticPolicy):
        def __init__(self, *arguments, **named):
            super().__init__(*arguments, **named)
            self.action_dist.__class__ = Noise

    return Policy


@seeds
@pytest.mark.parametrize(
    "make",
    [distributions.Laplace, lambda mean, size: distributions.Beta(4 * size * mean.exp() + 1, 4 * size + 1)],
    ids=["Laplace", "Beta"],
)
def test_any_distribution_with_a_kl_learns_inside_the_radius(make, seed):
    env = Target(action_space=spaces.Box(0, 1, (2,)))
    model = STRO(policy_with(make), env, seed=seed, fixed_radius=0.05, **QUICK)
    observations = torch.tensor(np.array(env.cues))
    before = model.policy.get_distribution(observations).distribution
    after = model.learn(128).policy.get_distribution(observations).distribution
    assert 0.005 < distributions.kl_divergence(before, after).sum(1).mean() < 0.06
    assert miss(model.learn(2500), env) < 0.15


def test_a_distribution_without_a_kl_is_refused_in_words():
    policy = policy_with(lambda mean, size: distributions.StudentT(5.0, mean, size))
    with pytest.raises(InputError, match="torch has none for StudentT"):
        STRO(policy, Target(action_space=PLANE), **QUICK).learn(128)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize(
    "observation_space",
    [spaces.Box(5, 900, (2, 3)), spaces.MultiDiscrete([2, 3]), spaces.Dict(a=PLANE, b=spaces.Discrete(3))],
    ids=["box", "counted", "dict"],
)
def test_the_short_cuts_equal_forward(observation_space, use_sde):
    name = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    env = make_vec_env(lambda: Target(observation_space, spaces.Box(-3, 7, (2,))), 2)
    model = STRO(name, env, seed=0, n_steps=32, use_sde=use_sde).learn(256)
    observations = model.policy.obs_to_tensor(env.reset())[0]
    bridge = bridge_for(model.policy, observations)
    assert isinstance(bridge, OwnBridge)
    with torch.no_grad():
        actions, values, log_probs = model.policy(observations)
    outputs = bridge.outputs_under(bridge.slots.read(bridge.acting), observations)
    found = bridge.state_values(observations), bridge.family.log_prob(outputs, actions)
    torch.testing.assert_close(found, (values[:, 0], log_probs), atol=1e-4, rtol=1e-4)
