import numpy as np
import pytest
import torch

from stro import STRO
from stro.agent import learner
from stro.errors import InputError
from stro.simulation import atari
from stro.simulation.atari import AtariVecEnv
from stro.simulation.registry import find_spec
from stro.trust_region.estimators import Gain
from tests.agent.helpers import learn_and_log


def play(env, steps):
    env.seed(0)
    env.reset()
    return [env.step(action) for action in np.random.default_rng(0).integers(env.action_space.n, size=(steps, 1))]


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0.0)])
def test_each_id_keeps_its_sticky_actions_and_skips_four_frames(env_id, sticky, monkeypatch):
    real, seen = atari.ale_py.AtariVectorEnv, {}
    monkeypatch.setattr(atari.ale_py, "AtariVectorEnv", lambda **options: seen.update(options) or real(**options))
    emulators = AtariVecEnv(find_spec(env_id), 1).emulators
    first = emulators.reset()[1]["frame_number"][0]
    assert emulators.step(np.zeros(1, int))[4]["frame_number"][0] == first + 4
    assert seen["repeat_action_probability"] == sticky


@pytest.mark.parametrize("limit", [108_000, 1200])
def test_training_sees_clipped_lives_and_the_log_sees_whole_raw_games(limit):
    spec = find_spec("MsPacmanNoFrameskip-v4", {"max_num_frames_per_episode": limit})
    training, raw = (play(AtariVecEnv(spec, 1, training=mode), 900) for mode in (True, False))
    ends = [t + 1 for t, step in enumerate(raw) if step[2][0]]
    scores = [sum(step[1][0] for step in raw[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    games = [step[3][0] for step in training if "episode" in step[3][0]]
    assert [game["episode"]["r"] for game in games] == scores and min(scores) >= 50
    assert {game["TimeLimit.truncated"] for game in games} == {limit == 1200}
    assert {step[1][0] for step in training} == {0, 1}
    assert limit == 1200 or sum(step[2][0] for step in training[: ends[0]]) == 3


def test_a_reset_restarts_the_game():
    env = AtariVecEnv(find_spec("ALE/MsPacman-v5"), 1)
    first, again = play(env, 300), play(env, 300)
    assert first[-1][3][0]["lives"] < first[0][3][0]["lives"] == again[0][3][0]["lives"]
    np.testing.assert_array_equal(first[-1][0], again[-1][0])


def test_an_argument_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match="no argument 'frameskip'"):
        AtariVecEnv(find_spec("ALE/Pong-v5", {"frameskip": 2}), 1)


def test_a_streak_keeps_frames_as_bytes_and_rolls_the_shared_critic_back(monkeypatch):
    monkeypatch.setattr(learner, "paired_gain", lambda *_: Gain(-1.0, 1.0))
    model = STRO("CnnPolicy", "ALE/Pong-v5", n_envs=2, n_steps=8, seed=0, cores=1, max_rejections=3)
    before = model.policy.parameters_to_vector()
    assert [update.verdict for update in learn_and_log(model, 48)] == ["initial", "rejected", "rejected"]
    assert [batch.observations.dtype for batch in model.learner.pool] == [torch.uint8] * 3
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)
