"""The bfloat16 pass, and the value that shares the CNN."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy

from stro import STRO
from stro.agent.policies.layers import SmallCnn, take_backgrounds
from stro.runs.baselines import ppo_trpo
from stro.trust_region.network import take
from tests.toy_envs import Target

SCREEN = spaces.Box(0, 255, (4, 40, 40), np.uint8)


def frames():
    return torch.randint(256, (32, *SCREEN.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def centred(kind):
    torch.manual_seed(0)
    policy = kind(SCREEN, spaces.Discrete(3), lambda _: 0.1, features_extractor_class=SmallCnn)
    take_backgrounds(policy, frames())
    return policy


def test_both_passes_give_the_first_layer_the_same_pixels():
    cnn, seen = centred(ActorCriticCnnPolicy).features_extractor, []
    cnn.cnn.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].float()))
    cnn(frames() / 255)
    cnn.forward_bytes(frames())
    torch.testing.assert_close(*seen, rtol=0, atol=1e-6)


def test_taking_rows_keeps_the_layout():
    images, rows = frames().contiguous(memory_format=torch.channels_last), torch.tensor([5, 1])
    assert take(images, rows).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(take(images, rows), torch.stack([images[5], images[1]]))


def test_ppos_quick_policy_agrees_with_sb3s(monkeypatch):
    monkeypatch.setattr(ppo_trpo, "prefers_bfloat16", lambda _: True)
    quick, plain = (centred(kind).predict_values(frames()) for kind in (ppo_trpo.QuickCnnPolicy, ActorCriticCnnPolicy))
    assert 0 < (quick - plain).norm() < 0.02 * plain.norm()


class Salaried(Target):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


def test_a_large_value_goes_into_the_bias_and_leaves_the_policy_open():
    env = Salaried(spaces.Box(0, 255, (1, 12, 12), np.uint8))
    model = STRO("CnnPolicy", env, seed=0, n_steps=32, gamma=0.9).learn(100 * 32)
    values = model.policy.predict_values(torch.tensor(np.array(env.cues)))
    assert values.flatten().tolist() == pytest.approx([10, 10], rel=0.02)
    assert model.policy.value_net.bias.item() == pytest.approx(10, rel=0.1)
