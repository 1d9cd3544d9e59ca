"""PPO with masks, memory or mixed actions, and as its users run it."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector

from stro import STRO
from stro.errors import InputError
from stro.runs.config import resolve_config
from stro.runs.train import resume, train
from stro.runs.trainee import Trainee
from stro.simulation.seeds import derive_seeds
from tests.runs.test_train import assert_same_run, config, crash_at
from tests.toy_envs import UNIT, Recall, Target


class MaskInObservation(Recall):
    observation_space = spaces.Dict(cue=Recall.observation_space, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def reset(self, **options):
        cue, info = super().reset(**options)
        return {"cue": cue, **info}, {}

    def step(self, action):
        cue, *outcome, info = super().step(action)
        return {"cue": cue, **info}, *outcome, {}


class Bits(Target):
    """The first bit must equal the cue."""

    def __init__(self):
        super().__init__(action_space=spaces.MultiBinary(3))

    def action_masks(self):
        return np.array([not self.cue, self.cue, 1, 1, 1, 1], bool)

    def step(self, action):
        assert action[0] == self.cue
        return super().step(action)


COUNTS = spaces.Box(0, 99, (2,), np.int64)
gym.register("MaskInObservation-v0", MaskInObservation, kwargs={"masked": True})
gym.register("Bits-v0", Bits)
gym.register("Counts-v0", lambda: Target(COUNTS))
gym.register("CountsAndFloats-v0", lambda: Target(spaces.Dict(counts=COUNTS, floats=UNIT)))

MASKED, LSTM = {"masks": True}, {"memory": "lstm"}
FORMS = {
    "info": ("Recall", MASKED | {"env_kwargs": {"masked": True}}, MaskablePPO),
    "observation": ("MaskInObservation-v0", MASKED, MaskablePPO),
    "method": ("Bits-v0", {}, MaskablePPO),
    "memory": ("Recall", LSTM | {"env_kwargs": {"length": 7}}, RecurrentPPO),
    "mixed": ("Mixed", {}, PPO),
    "mixed with memory": ("Mixed", LSTM, RecurrentPPO),
}


def trained(run_config):
    trainee = Trainee(run_config)
    trainee.model.set_random_seed(0)
    trainee.learn(CallbackList([]))
    return trainee


@pytest.mark.parametrize(("algorithm", "policy"), [(MaskablePPO, "MlpPolicy"), (RecurrentPPO, "MlpLstmPolicy")])
def test_each_ends_with_its_librarys_weights(algorithm, policy):
    masked, small = algorithm is MaskablePPO, {"n_steps": 64, "batch_size": 32, "n_epochs": 2}
    values = (MASKED if masked else LSTM) | small | {"env_kwargs": {"masked": masked}, "preset": "usual"}
    ours = trained(config("Recall", "ppo", steps=128, n_envs=1, **values))

    plain = make_vec_env(lambda: ActionMasker(Recall(masked=masked), lambda env: env._info()["action_mask"]))
    theirs = algorithm(policy, VecNormalize(plain), seed=0, device="cpu", **small)
    theirs.set_random_seed(0)
    plain._seeds = derive_seeds(0, 1)
    theirs.learn(128)
    assert torch.equal(*(parameters_to_vector(each.policy.parameters()).cpu() for each in (ours.model, theirs)))


@pytest.mark.parametrize(("algorithm", "values"), [(PPO, {}), (MaskablePPO, MASKED), (RecurrentPPO, LSTM)])
def test_the_usual_preset_is_the_librarys_defaults(algorithm, values):
    settings = resolve_config({"env": "CartPole-v1", "algo": "ppo", "preset": "usual"} | values).flat()
    defaults = {name: part.default for name, part in inspect.signature(algorithm).parameters.items()}
    shared = defaults.keys() & settings.keys() - {"env", "seed"}
    assert len(shared) > 10 and {key: settings[key] for key in shared} == {key: defaults[key] for key in shared}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_resumes_exactly(form, tmp_path):
    env, values, _ = FORMS[form]
    run = config(env, "ppo", steps=192, n_envs=2, **values)
    train(run, tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        train(run, tmp_path / "broken", crash_at(128))
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_memory_keeps_up_with_a_budget_that_ends_inside_a_rollout(tmp_path, monkeypatch):
    trainees = []
    monkeypatch.setattr("stro.runs.train.Trainee", lambda *given: trainees.append(Trainee(*given)) or trainees[0])
    train(config("Recall", "ppo", steps=1, n_envs=1, **LSTM), tmp_path)
    assert trainees[0].model._last_lstm_states.pi[0].any()


@pytest.mark.parametrize("form", FORMS)
def test_the_model_file_acts_as_the_baseline_does(form, tmp_path):
    env, values, algorithm = FORMS[form]
    trainee = trained(config(env, "ppo", steps=128, learning_rate=0.01, **values))
    assert type(trainee.model) is algorithm
    with trainee.accepted() as model:
        model.save(tmp_path / "model.zip")
    model, normalizer = STRO.load(tmp_path / "model.zip"), trainee.model.get_vec_normalize_env()
    normalizer.training, ours, theirs = False, None, None
    for _ in range(6):
        masks = {"action_masks": np.stack(normalizer.env_method("action_masks"))} if algorithm is MaskablePPO else {}
        observation = normalizer.get_original_obs()
        action, ours = model.predict(observation, ours, deterministic=True, **masks)
        expected, theirs = trainee.model.predict(normalizer.normalize_obs(observation), theirs, None, True, **masks)
        for one, other in zip(action, model.adapter.action(expected), strict=True):
            flat = (spaces.flatten(trainee.env.action_space, each) for each in (one, other))
            np.testing.assert_allclose(*flat, atol=1e-4)
        normalizer.step(expected)


@pytest.mark.parametrize(
    ("env", "algo", "values", "message"),
    [
        ("Bits-v0", "ppo", LSTM, "combines action masks with memory"),
        ("envs.workshop:Workshop-v0", "ppo", {}, "combines action masks with mixed actions"),
        ("Bits-v0", "trpo", {}, "TRPO does not support action masks"),
        ("Mixed", "trpo", LSTM, "TRPO does not support memory or mixed actions"),
    ],
)
def test_what_no_library_has_is_refused(env, algo, values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(config(env, algo, **values), tmp_path)
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.parametrize("env", ["Counts-v0", "CountsAndFloats-v0"])
def test_the_usual_preset_leaves_integers_alone(env):
    trainee = trained(config(env, "ppo", preset="usual", steps=128))
    seen, raw = trainee.model._last_obs, trainee.model.get_vec_normalize_env().get_original_obs()
    counts, raw_counts = (each["counts"] if isinstance(each, dict) else each for each in (seen, raw))
    assert counts.max() > 10 and np.array_equal(counts, raw_counts)
    with trainee.accepted() as model, torch.no_grad():
        ours, theirs = (
            policy.get_distribution(policy.obs_to_tensor(observations)[0]).distribution.logits.cpu()
            for policy, observations in ((model.policy, raw), (trainee.model.policy, seen))
        )
    torch.testing.assert_close(ours, theirs)
