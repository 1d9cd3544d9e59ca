import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from torch.nn.utils import parameters_to_vector

from stro import STRO
from stro.errors import InputError
from stro.runs.config import resolve_config
from stro.runs.train import resume, train
from stro.runs.trainee import Trainee
from stro.simulation.seeds import derive_seeds
from tests.runs.test_peers import trained
from tests.runs.test_train import assert_same_run, crash_at, rows
from tests.toy_envs import UNIT, Target

SIGHT = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), speed=UNIT)
gym.register("Sight-v0", lambda: Target(SIGHT, UNIT))
SMALL = {"net_arch": [8], "batch_size": 8, "learning_starts": 20, "n_steps": 10, "checkpoint_seconds": 0, "steps": 50}


def config(env="Pendulum-v1", **values):
    return resolve_config({"env": env, "algo": "sac", "cores": 1} | values)


def test_it_ends_with_sb3s_weights_and_its_model_file_acts_alike(tmp_path):
    ours = trained(config(steps=110))
    plain = make_vec_env("Pendulum-v1")
    theirs = SAC("MlpPolicy", plain, seed=0, device="cpu")
    theirs.set_random_seed(0)
    plain._seeds = derive_seeds(0, 1)
    theirs.learn(110)
    assert theirs._n_updates == 10
    assert torch.equal(*(parameters_to_vector(each.policy.parameters()).cpu() for each in (ours.model, theirs)))

    with ours.accepted() as model:
        model.save(tmp_path / "model.zip")
    observations, actions = np.random.default_rng(0).normal(size=(20, 3)), []
    for each in (STRO.load(tmp_path / "model.zip", device="cpu"), theirs):
        torch.manual_seed(0)
        actions.append([each.predict(observations, deterministic=noiseless)[0] for noiseless in (True, False)])
    np.testing.assert_allclose(*actions, atol=1e-5)


@pytest.mark.parametrize(
    ("crash", "values"),
    [(20, {}), (40, {"buffer_size": 25, "normalize": True, "ent_coef": 0.1, "n_envs": 2, "eval_every": 20})],
)
def test_it_resumes_exactly(crash, values, tmp_path):
    run = config("tests.toy_envs:Counter-v0", env_kwargs={"truncate": 7}, eval_episodes=1, **SMALL | values)
    train(run, tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        train(run, tmp_path / "broken", crash_at(crash))
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert len(rows(tmp_path / "whole/updates.csv")) <= 3


def test_it_takes_images_beside_normalised_numbers(tmp_path):
    train(config("Sight-v0", **SMALL | {"steps": 21, "normalize": True}), tmp_path)
    assert resume(tmp_path, steps=22).steps == 22 and len(rows(tmp_path / "updates.csv")) == 2


def test_a_run_that_ends_between_updates_loses_no_step_when_it_is_extended(tmp_path, monkeypatch):
    trainees = []
    monkeypatch.setattr("stro.runs.train.Trainee", lambda *given: trainees.append(Trainee(*given)) or trainees[-1])
    train(config("tests.toy_envs:Counter-v0", **SMALL | {"steps": 30, "train_freq": 4}), tmp_path)
    resume(tmp_path, steps=60)
    replay = trainees[-1].model.replay_buffer
    assert replay.observations[: replay.size()].ravel().tolist() == list(range(60))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"env": "CartPole-v1"}, "does not support discrete actions"),
        ({"memory": "lstm"}, "does not support memory"),
        ({"gae_lambda": 0.5}, "does not use gae_lambda"),
        ({"steps": 10**12, "buffer_size": 10**12}, "Lower buffer_size"),
    ],
)
def test_what_it_cannot_do_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        Trainee(config(**values))
