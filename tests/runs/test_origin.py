"""Runs that start from a trained policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from stro import STRO
from stro.errors import InputError
from stro.runs.evaluate import evaluate
from stro.runs.origin import open_origin
from stro.runs.sb3_import import from_sb3
from stro.runs.train import resume, train
from stro.simulation.registry import find_spec
from tests.runs.test_train import assert_same_run, config, crash_at

SMALL = {"n_envs": 2, "n_steps": 32, "cores": 1}
STATES = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)


def actions(model, observations=STATES):
    return model.predict(observations, deterministic=True)[0]


@pytest.fixture(scope="module")
def sb3(tmp_path_factory):
    """Pendulum's actions are not in [-1, 1], so stro's policy scales them and SB3's does not."""
    folder, env = tmp_path_factory.mktemp("sb3"), VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    ppo = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, policy_kwargs={"net_arch": [16]}, seed=0).learn(128)
    ppo.policy.action_net.weight.data *= 100
    env.obs_rms.count = 1e9  # as after a long run, so that a few more observations change nothing
    ppo.save(folder / "ppo")
    env.save(folder / "statistics.pkl")
    return folder, ppo, actions(ppo, env.normalize_obs(STATES))


def test_from_sb3_keeps_actions_noise_and_values(sb3):
    _, ppo, wanted = sb3
    model, env = from_sb3(ppo, "Pendulum-v1", n_steps=32), ppo.get_env()
    np.testing.assert_allclose(actions(model), wanted, atol=1e-5)
    values = ppo.policy.predict_values(torch.tensor(env.normalize_obs(STATES))) * np.sqrt(env.ret_rms.var)
    torch.testing.assert_close(model.policy.predict_values(torch.tensor(STATES)), values, atol=1e-3, rtol=1e-4)
    assert torch.equal(model.policy.log_std, ppo.policy.log_std) and model.learn(64).num_timesteps == 64


def test_from_sb3_keeps_memory():
    ppo, observations = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", seed=0), STATES[:1]
    model, states = from_sb3(ppo, gym.make("Pendulum-v1")), [None, None]
    for _ in range(3):
        played = [
            each.predict(observations, state, deterministic=True)
            for each, state in zip((ppo, model), states, strict=True)
        ]
        states = [state for _, state in played]
        np.testing.assert_allclose(played[0][0], played[1][0], atol=1e-6)


@pytest.mark.parametrize("algo", ["stro", "ppo"])
def test_a_run_starts_at_the_sb3_policy(algo, sb3, tmp_path):
    origin = open_origin(sb3[0] / "ppo", sb3[0] / "statistics.pkl", trusted=True)
    info = train(origin.config({"env": "Pendulum-v1", "algo": algo, "steps": 2} | SMALL), tmp_path, init=origin)
    np.testing.assert_allclose(actions(STRO.load(tmp_path)), sb3[2], atol=1e-5)
    assert sb3[2].std() > 0.1 and not info.untrained


def test_sb3_files_need_trust_and_their_statistics(sb3):
    with pytest.raises(InputError, match="--trusted"):
        open_origin(sb3[0] / "ppo.zip")
    with pytest.raises(InputError, match="--init-normalize"):
        open_origin(sb3[0] / "ppo.zip", trusted=True)
    with pytest.raises(InputError, match=r"not a file from VecNormalize\.save"):
        open_origin(sb3[0] / "ppo.zip", sb3[0] / "ppo.zip", trusted=True)


def test_a_run_inherits_its_task_and_networks_and_survives_an_early_crash(tmp_path):
    train(config("Recall", env_kwargs={"masked": True}, net_arch=[8], frame_stack=2, steps=256), tmp_path / "source")
    origin = open_origin(tmp_path / "source")
    longer = origin.config({"env_kwargs.length": 3, "steps": 192} | SMALL)
    assert longer.options.env_kwargs == {"masked": True, "length": 3} and longer.settings.net_arch == (8,)
    train(longer, tmp_path / "whole", init=origin)
    with pytest.raises(ZeroDivisionError):
        train(longer, tmp_path / "broken", crash_at(0), init=origin)
    (tmp_path / "source/model.zip").unlink()
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    for values, message in [({"net_arch": [9]}, r"net_arch is \[9\], but"), ({"frame_stack": 3}, "observation space")]:
        with pytest.raises(InputError, match=message):
            origin.config(values)


def test_a_model_that_was_trained_behind_vec_normalize_keeps_its_score(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = STRO("MlpPolicy", env, n_steps=64, seed=0).learn(192)
    model.save(tmp_path / "model.zip")
    origin = open_origin(tmp_path / "model.zip")
    train(origin.config({"env": "Pendulum-v1", "steps": 2} | SMALL), tmp_path / "run", init=origin)
    started, spec = STRO.load(tmp_path / "run"), find_spec("Pendulum-v1")
    usual = np.float32(env.obs_rms.mean + 0.3 * STATES * np.sqrt(env.obs_rms.var))
    np.testing.assert_allclose(actions(started, usual), actions(model, env.normalize_obs(usual)), atol=1e-4)
    scores = [evaluate(each, spec, 2, max_steps=20).mean for each in (started, origin.model)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
