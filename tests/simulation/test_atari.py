import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch

from stro import STRO
from stro.agent.surrogates import sampled
from stro.errors import InputError
from stro.simulation.backends import backend_for
from stro.simulation.backends.atari import Atari
from stro.simulation.factory import make_vec_env
from stro.simulation.registry import find_spec
from stro.simulation.survey import survey
from stro.trust_region.estimators import Gain
from tests.agent.helpers import learn_and_log


def play(env, steps):
    env.seed(0)
    env.reset()
    return [env.step(action) for action in np.random.default_rng(0).integers(env.action_space.n, size=(steps, 1))]


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0.0)])
def test_each_id_keeps_its_sticky_actions_and_skips_four_frames(env_id, sticky, monkeypatch):
    real, seen = ale_py.AtariVectorEnv, {}
    monkeypatch.setattr(ale_py, "AtariVectorEnv", lambda **options: seen.update(options) or real(**options))
    emulators = make_vec_env(find_spec(env_id), 1).backend.emulators
    first = emulators.reset()[1]["frame_number"][0]
    assert emulators.step(np.zeros(1, int))[4]["frame_number"][0] == first + 4
    assert seen["repeat_action_probability"] == sticky


@pytest.mark.parametrize("limit", [108_000, 1200])
def test_training_sees_clipped_lives_and_the_log_sees_whole_raw_games(limit):
    spec = find_spec("MsPacmanNoFrameskip-v4", {"max_num_frames_per_episode": limit})
    training, raw = (play(make_vec_env(spec, 1, training=mode), 900) for mode in (True, False))
    ends = [t + 1 for t, step in enumerate(raw) if step[2][0]]
    scores = [sum(step[1][0] for step in raw[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    games = [step[3][0] for step in training if "episode" in step[3][0]]
    assert [game["episode"]["r"] for game in games] == scores and min(scores) >= 50
    assert {game["TimeLimit.truncated"] for game in games} == {limit == 1200}
    assert {step[1][0] for step in training} == {0, 1}
    assert limit == 1200 or sum(step[2][0] for step in training[: ends[0]]) == 3


def test_a_reset_restarts_the_game():
    env = make_vec_env(find_spec("ALE/MsPacman-v5"), 1)
    first, again = play(env, 300), play(env, 300)
    assert first[-1][3][0]["lives"] < first[0][3][0]["lives"] == again[0][3][0]["lives"]
    np.testing.assert_array_equal(first[-1][0], again[-1][0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frameskip": 2}, "no argument 'frameskip'"),
        ({"noop_mx": 2}, "Did you mean noop_max"),
        ({"noop_max": "x"}, "noop_max='x'.*integer"),
        ({"noop_max": -1}, "noop_max=-1"),
        ({"repeat_action_probability": 25}, "less than or equal to 1"),
        ({"full_action_space": "no"}, "boolean"),
        ({"game": "Pong", "obs_type": "ram"}, "Did you mean pong"),
        ({"obs_type": "rom"}, "Invalid observation type"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        survey(find_spec("ALE/Pong-v5", arguments))


def own_id(monkeypatch, arguments, **registration):
    spec = gym.envs.registration.EnvSpec("Own-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"} | arguments)
    vars(spec).update(registration)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return find_spec(spec.id)


def test_an_id_of_ones_own_is_the_task_as_registered(monkeypatch):
    spec = own_id(monkeypatch, {"obs_type": "ram"}, max_episode_steps=50)
    ours, theirs = make_vec_env(spec, 1), gym.make(spec)
    theirs.reset(seed=ours.seed(0)[0])
    ours.reset()
    for action in np.random.default_rng(0).integers(6, size=50):
        info, (ram, _, _, truncated, _) = ours.step(np.array([action]))[3][0], theirs.step(action)
    np.testing.assert_array_equal(info["terminal_observation"], ram)
    assert truncated and info["TimeLimit.truncated"] and info["episode"]["l"] == 50


@pytest.mark.parametrize(
    ("arguments", "registration", "fast"),
    [
        ({}, {}, True),
        ({"frameskip": 4, "full_action_space": True}, {}, True),
        ({"frameskip": 1}, {}, False),
        ({"difficulty": 1}, {}, False),
        ({}, {"max_episode_steps": 50}, False),
        ({}, {"additional_wrappers": (gym.wrappers.ClipReward.wrapper_spec(min_reward=0),)}, False),
    ],
)
def test_the_fast_back_end_takes_only_what_it_honours(arguments, registration, fast, monkeypatch):
    assert (backend_for(own_id(monkeypatch, arguments, **registration)) is Atari) == fast


def test_breakouts_ball_is_served_under_sticky_actions():
    env = make_vec_env(find_spec("ALE/Breakout-v5"), 2)
    for seed in range(8):
        env.seed(seed)
        env.reset()
        frames = [env.step(np.zeros(2, int))[0] for _ in range(8)][-1]
        assert (frames[:, -1] != frames[:, 0]).any(axis=(1, 2)).all()  # nothing else moves


def test_a_streak_keeps_frames_as_bytes_and_rolls_the_shared_critic_back(monkeypatch):
    monkeypatch.setattr(sampled, "paired_gain", lambda *_: Gain(-1.0, 1.0))
    model = STRO("CnnPolicy", "ALE/Pong-v5", n_envs=2, n_steps=8, seed=0, cores=1, max_rejections=3)
    before = model.policy.parameters_to_vector()
    assert [update.verdict for update in learn_and_log(model, 48)] == ["initial", "rejected", "rejected"]
    assert [batch.observations.dtype for batch in model._learner.state.incumbent.batches] == [torch.uint8] * 3
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)
