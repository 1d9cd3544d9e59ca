import json
import shutil
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

from stro.cli.main import app
from stro.errors import InputError
from stro.runs.train import train
from tests.runs.test_train import config
from tests.toy_envs import Recall

ENV = "tests.cli.test_shipping:Shown-v0"


class Shown(Recall):
    """Pays `prize` at the end, whatever is done."""

    drawn: ClassVar = []

    def __init__(self, prize=0.96, modes=("human",), render_mode=None):
        super().__init__()
        self.prize, self.render_mode, self.metadata = prize, render_mode, {"render_modes": modes, "render_fps": 1000}

    def step(self, action):
        observation, _, done, *_ = super().step(action)
        if self.render_mode == "human":
            self.render()
        return observation, self.prize * done, done, False, {"is_success": self.cue == 1, "cost": 2}

    def render(self):
        self.drawn.append(self.render_mode)
        return np.zeros((4, 6, 3), np.uint8)


gym.register("Shown-v0", lambda **arguments: Shown(**arguments))


def stro(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(config(ENV, steps=8, frame_stack=2), folder := tmp_path_factory.mktemp("run"))
    return folder


def test_eval_shows_digits_and_info_on_changed_settings(run):
    assert "return 0.9600 ± 0.0000" in (text := stro("eval", run)) and "info/cost: 2.000" in text
    result = json.loads(stro("eval", run, "--set", "env_kwargs.prize=3", "--json"))
    assert result["mean"] == 3 and 0 < result["success_rate"] == np.mean([i["is_success"] for i in result["infos"]]) < 1
    with pytest.raises(InputError, match="cannot change gamma"):
        stro("eval", run, "--set", "gamma=0.5")


def test_a_bare_model_needs_its_env_only_to_play(run, tmp_path):
    model = shutil.copy(run / "model.zip", tmp_path)
    with pytest.raises(InputError, match="--env ID"):
        stro("eval", model)
    assert stro("eval", model, "--env", ENV, "--set", "frame_stack=2") == stro("eval", run)
    pytest.importorskip("onnxscript")
    assert "observation: float32 [batch, 4]" in stro("export", model, "--onnx", tmp_path / "a.onnx")
    assert "last 2 observations" in stro("export", run, "--onnx", tmp_path / "a.onnx")


@pytest.mark.parametrize(("mode", "pictures"), [("human", 8), ("rgb_array", 10)])
def test_watching_draws_every_episode_and_changes_none(mode, pictures, run, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(Shown, "drawn", [])
    words = ["eval", run, "--episodes", 2, "--json", "--set", f"env_kwargs.modes=[{mode}]"]
    assert stro(*words, "--watch").splitlines()[-1] == stro(*words).strip() and Shown.drawn == [mode] * pictures
