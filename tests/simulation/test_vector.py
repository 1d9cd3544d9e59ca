import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from stro.errors import InputError, SimulationError
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env
from stro.simulation.registry import find_spec
from stro.simulation.seeds import EVALUATION, derive_seeds

both_back_ends = pytest.mark.parametrize("cores", [1, 2])


def counters(n_envs, cores, **kwargs):
    env = make_vec_env(find_spec("tests.toy_envs:Counter-v0", kwargs), n_envs, cores)
    env.seed(0)
    env.reset()
    return env


def test_equals_sb3s_vec_env_in_and_out_of_workers():
    ours, theirs = make_vec_env(find_spec("Hopper-v5"), 5, 3), DummyVecEnv([lambda: Monitor(gym.make("Hopper-v5"))] * 5)
    theirs._seeds = list(ours.seed(0))
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    episodes = 0
    for actions in np.random.default_rng(0).uniform(-1, 1, (60, 5, 3)).astype(np.float32):
        (*found, our_infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(found, expected)
        for our, their in zip(our_infos, their_infos, strict=True):
            if episode := their.pop("episode", None):
                episodes += 1
                assert our.pop("episode") | {"t": 0} == pytest.approx(episode | {"t": 0}, abs=1e-5)
            np.testing.assert_equal(our, their)
    ours.close()
    assert episodes > 5


@both_back_ends
def test_episodes_attributes_and_a_reused_array(cores):
    env = counters(3, cores, truncate=3, reuse=True)
    infos = [info for _ in range(9) for info in env.step(np.zeros((3, 1)))[3] if "episode" in info]
    assert [(i["episode"]["r"], i["terminal_observation"][0], i["TimeLimit.truncated"]) for i in infos] == [
        (3, 3, True)
    ] * 9
    env.set_attr("reward", 5, indices=[2, 0])
    assert env.get_attr("reward") == [5, 1, 5]
    assert env.env_method("reset", indices=-1)[0][0] == 0
    assert not env.has_attr("absent")
    assert env.get_attr("seeds") == [[seed] for seed in derive_seeds(0, 3)]
    env.close()


def test_neighbouring_runs_and_evaluation_share_no_seed():
    seeds = [each for seed in range(3) for each in derive_seeds(seed, 4) + derive_seeds(seed, 4, EVALUATION)]
    assert len(set(seeds)) == 24


def test_phases_are_spread_once_and_cut_episodes_are_not_reported():
    env = make_vec_env(find_spec("Pendulum-v1"), 4)
    env.spread_phases(128)
    for expected in ([(50, False), (100, False), (150, False), (200, True)], [(200, True)] * 4):
        env.reset()
        steps = [(t, env.step(np.zeros((4, 1), np.float32))[3]) for t in range(1, 201)]
        assert [(t, "episode" in i) for t, infos in steps for i in infos if "terminal_observation" in i] == expected


@pytest.mark.parametrize(("fault", "message"), [("raise", "the valve is stuck"), ("die", "killed by SIGKILL")])
def test_a_failing_worker_shows_its_cause(fault, message):
    env = counters(2, 2)
    process = psutil.Process(env.workers[0].process.pid)
    env.set_attr("fault", fault, indices=1)
    with pytest.raises(SimulationError, match=message):
        for _ in range(50):
            env.step(np.zeros((2, 1)))
    env.close()
    assert not process.is_running()


@pytest.mark.parametrize(("available", "used"), [(1, 1), (2, 2), (6, 4), (64, 4)])
def test_workers_are_used_only_where_they_pay(available, used, monkeypatch):
    monkeypatch.setattr("stro.simulation.cores.available_cores", lambda: available)
    assert useful_cores(find_spec("Ant-v5"), 8) == used
    assert useful_cores(find_spec("CartPole-v1"), 8) == 1


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Hoper-v5", "Did you mean Hopper-v5"),
        ("hopper-v5", "Did you mean Hopper-v5"),
        ("Hopper-v9", "Did you mean Hopper-v5"),
        ("Pong-v5", "Did you mean .*Pong"),
        ("absent_module:Env-v0", "Cannot import absent_module"),
        ("envs/maze.py:Maze-v0", "not a module name"),
        ("", "not an environment id"),
    ],
)
def test_a_wrong_id_gets_its_mend(env_id, message):
    with pytest.raises(InputError, match=message):
        find_spec(env_id)
