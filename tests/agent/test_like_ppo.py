"""Ordinary SB3 programs, run with both classes. What their callbacks, loggers and files show must agree."""

import csv
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from stro import STRO
from tests.agent.helpers import Hooks
from tests.toy_envs import Counter

# PPO's own arguments keep its updates short.
QUICK = {"n_steps": 64, "n_epochs": 1, "seed": 0}


def checkpoints_and_evaluations(algorithm, folder):
    evaluation = callbacks.EvalCallback(
        make_vec_env("Pendulum-v1"), eval_freq=100, n_eval_episodes=1, best_model_save_path=str(folder), verbose=0
    )
    model = algorithm("MlpPolicy", "Pendulum-v1", **QUICK)
    model.learn(400, [evaluation, callbacks.CheckpointCallback(100, str(folder))])
    steps = [algorithm.load(file).num_timesteps for file in sorted(folder.glob("rl_model*"))]
    return sorted(file.name for file in folder.iterdir()), steps, evaluation.n_calls, model.num_timesteps


def episode_ends(algorithm, _):
    seen = []

    def look(callback):
        ends = zip(callback.locals["dones"], callback.locals["infos"], strict=True)
        seen.extend((callback.num_timesteps, info["episode"]["l"], sorted(info)) for done, info in ends if done)

    model = algorithm("MlpPolicy", "Pendulum-v1", **QUICK).learn(640, Hooks(step=look))
    return seen, len(model.ep_info_buffer), type(model.get_env()), len(model.get_env().envs)


def order_of_events(algorithm, _):
    events = []
    hooks = {name: lambda c, name=name: events.append((name, c.num_timesteps)) for name in ("start", "step", "end")}
    model = algorithm("MlpPolicy", make_vec_env("CartPole-v1", 3), **QUICK).learn(200, Hooks(**hooks))
    model.learn(10, Hooks(**hooks), reset_num_timesteps=False)
    return events


def logged_columns(algorithm, folder):
    model = algorithm("MlpPolicy", "Pendulum-v1", **QUICK)
    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(320)
    wanted = ["rollout/ep_rew_mean", "time/fps", "train/approx_kl", "train/entropy_loss", "train/explained_variance"]
    wanted += ["train/loss", "train/n_updates", "train/policy_gradient_loss", "train/std", "train/value_loss"]
    with (folder / "progress.csv").open() as file:
        return [(row["time/total_timesteps"], [bool(row[key]) for key in wanted]) for row in csv.DictReader(file)]


def value_loss_in_a_callback(algorithm, _):
    seen = []
    look = Hooks(end=lambda callback: seen.append(callback.logger.name_to_value["train/value_loss"] > 0))
    algorithm("MlpPolicy", "CartPole-v1", **QUICK).learn(256, look)
    return seen


class Reusing(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        self.nested = getattr(self, "nested", {})
        self.nested["calls"] = self.calls
        return *result, {"nested": self.nested}


def kept_infos(algorithm, _):
    kept = []
    algorithm("MlpPolicy", Reusing(), **QUICK).learn(64, Hooks(step=lambda c: kept.append(c.locals["infos"])))
    return kept


def arguments_by_position(algorithm, _):
    model = algorithm("MlpPolicy", "CartPole-v1", 1e-3, 32, 16, 2, 0.9, 0.8, 0.1).learn(32)
    names = ("learning_rate", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "num_timesteps")
    return [getattr(model, name) for name in names], model.clip_range(1.0)


def saved_attributes(algorithm, folder):
    model = algorithm("MlpPolicy", "CartPole-v1", device="cuda", **QUICK).learn(64)
    model.kept, model.dropped = {"stage": 2}, 5
    model.save(folder / "model", exclude=["dropped"])
    loaded = algorithm.load(folder / "model", make_vec_env("CartPole-v1"), force_reset=False)
    reset = algorithm.load(folder / "model", make_vec_env("CartPole-v1"))
    same = np.array_equal(loaded._last_obs, model._last_obs)
    return loaded.kept, hasattr(loaded, "dropped"), same, reset._last_obs, loaded.num_timesteps, model.device.type


def wrapped_and_stopped(algorithm, folder):
    env = VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1", 2), 2))
    saving = callbacks.CheckpointCallback(150, str(folder), save_vecnormalize=True)
    model = algorithm("MlpPolicy", env, **QUICK).learn(10_000, [saving, callbacks.StopTrainingOnMaxEpisodes(1)])
    return model.num_timesteps, sorted(file.name for file in folder.iterdir()), model.get_vec_normalize_env() is env


class WithoutAttributes(DummyVecEnv):
    """As SuperSuit's vector environments are."""

    def has_attr(self, name):
        raise AttributeError("has_attr")


def a_sparse_vec_env(algorithm, _):
    env = WithoutAttributes([lambda: gym.make("CartPole-v1")] * 2)
    return algorithm("MlpPolicy", env, **QUICK).learn(200).num_timesteps


def export_by_hand(algorithm, _):
    model = algorithm("MlpPolicy", "Pendulum-v1", **QUICK).learn(512)
    observations, policy = np.float32([[1, 0, 7], [0, -1, -3]]), model.policy
    by_hand = policy.action_net(policy.mlp_extractor(torch.tensor(observations))[0]).detach().clamp(-2, 2)
    return np.allclose(by_hand, model.predict(observations, deterministic=True)[0], atol=1e-5)


PROGRAMS = [
    checkpoints_and_evaluations,
    episode_ends,
    order_of_events,
    logged_columns,
    value_loss_in_a_callback,
    kept_infos,
    arguments_by_position,
    saved_attributes,
    wrapped_and_stopped,
    a_sparse_vec_env,
    export_by_hand,
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_shows_the_same_under_both_classes(program, tmp_path_factory):
    expected, found = (program(algorithm, tmp_path_factory.mktemp("files")) for algorithm in (PPO, STRO))
    assert expected and found == expected


def test_ppos_own_arguments_give_one_warning_that_names_their_counterparts():
    with pytest.warns(UserWarning, match=r"(?s)learning_rate.*mu.*batch_size.*minibatch_size") as caught:
        STRO("MlpPolicy", "CartPole-v1", learning_rate=lambda left: 1e-3 * left, batch_size=32, gamma=0.9)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        STRO("MlpPolicy", "CartPole-v1", gamma=0.9, ent_coef=0.01)
