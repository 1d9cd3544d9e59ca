"""Masks, memory and mixed actions, through each thing that is done with a run."""

import json
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from stro.agent.playing import Pilot
from stro.errors import InputError
from stro.runs import distil
from stro.runs.evaluate import evaluate, open_run, playing_envs
from stro.runs.export import export_onnx
from stro.runs.folder import RunFolder
from stro.runs.prune import prune
from stro.runs.train import resume, train
from stro.runs.video import evaluate_on_video
from tests.runs.test_export import by_name
from tests.runs.test_train import assert_same_run, config, crash_at, rows

CASES = {
    "method": {"memory": "lstm"},
    "info": {"memory": "lstm"},
    "observation": {},
}


class Doors(gym.Env):
    """Choose an open door and a force. Choosing a shut one is an error. `source` says where the mask is."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = spaces.Dict(door=spaces.Discrete(4, start=1), force=spaces.Box(0, 2, (1,)))

    def __init__(self, source, render_mode=None):
        self.source, self.render_mode, sight = source, render_mode, spaces.Box(-1, 1, (2,))
        with_mask = spaces.Dict(sight=sight, action_mask=spaces.MultiBinary(4))
        self.observation_space = with_mask if source == "observation" else sight
        if source == "method":
            self.action_masks = lambda: self.open

    def _observe(self):
        self.open = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        sight = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        observation = {"sight": sight, "action_mask": self.open} if self.source == "observation" else sight
        return observation, {"action_mask": self.open} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe()

    def step(self, action):
        assert self.open[action["door"] - 1]
        self.age += 1
        observation, info = self._observe()
        return observation, float(action["door"] * action["force"][0]), self.age == 7, False, info

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


gym.register("Doors-v0", Doors)


def doors(source):
    values = {"env_kwargs": {"source": source}, "steps": 512, "eval_every": 256, "eval_episodes": 2}
    return config("tests.runs.test_masks_memory:Doors-v0", **values | CASES[source])


@pytest.fixture(scope="module", params=CASES)
def run(request, tmp_path_factory):
    train(doors(request.param), folder := tmp_path_factory.mktemp(request.param))
    return folder


@pytest.mark.parametrize("algo", ["stro", "ppo"])
def test_auto_is_settled_when_the_config_is_resolved(algo):
    assert config("Recall", algo, env_kwargs={"masked": True}).settings.masks is True
    assert config("Recall", algo, env_kwargs={"masked": True}, masks=False).settings.masks is False
    assert config("Recall", algo).settings.masks is False


def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path):
    stored = RunFolder(run).read_config()
    assert stored.settings.masks is True and len(rows(run / "evaluations.csv")) == 2
    with pytest.raises(ZeroDivisionError):
        train(doors(stored.options.env_kwargs["source"]), tmp_path, crash_at(384))
    resume(tmp_path, cores=1)
    assert_same_run(run, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["fresh_episodes_at"] == []


def test_the_video_shows_what_is_evaluated(run, tmp_path):
    pytest.importorskip("av")
    stored, model = open_run(run)
    assert evaluate_on_video(tmp_path / "a.mp4", model, stored.spec, 2) == evaluate(model, stored.spec, 2)


def test_the_exported_file_plays_an_episode_as_predict_does(run, tmp_path):
    stored, model = open_run(run)
    export_onnx(model, tmp_path / "policy.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    env, inputs = playing_envs(stored.spec, 3), {value.name for value in session.get_inputs()}
    pilot, state = Pilot(model, env), [np.zeros((1, 3, 64), np.float32)] * 2
    for _ in range(6):
        seen = pilot.observations
        given = {f"observation/{key}": seen[key] for key in seen} if isinstance(seen, dict) else {"observation": seen}
        given |= {"action_mask": np.array(env.get_attr("open"), bool), "state/hidden": state[0], "state/cell": state[1]}
        force, door, *after = session.run(None, {name: given[name] for name in inputs})
        wanted = by_name("action", Doors.action_space, pilot.step(deterministic=True)[0])
        np.testing.assert_array_equal(door, wanted["action/door"], strict=True)
        np.testing.assert_allclose(force, wanted["action/force"], atol=1e-5)
        np.testing.assert_allclose(after, pilot.state or [], atol=1e-5)
        state = after or state


def test_pruning_follows_masks_and_refuses_memory(run, tmp_path, monkeypatch):
    monkeypatch.setattr(distil, "VECTOR_EFFORT", (16, 1, 8))
    if RunFolder(run).read_config().settings.memory == "lstm":
        with pytest.raises(InputError, match="policy with memory"):
            prune(run, tmp_path / "sparse")
        assert not list(tmp_path.iterdir())
    else:
        result = prune(run, tmp_path / "sparse", 0.5, episodes=2)
        assert result.zeros >= result.weights / 2 and np.isfinite(result.sparse_returns).all()
