"""The learned surrogate: its replay, its Q, the choice of it, and what must work with it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from stro import STRO
from stro.agent.surrogates import q_fit, transitions
from stro.errors import InputError
from stro.runs.config import resolve_config
from stro.runs.train import resume, train
from stro.trust_region.action_values import ActionValues
from stro.trust_region.mlp import Mlp, smooth
from tests.agent.helpers import Hooks, weights
from tests.toy_envs import Counter, Target

PLANE = spaces.Box(-1, 3, (2,))


def test_the_smooth_networks_gradients_are_autograds():
    torch.manual_seed(0)
    network, inputs = Mlp([3, 5, 4, 1], smooth), torch.cat([torch.randn(7, 3), torch.ones(7, 1)], 1)
    network.move(torch.randn_like(network.flat))
    flat, x = network.weights().requires_grad_(), inputs[:, :3].clone().requires_grad_()
    *hidden, last = network.blocks(flat)[0]
    h = x
    for block in hidden:
        u = torch.nn.functional.rms_norm(h @ block[:, :-1].T + block[:, -1], [len(block)], eps=1e-6)
        h = (u + (u.square() + 0.25).sqrt()) / 2
    expected = h @ last[:, :-1].T + last[:, -1]
    outputs, pull_back = network.linearize(inputs)
    found = outputs, pull_back(torch.ones_like(outputs)), torch.from_numpy(network.input_slopes(inputs, slice(3)))
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected.sum(), [flat, x])), atol=1e-4, rtol=1e-4)


def test_q_reaches_the_fixed_point_of_its_targets():
    rng = np.random.default_rng(0)
    q = ActionValues(1, rng)
    for _ in range(250):
        x = torch.tensor(rng.uniform(-1, 1, (128, 1)), dtype=torch.float32)
        inputs = torch.cat([x, torch.ones_like(x)], 1)
        q.step(inputs, 5 + x[:, 0], torch.full((128,), 0.8), inputs * torch.tensor([0.5, 1]))
    q.publish()
    torch.testing.assert_close(q.published.outputs(inputs) + q.level, 25 + x / 0.6, atol=0.1, rtol=0)


@pytest.mark.parametrize("end", ["truncate", "terminate"])
def test_returns_stop_at_each_kind_of_end_also_after_the_ring_has_wrapped(end, monkeypatch):
    monkeypatch.setattr(transitions, "MAX_BYTES", 4 * 5 * 150)
    model = STRO(
        "MlpPolicy", make_vec_env(lambda: Counter(**{end: 5}), 2), n_steps=20, seed=0, surrogate="learned"
    ).learn(400)
    replay = model._learner.surrogate.transitions
    assert len(replay) == 150 < replay.written
    rows = replay.draw(np.random.default_rng(0), 500, len(replay))
    ages, (rewards, discounts, later) = replay.read(rows)[0][:, 0], replay.returns(rows, 0.5, 3)
    steps = np.minimum(5 - ages, 3)
    assert set(ages) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(rewards, 2 * (1 - 0.5**steps))
    np.testing.assert_array_equal(discounts, 0.5**steps * ((ages + steps < 5) | (end == "truncate")))
    np.testing.assert_array_equal(replay.read(later)[0][discounts > 0, 0], (ages + steps)[discounts > 0])


@pytest.mark.parametrize("seed", range(2))
def test_pendulum_is_solved_in_15k_steps(seed):
    model = STRO("MlpPolicy", "Pendulum-v1", n_envs=8, seed=seed).learn(15_000)
    assert model.last_update.estimator == "learned"
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-16:]) > -330


class Subclass(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("policy", "space"),
    [("MultiInputPolicy", spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 9, (2, 2)))), (Subclass, PLANE)],
)
def test_any_policy_learns_and_learns_the_same_on_any_cores(policy, space):
    env = Target(space, PLANE)
    settings = {"surrogate": "learned", "n_steps": 128, "gamma": 0.3, "seed": 0}
    one, two = (STRO(policy, Target(space, PLANE), cores=cores, **settings).learn(2560) for cores in (1, 2))
    assert torch.equal(weights(one), weights(two)) and one.last_update.estimator == "learned"
    assert max(env.error(i, one.predict(cue, deterministic=True)[0]) for i, cue in enumerate(env.cues)) < 0.08


def test_auto_goes_by_the_spaces_and_the_program():
    def chosen(env, policy="MlpPolicy", **settings):
        return STRO(policy, env, **settings).surrogate

    assert chosen("Pendulum-v1") == chosen(Target(action_space=PLANE)) == "auto"
    others = [chosen("CartPole-v1"), chosen("Pendulum-v1", Subclass), chosen("Pendulum-v1", "MlpLstmPolicy")]
    others += [chosen(VecNormalize(make_vec_env("Pendulum-v1"))), chosen(Target(spaces.Box(0, 1, (300,)), PLANE))]
    others += [chosen("envs.regulator:Regulator-v0"), chosen("Pendulum-v1", gamma=0.999)]
    assert set(others) == {"sampled"}
    with pytest.raises(InputError, match="all continuous"):
        chosen("CartPole-v1", surrogate="learned")


class Paid(Counter):
    def __init__(self, mean=1, spread=1, last=0, end="terminate"):
        super().__init__(**{end: 9})
        self.mean, self.spread, self.last = mean, spread, last

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        return observation, self.np_random.normal(self.mean, self.spread) + ended * self.last, ended, *rest


@pytest.mark.parametrize(
    ("task", "surrogate", "estimator"),
    [
        ({}, "auto", "paired"),
        ({}, "learned", "learned"),
        *((task, "auto", "learned") for task in ({"mean": -1}, {"spread": 0.1}, {"last": -100}, {"end": "truncate"})),
    ],
)
def test_auto_takes_sampled_steps_where_quick_rewards_tempt_a_fall(task, surrogate, estimator):
    model = STRO("MlpPolicy", make_vec_env(Paid, 8, env_kwargs=task), surrogate=surrogate, seed=0).learn(1536)
    assert model.last_update.estimator == estimator


def test_q_is_the_same_from_a_worker(monkeypatch):
    monkeypatch.setattr(q_fit, "STEPS_BEFORE_WORKER", 0)
    one, two = (STRO("MlpPolicy", "Pendulum-v1", n_envs=8, seed=0, cores=cores).learn(1280) for cores in (1, 2))
    fit = two._learner.surrogate.q_fit
    assert not fit._starting or fit._worker.connection.poll(60)
    one.learn(768), two.learn(768)
    assert fit._sent and torch.equal(weights(one), weights(two))


def test_a_change_of_settings_keeps_the_replay():
    model = STRO("MlpPolicy", "Pendulum-v1", n_envs=8, seed=0).learn(1280)
    model.ent_coef = 0.01
    surrogate = model.learn(128, reset_num_timesteps=False)._learner.surrogate
    assert surrogate.samples == model.num_timesteps and surrogate.settings.ent_coef == 0.01


def test_another_env_is_learnt_without_the_old_ones_samples():
    model = STRO("MlpPolicy", Target(action_space=PLANE), seed=0, gamma=0.3).learn(2560)
    other = Target(action_space=PLANE)
    other.best = other.best[::-1]
    model.set_env(other)
    model.learn(8192)
    assert model._learner.surrogate.samples == model.num_timesteps
    assert max(other.error(i, model.predict(cue, deterministic=True)[0]) for i, cue in enumerate(other.cues)) < 0.1


def test_a_namesake_gets_no_settings_by_name():
    gym.register("My/Swimmer-v0", lambda: Target(action_space=PLANE))
    assert STRO("MlpPolicy", "My/Swimmer-v0").settings == STRO("MlpPolicy", Target(action_space=PLANE)).settings


def test_a_run_resumes_exactly_and_writes_each_sample_once(tmp_path, monkeypatch):
    monkeypatch.setattr(transitions, "PIECE_BYTES", 1000)
    config = resolve_config({"env": "Pendulum-v1", "steps": 2560, "checkpoint_seconds": 0})
    train(config, tmp_path / "whole")

    def crash(callback):
        if callback.num_timesteps > 1900:
            raise RuntimeError("power cut")

    with pytest.raises(RuntimeError, match="power cut"):
        train(config, run := tmp_path / "cut", callbacks=[Hooks(step=crash)])
    written = {file: file.stat().st_mtime_ns for file in (run / "replay").iterdir()}
    file, content = (file := min(written)), file.read_bytes()
    for damage, message in ((lambda: file.write_bytes(content[::-1]), "damaged"), (file.unlink, "missing")):
        damage()
        with pytest.raises(InputError, match=f"{file.name} is {message}"):
            resume(run)
    file.write_bytes(content)
    written[file] = file.stat().st_mtime_ns
    resume(run)
    assert (run / "model.zip").read_bytes() == (tmp_path / "whole" / "model.zip").read_bytes()
    assert max(file.stat().st_size for file in written) < 1000 + 7 * 4
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())
    assert sum(file.stat().st_size for file in (run / "replay").iterdir()) < 1.1 * 2560 * 7 * 4
