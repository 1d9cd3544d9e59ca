"""Ids that register a vector environment of their own."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from stro.errors import SimulationError
from stro.simulation.backends import vectorised
from stro.simulation.backends.vectorised import Vectorised
from stro.simulation.factory import make_vec_env, vec_env_of
from stro.simulation.registry import find_spec, make_env


class Walk(gym.Env):
    observation_space = gym.spaces.Dict(place=gym.spaces.Box(-99, 99, (1,), np.float64))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal()
        return {"place": np.array([self.place])}, {"start": self.place}

    def step(self, action):
        self.place += action - 1 + self.np_random.normal()
        info = {"nested": {"place": self.place}} | ({"left": True} if self.place < 0 else {})
        return {"place": np.array([self.place])}, self.pay * self.place, abs(self.place) > 3, False, info


def walks(mode):
    def make(num_envs, max_episode_steps=99, **arguments):
        def single():
            return gym.wrappers.TimeLimit(Walk(**arguments), max_episode_steps)

        return SyncVectorEnv([single] * num_envs, copy=False, autoreset_mode=mode)

    return make


def on_request(num_envs, max_episode_steps, pay, autoreset_mode=AutoresetMode.NEXT_STEP):
    return walks(autoreset_mode)(num_envs, max_episode_steps, pay=pay)


SAME, DISABLED, NEXT = (walks(AutoresetMode[name]) for name in ("SAME_STEP", "DISABLED", "NEXT_STEP"))


def spec_of(vector, single=Walk, **more):
    return EnvSpec("Walk-v0", single, max_episode_steps=6, kwargs={"pay": 2.0}, vector_entry_point=vector, **more)


def started(env, spread=False):
    env._seeds = [7, 8, 9]  # as SyncVectorEnv spreads one seed
    env.spread_phases(1 if spread else 99)
    env.reset()
    return env


def singles(spec):
    return vec_env_of(lambda: make_env(spec), 3)


def play(env, steps):
    results = [(*env.step(a), list(env.reset_infos)) for a in np.random.default_rng(steps).integers(3, size=(steps, 3))]
    for info in (info for result in results for info in result[3]):
        info.get("episode", {}).pop("t", None)
    return results


@pytest.mark.parametrize("vector", [SAME, DISABLED, on_request])
def test_it_plays_as_the_single_environments_do_and_resumes(vector):
    spec, spread = spec_of(vector), vector is DISABLED
    ours, resumed = started(make_vec_env(spec, 3), spread), make_vec_env(spec, 3)
    found = play(ours, 40)
    np.testing.assert_equal(found, play(started(singles(spec), spread), 40))
    ends = [info["TimeLimit.truncated"] for result in found for info in result[3] if "episode" in info]
    assert set(ends) == {True, False}
    assert resumed.restore(ours.state()) and not singles(spec).restore(ours.state())
    np.testing.assert_equal(play(resumed, 20), play(ours, 20))
    assert not ours.has_attr("absent") and ours.get_attr("spec")[0].max_episode_steps == 6
    assert type(ours.backend) is type(resumed.backend) is Vectorised


def deaf_to_masks(num_envs, max_episode_steps, pay):
    vector = DISABLED(num_envs, max_episode_steps, pay=pay)
    vector.reset = lambda seed=None, options=None: SyncVectorEnv.reset(vector, seed=seed)
    return vector


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(NEXT),
        spec_of(deaf_to_masks),
        spec_of(lambda num_envs, **_: SAME(num_envs)),  # it would drop the time limit
        spec_of(lambda num_envs, max_episode_steps: SAME(num_envs, max_episode_steps)),  # it takes no `pay`
        spec_of(SAME, lambda pay: gym.wrappers.FlattenObservation(Walk(pay))),
        spec_of(SAME, additional_wrappers=(gym.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=1),)),
        spec_of("absent_package:Walks"),
    ],
)
def test_what_it_cannot_honour_takes_the_gymnasium_path(spec):
    ours = started(make_vec_env(spec, 3))
    assert type(ours.backend) is not Vectorised
    np.testing.assert_equal(play(ours, 20), play(started(singles(spec)), 20))


@pytest.mark.parametrize("spec", [spec_of(SAME), find_spec("CartPole-v1")])
def test_a_run_that_began_on_single_environments_resumes_on_them(spec):
    before, resumed = started(singles(spec)), make_vec_env(spec, 3)
    for _ in range(15):
        before.step(np.ones(3, int))
    assert resumed.restore(before.state())
    for _ in range(15):
        np.testing.assert_equal(resumed.step(np.zeros(3, int))[:3], before.step(np.zeros(3, int))[:3])


def test_a_change_to_the_environments_counts_from_new_episodes_on():
    ours, untouched = (started(make_vec_env(spec_of(SAME), 3)) for _ in range(2))
    ours.set_attr("pay", 0.0, indices=1)
    (_, rewards, dones, infos, _), expected = play(ours, 1)[0], play(untouched, 1)[0]
    np.testing.assert_equal(rewards, expected[1])
    assert dones.all() and expected[2].tolist() == ["episode" in info for info in infos] == [False, True, False]
    assert infos[0]["TimeLimit.truncated"] and infos[0]["terminal_observation"]["place"] == expected[0]["place"][0]
    assert (play(ours, 1)[0][1] == 0).tolist() == [False, True, False]


@pytest.mark.parametrize("vector", [SAME, NEXT])
def test_an_id_with_only_a_vector_environment_has_single_ones_too(vector):
    spec = replace(spec_of(vector), entry_point=None)
    ours, resumed = (make_vec_env(spec, 3, training=False) for _ in range(2))
    for _, rewards, dones, infos, _ in play(started(ours), 20):
        for i in np.flatnonzero(dones):
            (place,) = infos[i]["terminal_observation"]["place"]
            assert rewards[i] == np.float32(2 * place) and (abs(place) > 3 or infos[i]["episode"]["l"] == 6)
    assert resumed.restore(ours.state())


def test_a_history_too_long_to_keep_is_not_restored(monkeypatch):
    monkeypatch.setattr(vectorised, "MAX_HISTORY_BYTES", 100)
    ours = started(make_vec_env(spec_of(SAME), 3))
    play(ours, 5)
    assert not make_vec_env(spec_of(SAME), 3).restore(ours.state())


def test_a_missing_last_observation_is_named():
    ours = started(make_vec_env(spec_of(SAME), 3))
    step = ours.backend.vector.step
    ours.backend.vector.step = lambda actions: (*step(actions)[:4], {})
    with pytest.raises(SimulationError, match="no final_obs"):
        play(ours, 6)
