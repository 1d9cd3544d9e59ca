"""STRO learns with every kind of space and network."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from stro import STRO
from stro.agent.policies.networks import policy_name
from stro.simulation.spaces import SpaceAdapter, has_images
from tests.agent.helpers import learn_and_log
from tests.toy_envs import Counter, Target

PAIR = Box(-1, 1, (2,))


def error_after_training(env, steps=3000, policy=None, **settings):
    inner = SpaceAdapter(env.observation_space, env.action_space).observation_space
    model = STRO(policy or policy_name(inner, has_images(inner)), env, seed=0, n_steps=128, gamma=0.3, **settings)
    assert all(update.kl <= update.radius for update in learn_and_log(model, steps))
    actions = [model.predict(cue, deterministic=True)[0] for cue in env.cues]
    assert all(env.action_space.contains(action) for action in actions)
    return max(env.error(cue, action) for cue, action in enumerate(actions))


@pytest.mark.parametrize(
    "space",
    [
        PAIR,
        Box(100, 300, (2, 2), np.float64),
        Box(-2, 3, (2,), np.int32),
        Box(0, 500, (1,), np.int64),
        Discrete(3),
        Discrete(3, start=-1),
        MultiDiscrete([2, 3]),
        MultiDiscrete([[2, 3], [2, 2]], start=[[1, 0], [-1, 5]]),
        MultiBinary(3),
        MultiBinary((2, 2)),
        Tuple([Discrete(2, start=1), MultiBinary(2)]),
        Dict(a=PAIR, b=Dict(c=Box(0, 5, ()))),
    ],
    ids=str,
)
def test_action_spaces(space):
    assert error_after_training(Target(action_space=space)) < 0.1


@pytest.mark.parametrize(
    "space",
    [
        Box(1000, 1002, (2, 2), np.float64),
        Box(0, 200, (3,), np.uint8),
        Box(-1, 1, ()),
        Discrete(3, start=5),
        MultiDiscrete([[2, 3], [2, 2]]),
        MultiBinary((2, 3)),
        Tuple([Discrete(3), PAIR]),
        Dict({"items": Discrete(4), "a.b": Dict(c=PAIR), "d": MultiDiscrete([2, 3])}),
        Box(0, 255, (7, 7, 3), np.uint8),
        Dict(image=Box(0, 255, (1, 12, 12), np.uint8), vector=PAIR),
    ],
    ids=lambda space: str(space)[:40],
)
def test_observation_spaces(space):
    assert error_after_training(Target(space), 2000) == 0


class Awkward(BaseFeaturesExtractor):
    """Layers that K-FAC does not know, or that behave differently in training mode."""

    def __init__(self, space):
        super().__init__(space, 16)
        self.gain = nn.Parameter(torch.ones(3))
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.PReLU(), nn.LayerNorm(16))

    def forward(self, observations):
        return self.layers(observations * self.gain)


class OwnPolicy(ActorCriticPolicy):
    def __init__(self, observation_space, action_space, lr_schedule, use_sde):
        super().__init__(observation_space, action_space, lr_schedule, net_arch=[16], use_sde=use_sde)


VARIANTS = {
    "shared extractor": {"policy_kwargs": {"features_extractor_class": Awkward}},
    "own extractors": {"policy_kwargs": {"features_extractor_class": Awkward, "share_features_extractor": False}},
    "elu": {"policy_kwargs": {"net_arch": {"pi": [16], "vf": [8, 8]}, "activation_fn": nn.ELU}},
    "linear": {"policy_kwargs": {"net_arch": [], "ortho_init": False}},
    "own class": {"policy": OwnPolicy},
    "gsde": {"use_sde": True, "sde_sample_freq": 1},
    "squashed gsde": {"use_sde": True, "sde_sample_freq": 1, "policy_kwargs": {"squash_output": True}},
    "paper": {"preset": "paper", "minibatch_size": 64},
}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_networks_and_variants(settings):
    assert error_after_training(Target(action_space=PAIR), **settings) < 0.1


def test_every_weight_of_an_unknown_layer_trains():
    model = STRO("MlpPolicy", Target(), seed=0, n_steps=64, policy_kwargs={"features_extractor_class": Awkward})
    before = {name: p.clone() for name, p in model.policy.named_parameters()}
    model.learn(640)
    assert [name for name, p in model.policy.named_parameters() if torch.equal(p, before[name])] == []


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_units_of_the_reward_do_not_matter(scale):
    assert error_after_training(Target(action_space=PAIR, reward_scale=scale)) < 0.1


def test_an_environment_that_never_ends():
    assert error_after_training(Target(length=None), estimator="episodes") == 0


def test_cartpole_from_a_bare_vec_env():
    model = STRO("MlpPolicy", DummyVecEnv([lambda: gym.make("CartPole-v1")] * 4), seed=0).learn(30_000)
    assert evaluate_policy(model, model.get_env(), warn=False)[0] >= 475


@pytest.mark.parametrize(("terminate", "expected"), [(None, 10.0), (1, 1.0)])
def test_a_time_limit_is_bootstrapped_and_a_true_end_is_not(terminate, expected):
    env = Counter(truncate=terminate or 8, terminate=terminate, constant=True)
    model = STRO("MlpPolicy", env, seed=0, n_steps=64, gamma=0.9).learn(2000)
    assert model.policy.predict_values(torch.ones(1, 1)).item() == pytest.approx(expected, rel=0.02)
    assert {episode["r"] for episode in model.ep_info_buffer} == {terminate or 8}
