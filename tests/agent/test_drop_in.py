"""What a program written for SB3's PPO assumes."""

import copy
import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from stro import STRO
from stro.errors import SimulationError
from tests.agent.helpers import Hooks, weights
from tests.toy_envs import Counter, Target


def cartpole(**settings):
    return STRO("MlpPolicy", "CartPole-v1", **{"seed": 0, "n_steps": 64} | settings)


def test_an_id_with_n_steps_makes_one_env_and_whole_rollouts():
    counter = Hooks()
    model = cartpole().learn(100, counter)
    assert (model.n_envs, model.num_timesteps, counter.n_calls) == (1, 128, 128)


def test_callbacks_get_every_local_that_ppo_gives():
    names = ["obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones"]
    seen = {}
    for algorithm in (PPO, STRO):

        def look(callback, algorithm=algorithm):
            found = callback.locals
            seen[algorithm] = [(type(found[name]), found[name].shape, found[name].dtype) for name in names]
            seen[algorithm] += [found["n_steps"], found["n_rollout_steps"], found["total_timesteps"], found["infos"]]
            assert found["self"] is callback.model and found["rollout_buffer"].pos == found["n_steps"]
            with torch.no_grad():
                actions = torch.tensor(found["actions"])
                values, log_probs, _ = callback.model.policy.evaluate_actions(found["obs_tensor"], actions)
            torch.testing.assert_close((found["values"], found["log_probs"]), (values, log_probs), atol=1e-3, rtol=1e-4)

        algorithm("MlpPolicy", make_vec_env("Pendulum-v1", 2), n_steps=32, seed=0).learn(128, [Hooks(step=look)])
    assert seen[STRO] == seen[PPO]


@pytest.mark.parametrize("action_space", [spaces.Box(-3, 5, (2,)), spaces.MultiDiscrete([2, 3])])
def test_the_buffer_at_rollout_end_is_what_sb3_would_compute(action_space):
    checked = []

    def check(callback):
        model, buffer = callback.model, callback.model.rollout_buffer
        expected = copy.deepcopy(buffer)
        with torch.no_grad():
            last = model.policy.predict_values(torch.tensor(callback.locals["new_obs"]))
            observations, actions = (torch.tensor(x).flatten(0, 1) for x in (buffer.observations, buffer.actions))
            values, log_probs, _ = model.policy.evaluate_actions(observations, actions)
        expected.compute_returns_and_advantage(last, callback.locals["dones"])
        np.testing.assert_allclose(buffer.advantages, expected.advantages, atol=1e-4)
        np.testing.assert_allclose(buffer.returns, expected.returns, atol=1e-4)
        np.testing.assert_allclose(buffer.values.ravel(), values.ravel(), atol=1e-4)
        np.testing.assert_allclose(buffer.log_probs.ravel(), log_probs, atol=1e-4)
        checked.append(buffer.full)

    env = make_vec_env(lambda: Target(action_space=action_space, length=7), 3)
    STRO("MlpPolicy", env, n_steps=21, seed=0).learn(4 * 63, Hooks(end=check))
    assert checked == [True] * 4


def test_edited_advantages_steer_learning():
    def favour_the_last_action(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages += 10 * (buffer.actions[..., 0] == 2)

    env = Target()
    model = STRO("MlpPolicy", env, n_steps=64, gamma=0.3, seed=0).learn(1000, Hooks(end=favour_the_last_action))
    assert [model.predict(cue, deterministic=True)[0] for cue in env.cues] == [2, 2]


def test_a_buffer_class_of_ones_own_is_used():
    class Idle(RolloutBuffer):
        def compute_returns_and_advantage(self, last_values, dones):
            self.advantages[:] = 7

    assert (cartpole(rollout_buffer_class=Idle).learn(64).rollout_buffer.advantages == 7).all()


def test_sb3s_callbacks_and_logger(tmp_path):
    model = cartpole(tensorboard_log=str(tmp_path / "tb"))
    model.learn(64)
    assert list((tmp_path / "tb" / "STRO_1").iterdir())
    model.set_logger(configure(str(tmp_path), ["csv", "json", "stdout"]))
    evaluation = callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=100, best_model_save_path=str(tmp_path))
    every = [evaluation, callbacks.CheckpointCallback(150, str(tmp_path)), callbacks.StopTrainingOnMaxEpisodes(15)]
    model.learn(100_000, [*every, callbacks.LogEveryNTimesteps(90)])
    assert 150 < model.num_timesteps < 5000
    assert STRO.load(tmp_path / "best_model").num_timesteps % 100 == 0
    assert STRO.load(tmp_path / "rl_model_150_steps").num_timesteps == 150
    rows = [row for row in csv.DictReader((tmp_path / "progress.csv").open()) if row["train/verdict"]]
    assert 0 <= (model.num_timesteps - 1) // 64 - len(rows) <= 1  # as in PPO, the last update waits for a dump


def test_a_function_as_callback():
    assert cartpole().learn(640, lambda local, _: local["self"].num_timesteps < 70).num_timesteps == 70


def test_predict_and_save_agree_in_mid_rollout(tmp_path):
    model, seen = cartpole(), []

    def save(callback):
        if callback.n_calls == 150:
            model.save(tmp_path / "trial")
            seen.append(weights(model))

    model.learn(192, Hooks(step=save))
    assert torch.equal(weights(STRO.load(tmp_path / "trial")), seen[0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 4), 2)),
        lambda: VecMonitor(SubprocVecEnv([lambda: gym.make("CartPole-v1")] * 2, "fork")),
    ],
    ids=["normalised stack", "subprocesses"],
)
def test_vec_env_wrappers(wrap):
    env = wrap()
    model = STRO("MlpPolicy", env, seed=0).learn(12_000)
    assert model.get_env() is env
    assert evaluate_policy(model, env, 4)[0] > 100
    env.close()


def test_vec_normalize_over_integers_is_not_truncated():
    env = VecNormalize(make_vec_env(lambda: Target(spaces.Box(0, 200, (3,), np.uint8))))
    stored = STRO("MlpPolicy", env, n_steps=32).learn(32).rollout_buffer.observations
    assert stored.min() < 0 and (stored != stored.round()).any()


@pytest.mark.parametrize("by", ["set_parameters", "file", "load_state_dict"])
def test_weights_that_the_user_sets_stand(by, tmp_path):
    model, donor = cartpole().learn(256), cartpole(seed=1).learn(256)
    donor.save(tmp_path / "donor")
    if by == "load_state_dict":
        model.policy.load_state_dict(donor.policy.state_dict())
    else:
        model.set_parameters(donor.get_parameters() if by == "set_parameters" else str(tmp_path / "donor"))
    model.learn(640, Hooks(step=lambda callback: callback.n_calls < 10))
    assert torch.equal(weights(model), weights(donor))


def test_a_policy_that_ppo_trained_is_not_spoilt():
    donor = PPO("MlpPolicy", "CartPole-v1", n_steps=512, n_epochs=4, learning_rate=3e-3, seed=0).learn(2048)
    model = cartpole(n_steps=512, fixed_radius=1e-3)
    model.policy.load_state_dict(donor.policy.state_dict(), strict=False)
    observations = torch.tensor(model.learn(512).rollout_buffer.observations[:, 0])
    old, new = (each.policy.get_distribution(observations).distribution for each in (donor, model))
    assert torch.distributions.kl_divergence(old, new).mean() <= 1.01e-3


def test_frozen_weights_stay_frozen():
    model = cartpole().learn(128)
    first = model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    before, last = first.weight.clone(), model.policy.action_net.weight.clone()
    model.learn(256)
    assert torch.equal(first.weight, before) and not torch.equal(model.policy.action_net.weight, last)


def test_learning_in_pieces_equals_learning_at_once():
    whole, pieces = cartpole(anneal=0).learn(384), cartpole(anneal=0).learn(128)
    for _ in range(4):
        pieces.learn(64, reset_num_timesteps=False)
    assert torch.equal(weights(whole), weights(pieces))


def test_set_env_and_direct_calls():
    model = cartpole().learn(64)
    model.set_env(make_vec_env("CartPole-v1", 4))
    _, callback = model._setup_learn(1000, Hooks())
    before = weights(model)
    assert all(model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps) for _ in range(2))
    assert callback.locals["values"].shape == (4, 1)
    model.train()
    assert model.num_timesteps == 2 * 4 * 64 and not torch.equal(weights(model), before)


def test_attributes_changed_by_the_program_take_effect():
    entropies = []
    for bonus in (-1.0, 1.0):
        model = STRO("MlpPolicy", Target(action_space=spaces.Box(-1, 1, (2,))), n_steps=64, seed=0)
        model.ent_coef = bonus
        entropies.append(model.learn(640).last_update.entropy)
    assert entropies[0] + 0.2 < entropies[1]


def test_the_policy_saves_and_loads_alone(tmp_path):
    model = STRO("MlpPolicy", "Pendulum-v1", seed=0).learn(2048)
    model.policy.save(tmp_path / "policy.pt")
    observation, policy = np.ones(3, np.float32), type(model.policy).load(tmp_path / "policy.pt", "cpu")
    assert policy.predict(observation, deterministic=True)[0] == model.predict(observation, deterministic=True)[0]


def test_an_env_that_reuses_its_array_trains_the_same():
    found = [weights(STRO("MlpPolicy", Counter(4, reuse=reuse), n_steps=32, seed=0).learn(128)) for reuse in (0, 1)]
    assert torch.equal(*found)


@pytest.mark.parametrize(("fault", "what"), [("nan", "nan in its observation"), ("inf", "inf in its reward")])
def test_bad_data_is_traced_to_its_env_and_step(fault, what):
    envs = iter([Counter(), Counter(fault=fault)])
    model = STRO("MlpPolicy", make_vec_env(lambda: next(envs), 2), n_steps=16, seed=0)
    with pytest.raises(SimulationError, match=f"Environment 1 returned {what} at step 100"):
        model.learn(1000)
    assert weights(model).isfinite().all()


def test_unbounded_actions_are_refused_with_the_mend():
    env = Counter()
    env.action_space = spaces.Box(-np.inf, np.inf, (1,))
    with pytest.raises(ValueError, match="finite bounds"):
        STRO("MlpPolicy", env)


def test_learning_leaves_the_thread_count_alone():
    torch.set_num_threads(2)
    cartpole().learn(64)
    after = torch.get_num_threads()
    torch.set_num_threads(1)
    assert after == 2
