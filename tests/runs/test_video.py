import json
import os
import subprocess
import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from stro import STRO
from stro.errors import InputError
from stro.runs import opengl, video
from stro.runs.config import resolve_config
from stro.runs.evaluate import evaluate
from stro.runs.train import train
from stro.runs.video import evaluate_on_video
from stro.simulation.registry import find_spec, make_env

av = pytest.importorskip("av")


class Lamp(gym.Env):
    """Its brightness is the return so far. The picture has odd sides."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = gym.spaces.Box(0, 255, (1,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, fps=10, fails_at=np.inf):
        self.render_mode, self.fails_at = render_mode, fails_at
        self.metadata = self.metadata | {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.total = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.total += (reward := int(self.np_random.integers(5, 15) + 10 * action))
        return np.float32([self.total]), reward, self.total > 180, False, {}

    def render(self):
        return None if self.total > self.fails_at else np.full((401, 33, 3), self.total, np.uint8)


def lamp(**kwargs):
    return STRO("MlpPolicy", Lamp(), seed=0), EnvSpec("Lamp-v0", Lamp, kwargs=kwargs)


def untrained(env_id, policy="MlpPolicy"):
    return STRO(policy, env_id, seed=0, n_steps=8, cores=1), find_spec(env_id)


def read(file):
    with av.open(file) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return frames, container.streams.video[0].average_rate


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("max_steps", [None, 4])
def test_the_video_shows_the_first_reported_episode_and_changes_no_return(max_steps, tmp_path):
    arguments, before = (*lamp(), 12, 3, False, max_steps), dict(os.environ)
    result = evaluate_on_video(tmp_path / "é b.mp4", *arguments)
    frames, rate = read(tmp_path / "é b.mp4")
    assert result == evaluate(*arguments)
    assert (len(frames), rate) == (result.lengths[0] + 1, 10)
    assert [frames[0].mean(), frames[-1].mean()] == pytest.approx([0, result.returns[0]], abs=2)
    assert os.environ == before


def test_a_quick_environment_plays_in_real_time(tmp_path):
    result = evaluate_on_video(tmp_path / "a.mp4", *lamp(fps=125), 1)
    frames, rate = read(tmp_path / "a.mp4")
    assert (len(frames), rate) == (1 + np.ceil(result.lengths[0] / 4), 125 / 4)


def test_a_failure_keeps_the_old_file(tmp_path):
    (file := tmp_path / "a.mp4").write_text("old")
    with pytest.raises(InputError, match=r"render\(\) to return uint8"):
        evaluate_on_video(file, *lamp(fails_at=50))
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


def test_classic_control_from_the_command_line_prints_only_json(tmp_path):
    train(resolve_config({"env": "CartPole-v1", "steps": 16, "n_envs": 1, "n_steps": 8}), tmp_path)
    command = [sys.executable, "-m", "stro", "eval", tmp_path, "--json", "--max-steps=8", "--video", tmp_path / "a.mp4"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    frames, _ = read(tmp_path / "a.mp4")
    assert len(frames) == 1 + np.ceil(json.loads(done.stdout)["lengths"][0] / 2) and not done.stderr
    assert frames[0].shape == (400, 600, 3) and frames[0].std() > 10


def test_atari_with_sticky_actions_is_filmed_in_colour_to_the_end(tmp_path):
    arguments = (*untrained("ALE/Breakout-v5", "CnnPolicy"), 2, 1, False)
    result = evaluate_on_video(tmp_path / "a.mp4", *arguments)
    frames, _ = read(tmp_path / "a.mp4")
    assert not result.capped[0] and len(frames) == result.lengths[0] + 1
    assert frames[0].shape == (420, 320, 3) and np.ptp(frames[0], axis=2).max() > 100


def test_mujoco_draws_with_no_display_and_the_camera_follows_the_robot(tmp_path, monkeypatch):
    def make_then_move(spec, render_mode=None):
        env = make_env(spec, render_mode)
        if render_mode:
            monkeypatch.setattr(env, "step", lambda action, step=env.step: move(env.unwrapped) or step(action))
        return env

    def move(hopper):
        hopper.data.qpos[0] += 2

    monkeypatch.setattr(video, "make_env", make_then_move)
    try:
        evaluate_on_video(tmp_path / "a.mp4", *untrained("Hopper-v5"), 1, max_steps=4)
    except InputError as error:
        if "finds no OpenGL" not in str(error):
            raise
        pytest.skip(str(error))
    frames, _ = read(tmp_path / "a.mp4")
    brown = [(frame[..., 0] > frame[..., 2] + 40.0).sum() for frame in frames]
    assert len(frames) == 2 and min(brown) > 1000
    assert "MUJOCO_GL" not in os.environ


@pytest.mark.skipif(sys.platform != "linux", reason="other systems bring their own OpenGL")
@pytest.mark.parametrize(("chosen", "mend"), [("", "MUJOCO_GL.*libosmesa6"), ("egl", "MUJOCO_GL=egl. Unset.*libegl1")])
def test_without_opengl_the_error_names_the_package(chosen, mend, tmp_path, monkeypatch):
    arguments = untrained("InvertedPendulum-v5")
    monkeypatch.setattr(opengl, "PROBE", "raise OSError")
    monkeypatch.setenv("MUJOCO_GL", chosen)
    with pytest.raises(InputError, match=mend):
        evaluate_on_video(tmp_path / "a.mp4", *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["av", "pygame"])
def test_a_missing_package_names_the_extra(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"{package}.*install ..\[video\]"):
        evaluate_on_video(tmp_path / "a.mp4", *untrained("CartPole-v1"))


def test_an_environment_that_does_not_draw_is_refused(tmp_path):
    with pytest.raises(InputError, match="rgb_array"):
        evaluate_on_video(tmp_path / "a.mp4", *untrained("envs.regulator:Regulator-v0"))
