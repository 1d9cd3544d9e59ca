"""The ratio test and what follows from it, through the real loop."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from torch import nn
from torch.distributions import Normal, kl_divergence

from stro import STRO
from stro.agent.solver import Solver
from stro.agent.surrogates import sampled
from stro.trust_region.estimators import Gain
from tests.agent.helpers import Hooks, learn_and_log, weights
from tests.toy_envs import Counter, Target


def script_gains(monkeypatch, gains):
    """Replace the measured gain of each trial in turn. With σ = 100 the ratio is close to gain / 100."""
    remaining = iter(gains)
    monkeypatch.setattr(sampled, "paired_gain", lambda *_: Gain(next(remaining), 100.0))


def small_model(**settings):
    settings = {"surrogate": "sampled", "accept_ratio": -0.2} | settings
    return STRO("MlpPolicy", Target(action_space=spaces.Box(-1, 1, (2,))), seed=0, n_steps=128, gamma=0.5, **settings)


def test_each_verdict_moves_mu_its_own_way(monkeypatch):
    script_gains(monkeypatch, [5, -5, -50, 5])
    log = learn_and_log(small_model(anneal=0.0, mu=0.1, mu_min=0.01, mu_max=1.0), 5 * 128)
    assert [u.verdict for u in log] == ["initial", "accepted", "accepted", "rejected", "accepted"]
    assert [u.mu for u in log[1:]] == pytest.approx([0.1, 0.12, 0.12 * 0.8, 0.12 * 0.8 * 0.6])
    assert [u.radius for u in log[1:]] == pytest.approx([u.mu * u.gradient_norm for u in log[1:]])
    assert [u.ratio for u in log[1:]] == pytest.approx([u.actual / (u.sigma + u.predicted) for u in log[1:]])


class OnceDifferentiable(nn.Module):
    """As fused kernels often are."""

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda _, slope: slope))

    def forward(self, x):
        return self.Function.apply(x).tanh()


@pytest.mark.parametrize(
    ("settings", "iterations"),
    [
        ({}, 3),
        ({"cg_iterations": 2}, 2),
        ({"net_arch": [256, 256]}, 0),
        ({"policy_kwargs": {"activation_fn": OnceDifferentiable}}, 0),
    ],
)
def test_auto_refines_only_a_small_plain_network(settings, iterations):
    last = learn_and_log(small_model(preconditioner="auto", **settings), 4 * 128)[-1]
    assert (last.inner_steps, last.cg_iterations) == (1, iterations)


def test_rejections_roll_back_exactly_and_their_rollouts_are_reused(monkeypatch):
    script_gains(monkeypatch, [5, -50, -50, -50])
    model, played = small_model(), []
    log = learn_and_log(model, 5 * 128, start=lambda _: played.append(weights(model, actor_only=True)))
    assert torch.equal(weights(model, actor_only=True), played[1])
    assert not any(torch.equal(trial, played[1]) for trial in played[2:])
    assert [u.samples for u in log[2:]] == [128, 256, 384]


def test_a_streak_ends_with_its_best_trial(monkeypatch):
    script_gains(monkeypatch, [-50, -30, math.nan, -70])
    model, played = small_model(), []
    log = learn_and_log(model, 5 * 128, start=lambda _: played.append(weights(model, actor_only=True)))
    assert [u.verdict for u in log[1:]] == ["rejected"] * 3 + ["forced"]
    assert torch.equal(weights(model, actor_only=True), played[2])


def test_without_forced_acceptance_the_kept_rollouts_are_bounded(monkeypatch):
    script_gains(monkeypatch, [-50] * 8)
    log = learn_and_log(small_model(forced_acceptance=False), 9 * 128)
    assert {u.verdict for u in log[1:]} == {"rejected"}
    assert max(u.samples for u in log) == 4 * 128


def spoil_trials(monkeypatch, name, factor):
    solve = Solver.solve

    def spoiling(self, *arguments):
        step, trial = solve(self, *arguments)
        return step, trial | {name: factor * trial[name]}

    monkeypatch.setattr(Solver, "solve", spoiling)


@pytest.mark.parametrize("estimator", ["paired", "episodes", "learned"])
def test_a_clearly_worse_trial_is_rejected_at_once(estimator, monkeypatch):
    model = small_model(**{"surrogate" if estimator == "learned" else "estimator": estimator}).learn(15 * 128)
    spoil_trials(monkeypatch, "action_net.weight", 0.3)
    update = learn_and_log(model, 2 * 128)[-1]
    assert (update.verdict, update.estimator) == ("rejected", estimator)
    assert update.actual < 0


@pytest.mark.parametrize(
    "settings", [{}, {"ratio_test": False}, {"rollout_buffer_class": type("Own", (RolloutBuffer,), {})}]
)
def test_a_non_finite_trial_is_never_accepted(settings, monkeypatch):
    spoil_trials(monkeypatch, "action_net.bias", math.nan)
    model = small_model(**settings)
    assert {u.verdict for u in learn_and_log(model, 8 * 128)[1:]} == {"rejected"}
    assert weights(model).isfinite().all()


def test_the_kl_between_successive_policies_is_within_the_logged_radius():
    """Measured with SB3's distributions, so it covers the change of observation statistics too."""
    model, measured = STRO("MlpPolicy", "Pendulum-v1", seed=0, n_envs=8, ratio_test=False, surrogate="sampled"), []

    def distribution(observations):
        with torch.no_grad():
            found = model.policy.get_distribution(observations).distribution
        return Normal(found.mean.clone(), found.stddev.clone())

    def remember(callback):
        callback.seen = torch.tensor(model.rollout_buffer.observations).flatten(0, 1)
        callback.before = distribution(callback.seen)

    def measure(callback):
        if model.num_timesteps:
            measured.append(kl_divergence(callback.before, distribution(callback.seen)).sum(1).mean().item())

    log = learn_and_log(model, 12 * 1024, start=measure, end=remember)[1:]
    assert measured == pytest.approx([u.kl for u in log], rel=0.01)
    assert all(0 < kl <= 1.001 * u.radius for kl, u in zip(measured, log, strict=True))


def test_a_zero_gradient_changes_nothing():
    model = STRO("MlpPolicy", Counter(reward=0, constant=True, truncate=8), seed=0, n_steps=32)
    before = model.policy.parameters_to_vector()
    log = learn_and_log(model, 128)
    assert [u.verdict for u in log] == ["initial"] + ["skipped"] * 3
    assert all(u.ratio == 0 and u.stop == "no gradient" for u in log[1:])
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)


@pytest.mark.parametrize(
    "settings",
    [{"n_steps": 2}, {"n_steps": 65, "minibatch_size": 1, "inner_steps": 3}, {"n_steps": 8, "estimator": "episodes"}],
)
def test_tiny_batches_keep_everything_finite(settings):
    model = STRO("MlpPolicy", Target(action_space=spaces.Box(-1, 1, (2,))), seed=0, **settings)
    assert all(math.isfinite(u.ratio) for u in learn_and_log(model, 6 * model.n_steps))
    assert weights(model).isfinite().all()


def test_one_sample_is_refused():
    with pytest.raises(ValueError, match="n_steps must be at least 2"):
        STRO("MlpPolicy", "CartPole-v1", n_steps=1)


def test_stopping_early_restores_the_incumbent_and_learning_again_tests_the_same_trial():
    model, played = small_model(), []
    record = Hooks(start=lambda _: played.append(weights(model, actor_only=True)))
    model.learn(1000, [record, Hooks(step=lambda callback: callback.n_calls < 2 * 128 + 5)])
    assert model.last_update.verdict == "accepted"
    assert torch.equal(weights(model, actor_only=True), played[1])
    model.learn(128, record, reset_num_timesteps=False)
    assert torch.equal(played[3], played[2])


def test_an_exception_leaves_the_incumbent():
    model, played = small_model(), []
    failing = Hooks(start=lambda _: played.append(weights(model, True)), step=lambda c: 1 / (2 * 128 + 5 - c.n_calls))
    with pytest.raises(ZeroDivisionError):
        model.learn(1000, failing)
    assert torch.equal(weights(model, True), played[1])


def test_a_single_rollout_takes_its_step_untested():
    model = small_model()
    before = model.policy.action_net.weight.clone()
    assert model.learn(128).last_update.verdict == "untested"
    assert not torch.equal(model.policy.action_net.weight, before)


def test_one_seed_gives_one_result():
    first, again, other = (weights(STRO("MlpPolicy", "Pendulum-v1", seed=seed).learn(4096)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
