import logging
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from typer.testing import CliRunner

import stro
from stro import STRO
from stro.agent.policies.networks import policy_name
from stro.cli.main import app
from stro.errors import InputError
from stro.runs.config import RunOptions, resolve_config
from stro.runs.export import export_onnx, export_run
from stro.runs.train import train
from stro.simulation.spaces import SpaceAdapter, is_image, leaves
from tests.toy_envs import Target

onnxruntime = pytest.importorskip("onnxruntime")

VECTOR = Box(-1, 1, (3,))
EVERY_OBSERVATION = Dict(
    {
        "channels last": Box(0, 255, (10, 8, 3), np.uint8),
        "é.x": Dict(far=Box(1e6, 1e6 + 10, (2, 2), np.float64), scalar=Box(-1, 1, ()), values=Discrete(3, start=5)),
        "parts": Tuple([MultiBinary((2, 2)), MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 7]])]),
        "counts": Box(-500, 500, (2,), np.int16),
    }
)
DISCRETE_PARTS = Dict(
    a=Tuple([Discrete(3, start=-1), MultiBinary(2)]),
    b=MultiDiscrete([[2, 3], [3, 2]], start=[[5, 0], [-2, 1]]),
    c=Box(-2, 3, (2,), np.int32),
)
CONTINUOUS_PARTS = Tuple([Box(-1, 2, (2, 2), np.float64), Box(0, 100, (2,), np.uint8), Box(-1, 1, ())])
CASES = {
    "large offset": (Box(1e5, 1e5 + 1, (3,)), Box(np.float32([-1, 3]), np.float32([1, 7])), {}),
    "starts": (Discrete(9, start=5), Discrete(3, start=-1), {}),
    "image": (Box(0, 255, (40, 36, 3), np.uint8), MultiBinary((2, 3)), {}),
    "nested, discrete actions": (EVERY_OBSERVATION, DISCRETE_PARTS, {}),
    "nested, continuous actions": (Tuple([Box(0, 255, (3, 8, 10), np.uint8), VECTOR]), CONTINUOUS_PARTS, {}),
    "squashed": (VECTOR, Box(-1, 3, (2,)), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
}


class Spaces(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def by_name(role, space, items):
    return {
        "/".join(map(str, (role, *path))): np.array([reduce(getitem, path, item) for item in items], leaf.dtype)
        for path, leaf in leaves(space, role)
    }


def lively_model(observation_space, action_space, **settings):
    """Untrained, but with statistics, and with actions that vary with the observation."""
    name = policy_name(SpaceAdapter(observation_space, action_space).observation_space, is_image(observation_space))
    model = STRO(name, Spaces(observation_space, action_space), seed=0, n_steps=8, **settings)
    policy = model.policy
    seen = [policy.obs_to_tensor(model.adapter.observation(one))[0] for one in samples(observation_space, 50)]
    if isinstance(seen[0], dict):
        batch = {key: torch.cat([one[key] for one in seen]) for key in seen[0]}
        policy.normalizer.absorb({key: value.float() for key, value in batch.items()})
    else:
        batch = torch.cat(seen)
        policy.normalizer.absorb(batch.float())
    with torch.no_grad():
        policy.action_net.weight *= 150
        latent = policy.mlp_extractor.forward_actor(policy.extract_features(batch))
        policy.action_net.bias -= policy.action_net.weight @ latent.mean(0)
    return model


def assert_matches_predict(model, file):
    session = onnxruntime.InferenceSession(file)
    observation_space, action_space = model.adapter.raw_observation_space, model.adapter.raw_action_space
    for count in 1, 50:
        observations = samples(observation_space, count)
        wanted = by_name("action", action_space, [model.predict(one, deterministic=True)[0] for one in observations])
        found = session.run(list(wanted), by_name("observation", observation_space, observations))
        for actual, expected in zip(found, wanted.values(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, strict=True)
    assert all(len(np.unique(actions, axis=0)) > 1 for actions in found)


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_space_matches_predict_quietly(case, tmp_path, capfd, recwarn):
    observation_space, action_space, settings = CASES[case]
    model = lively_model(observation_space, action_space, **settings)
    capfd.readouterr(), recwarn.clear()
    export_onnx(model, tmp_path / "policy.onnx")
    assert_matches_predict(model, tmp_path / "policy.onnx")
    assert capfd.readouterr() == ("", "") and not recwarn.list
    assert logging.root.manager.disable == logging.NOTSET
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    assert str(Path(stro.__file__).parent).encode() not in (tmp_path / "policy.onnx").read_bytes()


def test_the_command_exports_a_baseline_with_its_normalisation(tmp_path):
    train(resolve_config({"env": "Pendulum-v1", "algo": "ppo", "steps": 128, "n_envs": 1, "n_steps": 64}), tmp_path)
    file = tmp_path / "new folder" / "é.v1.onnx"
    result = CliRunner().invoke(app, ["export", str(tmp_path), "--onnx", str(file)])
    assert "observation: float32 [batch, 3]" in result.output
    assert_matches_predict(STRO.load(tmp_path), file)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"install ..\[onnx\]"):
        export_onnx(lively_model(VECTOR, VECTOR), tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    ("name", "cause"), [("model.zip", "must end in .onnx"), (".", "is a folder"), ("model.zip/a.onnx", "is a file")]
)
def test_a_wrong_target_is_refused_and_kept(name, cause, tmp_path):
    (tmp_path / "model.zip").write_text("precious")
    with pytest.raises(InputError, match=cause):
        export_onnx(lively_model(VECTOR, VECTOR), tmp_path / name)
    assert (tmp_path / "model.zip").read_text() == "precious"


def exported_actions(model, file, observations):
    export_onnx(model, file)
    return onnxruntime.InferenceSession(file).run(["action"], {"observation": observations})[0]


def test_the_file_takes_the_frames_that_reset_gives(tmp_path):
    env = Target(Box(0, 255, (40, 36, 3), np.uint8), VECTOR)
    STRO("CnnPolicy", env, seed=0, n_steps=16).learn(32).save(tmp_path / "model")
    model, frames = STRO.load(tmp_path / "model"), env.reset(seed=0)[0][None]
    found = exported_actions(model, tmp_path / "policy.onnx", frames)
    np.testing.assert_allclose(found, model.predict(frames, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("wrapper", ["VecNormalize", "NormalizeObservation"])
def test_the_normalisation_of_training_is_in_the_file_after_save_and_load(wrapper, tmp_path):
    def make():
        return Target(Box(100, 900, (3,)), VECTOR)

    raw = make().reset(seed=0)[0][None]
    env = VecNormalize(DummyVecEnv([make])) if wrapper == "VecNormalize" else NormalizeObservation(make())
    STRO("MlpPolicy", env, seed=0, n_steps=64).learn(512).save(tmp_path / "model")
    model, seen = STRO.load(tmp_path / "model"), np.float32((raw - env.obs_rms.mean) / np.sqrt(env.obs_rms.var + 1e-8))
    expected = model.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(exported_actions(model, tmp_path / "policy.onnx", raw), expected, atol=1e-4)
    assert np.abs(model.predict(raw, deterministic=True)[0] - expected).max() > 0.01


def test_a_model_that_describes_its_frames_transposed_takes_the_envs_own(tmp_path):
    """Format 1 stored the space that SB3 makes of images whose channels come last."""
    gym.register("Frames-v0", lambda: Target(Box(0, 255, (10, 8, 3), np.uint8), VECTOR))
    model = lively_model(Box(0, 255, (3, 10, 8), np.uint8), VECTOR)
    assert "[batch, 10, 8, 3]" in export_run(RunOptions(env="Frames-v0"), model, tmp_path / "policy.onnx")[0]
    assert_matches_predict(model, tmp_path / "policy.onnx")
