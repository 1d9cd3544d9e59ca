import threading
import warnings

import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from stro.errors import InputError, SimulationError
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env, vec_env_of
from stro.simulation.registry import find_spec
from stro.simulation.seeds import EVALUATION, derive_seeds
from stro.simulation.stepping import stepper_for
from tests.toy_envs import Counter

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


class Reusing(Counter):
    """Returns one info, with one nested dict and one array, at every step."""

    def reset(self, **arguments):
        self.info = getattr(self, "info", {"nested": {}, "array": np.zeros(1)})
        return super().reset(**arguments)[0], {"calls": self.calls}

    def step(self, action):
        *result, _ = super().step(action)
        self.info["nested"]["calls"] = self.info["array"][0] = self.calls
        return *result, dict(self.info)


@pytest.mark.parametrize("kind", ["dummy", "ours", "workers"])
def test_the_lean_step_shows_what_sb3s_step_shows(kind):
    def make():
        return Reusing(truncate=3)

    theirs = DummyVecEnv([make] * 2)
    ours = DummyVecEnv([make] * 2) if kind == "dummy" else vec_env_of(make, 2, 1 + (kind == "workers"))
    stepper, found, expected = stepper_for(ours), [], []
    ours.reset()
    theirs.reset()
    for actions in np.zeros((7, 2, 1)):
        observations, rewards, ended = stepper.step(actions)
        found.append((observations, list(rewards), [i in ended for i in range(2)], stepper.infos()))
        expected.append(theirs.step(actions))
        for name in ("reset_infos", "buf_obs", "buf_rews", "buf_dones", "keys", "actions"):
            np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
    for info in (info for step in found for info in step[3]):
        info.pop("episode", None)
    np.testing.assert_equal(found, expected)
    ours.close()


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Hopper-v4"])
def test_envs_holds_every_environment_as_it_stands_and_changes_count(env_id):
    ours, theirs = make_vec_env(find_spec(env_id), 3, 2), DummyVecEnv([lambda: gym.make(env_id)] * 3)
    theirs._seeds = list(ours.seed(0))
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    stepper = stepper_for(ours)
    for t, actions in enumerate(np.random.default_rng(0).uniform(-1, 1, (60, 3, 3)).astype(np.float32)):
        if t == 25:
            for env in [*ours.envs, *theirs.envs]:
                env.unwrapped.model.opt.gravity[2] = -3
        np.testing.assert_array_equal(stepper.step(actions)[0], theirs.step(actions)[0])
    assert not [child for child in psutil.Process().children() if "backends.worker" in " ".join(child.cmdline())]


def test_environments_that_cannot_leave_their_workers_say_so_and_go_on():
    env = vec_env_of(lambda: Counter(constant=threading.Lock()), 2, 2)
    env.reset()
    with pytest.raises(SimulationError, match="Pass cores=1"):
        _ = env.envs
    assert env.step(np.zeros((2, 1)))[1].tolist() == [1, 1]
    env.close()


def test_sb3s_eval_callback_takes_our_environments_without_a_warning():
    with warnings.catch_warnings(action="error"):
        model = PPO("MlpPolicy", make_vec_env(find_spec("InvertedPendulum-v5"), 2), device="cpu")
        EvalCallback(Monitor(gym.make("InvertedPendulum-v5"))).init_callback(model)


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
    process = psutil.Process(env.backend.workers[0].process.pid)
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


def test_an_episode_is_replayed_from_numpys_older_kind_of_generator():
    def make():
        env = gym.make("CartPole-v1")
        env.np_random = np.random.RandomState()
        return env

    played, restored = vec_env_of(make, 1), vec_env_of(make, 1)
    played.reset()
    for _ in range(30):
        played.step(np.zeros(1, int))
    assert restored.restore(played.state())
