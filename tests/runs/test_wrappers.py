import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from stro.errors import InputError
from stro.runs.evaluate import evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.train import resume, train
from stro.simulation.frame_stack import FrameStack
from stro.simulation.registry import make_env
from tests.runs.test_train import assert_same_run, config, crash_at, rows
from tests.toy_envs import Target

LIMIT = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 5}}


def test_wrappers_apply_in_workers_resume_and_evaluation(tmp_path):
    wrapped = config(wrappers=[LIMIT], frame_stack=3, steps=96, n_steps=6, cores=2)
    with pytest.raises(ZeroDivisionError):
        train(wrapped, tmp_path / "broken", crash_at(72))
    resume(tmp_path / "broken", cores=1)
    train(config(wrappers=[LIMIT], frame_stack=3, steps=96, n_steps=6), tmp_path / "whole")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert {row["length"] for row in rows(tmp_path / "whole/episodes.csv")} == {"5"}
    stored, model = open_run(tmp_path / "whole")
    assert model.observation_space.shape == (12,) and evaluate(model, stored.spec, 2).lengths == [5, 5]

    file = RunFolder(tmp_path / "whole").config_file
    file.write_text("".join(line for line in file.open() if not line.startswith("wrappers")))
    with pytest.raises(InputError, match="no line for wrappers"):
        open_run(tmp_path / "whole")


def test_wrappers_go_around_those_of_the_entry_point():
    assert make_env(config("Offset", frame_stack=2).spec).reset(seed=0)[0].round().tolist() == [0] * 4 + [1000] * 4


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("os:system", "not a subclass of gymnasium's Wrapper"),
        ("gymnasium:make", "not a subclass"),
        ("gymnasium.wrappers.TimeLimit", "write gymnasium.wrappers:TimeLimit"),
        ("gymnasium.wrappers:TimeLimt", "Did you mean TimeLimit"),
        ("gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("gymnasium.wrappers:TimeLimit(5)", "write module:Class"),
        ("gymnasium.wrappers:GrayscaleObservation", "Cannot wrap CartPole-v1"),
        ("gymnasium.wrappers:NormalizeObservation", "would lose"),
    ],
)
def test_a_wrong_wrapper_is_named(wrapper, message):
    with pytest.raises(InputError, match=message):
        config(wrappers=[wrapper])


def test_a_run_cannot_bring_a_wrapper_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("env: CartPole-v1\nwrappers: [brought:Wrapper]\n")
    (tmp_path / "brought.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="runs no code from a run"):
        open_run(tmp_path)


def test_atari_has_its_stack_already():
    assert config("ALE/Pong-v5", frame_stack=4).spec.additional_wrappers == ()
    with pytest.raises(InputError, match="stacks of 4 already"):
        config("ALE/Pong-v5", frame_stack=2)


@pytest.mark.parametrize("shape", [(3,), (8, 9, 3), (3, 8, 9)])
def test_frames_are_stacked_as_in_sb3(shape):
    def make():
        return Target(spaces.Box(0, 255, shape, np.uint8))

    ours, theirs = DummyVecEnv([lambda: FrameStack(make(), 2)]), VecFrameStack(DummyVecEnv([make]), 2)
    ours.seed(0), theirs.seed(0)
    np.testing.assert_array_equal(ours.reset(), theirs.reset(), strict=True)
    for _ in range(10):
        np.testing.assert_array_equal(ours.step(np.array([0]))[0], theirs.step(np.array([0]))[0])


def test_every_space_stacks_and_a_mask_stays_the_newest():
    parts = [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.Box(1, 2, ()), spaces.MultiBinary(2)]
    space = spaces.Dict(
        action_mask=spaces.MultiBinary(3), grey=spaces.Box(0, 255, (5, 6), np.uint8), parts=spaces.Tuple(parts)
    )
    env: gym.Env = FrameStack(Target(space), 4)
    for observation in env.reset(seed=0)[0], env.step(0)[0]:
        assert observation in env.observation_space
    assert observation["grey"].shape == (4, 5, 6)
    assert observation["action_mask"].tolist() == env.unwrapped.cues[env.unwrapped.cue]["action_mask"].tolist()
