"""The baselines that we publish learn exactly what their libraries learn on SB3's own vector environment."""

from functools import partial

import pytest
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector

from stro.agent.resources import threads
from stro.runs.config import resolve_config
from stro.runs.trainee import Trainee
from stro.simulation.seeds import derive_seeds

WIDE = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "log_std_init": -2, "ortho_init": False}
HOPPER_PPO = partial(
    PPO,
    n_steps=512,
    batch_size=32,
    n_epochs=5,
    gae_lambda=0.99,
    learning_rate=9.81e-5,
    ent_coef=2.3e-3,
    vf_coef=0.84,
    max_grad_norm=0.7,
    policy_kwargs=WIDE,
)
ZOO_TRPO = partial(TRPO, n_steps=1024, cg_max_steps=25, n_critic_updates=20)


# Hopper's episodes terminate, and Swimmer's are truncated.
@pytest.mark.parametrize(
    ("algo", "env", "n_envs", "gamma", "make"),
    [("ppo", "Hopper-v5", 1, 0.999, HOPPER_PPO), ("trpo", "Swimmer-v5", 2, 0.9999, ZOO_TRPO)],
)
def test_a_zoo_baseline_ends_with_its_librarys_weights(algo, env, n_envs, gamma, make):
    steps = 1024 * n_envs
    ours = Trainee(resolve_config({"env": env, "algo": algo, "preset": "zoo", "steps": steps, "cores": 1}))
    ours.model.set_random_seed(0)
    ours.learn(CallbackList([]))

    plain = make_vec_env(env, n_envs)
    with threads(1):
        theirs = make("MlpPolicy", VecNormalize(plain, gamma=gamma), gamma=gamma, seed=0, device="cpu")
        initial = parameters_to_vector(theirs.policy.parameters())
        theirs.set_random_seed(0)
        plain._seeds = derive_seeds(0, n_envs)
        theirs.learn(steps)

    expected = parameters_to_vector(theirs.policy.parameters())
    assert not torch.equal(expected, initial)
    assert torch.equal(parameters_to_vector(ours.model.policy.parameters()).cpu(), expected)
