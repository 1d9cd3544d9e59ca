"""The native back end against Gymnasium's own environments in SB3's DummyVecEnv."""

import inspect
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.registration import load_env_creator
from stable_baselines3.common.vec_env import DummyVecEnv

from stro.simulation.backends.mujoco import pacing, tasks
from stro.simulation.backends.mujoco.backend import MujocoBatch
from stro.simulation.factory import make_vec_env, vec_env_of
from stro.simulation.registry import find_spec, make_env

pytest.importorskip("mujoco.batch")

NAMES = [
    *("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer"),
    *("HumanoidStandup", "InvertedPendulum", "InvertedDoublePendulum", "Reacher", "Pusher"),
]
OTHER_VALUES = {
    "frame_skip": 3,
    "main_body": "aux_1",
    "healthy_state_range": (-3, 3),
    "healthy_angle_range": (-0.05, 0.1),
    "healthy_z_range": (0.6, 1.39),
    "contact_force_range": (-2, 30),
    "contact_cost_range": (1e-4, 1e-2),
    "impact_cost_range": (1e-4, 1e-2),
}


def short(name, limit=25, **arguments):
    return replace(find_spec(f"{name}-v5", arguments), max_episode_steps=limit)


def changed_arguments(name, switches):
    """Another value for each documented argument. Of the switches, every other one from the `switches`-th is turned."""
    parameters = inspect.signature(load_env_creator(gym.spec(f"{name}-v5").entry_point)).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items() if key != "kwargs"}
    assert defaults.keys() <= tasks.KNOWN_ARGUMENTS
    turned = [key for key, value in defaults.items() if type(value) is bool][switches::2]
    numbers = {key: 1.7 * value for key, value in defaults.items() if type(value) in (int, float)}
    return numbers | {key: OTHER_VALUES[key] for key in defaults if key in OTHER_VALUES} | dict.fromkeys(turned, False)


def pair(spec, n_envs=3, cores=1):
    ours, theirs = make_vec_env(spec, n_envs, cores), DummyVecEnv([lambda: make_env(spec)] * n_envs)
    theirs._seeds = list(ours.seed(0))
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    return ours, theirs


def random_actions(env, steps, dtype=np.float32):
    space = env.action_space
    return (
        np.random.default_rng(steps).uniform(space.low, space.high, (steps, env.num_envs, *space.shape)).astype(dtype)
    )


def as_bytes(step):
    *arrays, infos = step
    rows = [{key: np.float64(value).tobytes() for key, value in info.items() if key != "episode"} for info in infos]
    return [array.tobytes() for array in arrays], rows


def assert_same_play(ours, theirs, steps, dtype=np.float32):
    for actions in random_actions(ours, steps, dtype):
        assert as_bytes(ours.step(actions)) == as_bytes(theirs.step(actions))
    np.testing.assert_equal(ours.reset_infos, theirs.reset_infos)


@pytest.mark.parametrize("switches", [None, 0, 1])
@pytest.mark.parametrize("name", NAMES)
def test_it_is_the_same_task_bit_for_bit(name, switches):
    ours, theirs = pair(short(name, **({} if switches is None else changed_arguments(name, switches))))
    assert_same_play(ours, theirs, 55, np.float64 if switches else np.float32)
    assert type(ours.backend) is MujocoBatch


@pytest.mark.parametrize("name", ["Hopper", "Ant"])
def test_threads_change_nothing_however_they_come_and_go(name, monkeypatch):
    choices = np.random.default_rng(0)
    monkeypatch.setattr(pacing.Pacer, "run", lambda _, step: step(choices.random() < 0.6))
    assert_same_play(*pair(short(name), cores=2), 55)


@pytest.mark.parametrize("name", ["Hopper", "Ant", "Humanoid"])
def test_episodes_and_states_are_those_of_the_gymnasium_back_end(name):
    spec = short(name)
    native, plain = make_vec_env(spec, 3), vec_env_of(lambda: make_env(spec), 3)
    episodes = {native: [], plain: []}
    for env, found in episodes.items():
        env.seed(0)
        env.spread_phases(1)
        env.reset()
        for t, actions in enumerate(random_actions(env, 37)):
            found += [info["episode"] | {"t": t} for info in env.step(actions)[3] if "episode" in info]
            if t == 30:
                env.state()
    assert episodes[native] == episodes[plain] != []
    np.testing.assert_equal(native.state(), plain.state())
    resumed = make_vec_env(spec, 3)
    assert resumed.restore(plain.state())
    assert_same_play(resumed, plain, 30)
    np.testing.assert_equal(resumed.state(), plain.state())


def test_looking_keeps_the_fast_path_and_a_change_counts():
    ours, theirs = pair(short("Ant"))
    assert_same_play(ours, theirs, 12)
    for name in ("contact_cost", "is_healthy", "dt", "observation_space", "_elapsed_steps"):
        assert ours.get_attr(name) == theirs.get_attr(name)
    assert ours.has_attr("model") and not ours.has_attr("action_masks")
    assert_same_play(ours, theirs, 3)
    assert type(ours.backend) is MujocoBatch
    for env in (ours, theirs):
        env.get_attr("data", 1)[0].qvel[0] += 1
    assert_same_play(ours, theirs, 15)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: env.env_method("set_wrapper_attr", "_ctrl_cost_weight", 3, indices=2),
        lambda env: env.envs.append(gym.wrappers.ClipReward(env.envs.pop(), max_reward=0.5)),
    ],
)
def test_other_changes_count(change):
    ours, theirs = pair(short("Hopper"))
    assert_same_play(ours, theirs, 5)
    change(ours)
    change(theirs)
    assert_same_play(ours, theirs, 30)


class Lazy(HopperEnv):
    def control_cost(self, action):
        return 1.0


@pytest.mark.parametrize("case", ["subclass", "wrapper", "patch", "drift", "frames", "weld"])
def test_what_it_does_not_know_takes_the_gymnasium_path(case, monkeypatch, tmp_path):
    spec = short("Hopper")
    match case:
        case "subclass":
            spec.entry_point = Lazy
        case "wrapper":
            spec.additional_wrappers = (gym.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=0.5),)
        case "patch":
            monkeypatch.setattr(HopperEnv, "is_healthy", property(lambda env: env.data.time < 0.1))
        case "drift":
            monkeypatch.setattr(tasks.Hopper, "control_cost", lambda *_: 0)
        case "frames":
            spec.kwargs["render_mode"] = "rgb_array_list"
            assert not MujocoBatch.plays(spec, True)
            return
        case "weld":
            model = Path(make_env(spec).unwrapped.fullpath).read_text()
            model = model.replace("<actuator>", '<equality><weld body1="foot"/></equality><actuator>')
            (tmp_path / "tied.xml").write_text(model)
            spec.kwargs["xml_file"] = str(tmp_path / "tied.xml")
    ours, theirs = pair(spec, 2)
    assert type(ours.backend) is not MujocoBatch
    assert_same_play(ours, theirs, 20)


def test_mujocos_profiler_still_runs_for_the_programs_own_simulations():
    ours, theirs = pair(short("Hopper"), 1)
    assert_same_play(ours, theirs, 1)
    assert theirs.envs[0].unwrapped.data.timer[0].duration > 0


@pytest.mark.parametrize(("stalls", "at_most"), [(0.0, 0.62), (0.002, 0.7), (0.3, 1.01), (1.0, 1.01)])
def test_the_pacer_gains_on_free_cores_and_loses_nothing_on_busy_ones(stalls, at_most, monkeypatch):
    rng, clock = np.random.default_rng(0), [0.0]
    for name in ("perf_counter", "thread_time"):
        monkeypatch.setattr(pacing, name, lambda: clock[0])

    def step(parallel):
        clock[0] += 3e-4 + 4e-3 * (rng.random() < stalls) if parallel else 5e-4

    pacer = pacing.Pacer()
    for _ in range(10_000):
        pacer.run(step)
    assert clock[0] < at_most * 10_000 * 5e-4
