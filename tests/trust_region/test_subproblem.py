import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, kl_divergence

from stro.trust_region import subproblem
from stro.trust_region.families import Gaussian
from stro.trust_region.local_model import LocalModel
from stro.trust_region.module_network import ModuleNetwork
from stro.trust_region.options import CriticOptions, StepOptions
from stro.trust_region.regression import Regression, Sample


class Problem:
    """A Gaussian policy whose good actions lie along its inputs."""

    def __init__(self, seed=0, hidden=True, scale=1.0, **options):
        torch.manual_seed(seed)
        self.mean = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)) if hidden else nn.Linear(3, 2)
        self.log_std, self.inputs = torch.full((2,), -0.5), torch.randn(256, 3)
        self.network = ModuleNetwork(self.outputs, self.mean, list(self.mean.parameters()), self.inputs, chunk=100)
        self.old = self.distribution()
        self.actions = self.old.sample()
        advantages = -(self.actions - self.inputs[:, :2]).square().sum(1)
        self.advantages = scale * (advantages - advantages.mean()) / advantages.std()
        reference = self.network.outputs(self.inputs)
        self.model = LocalModel(Gaussian(2), self.inputs, self.actions, self.advantages, reference)
        self.solver = subproblem.Subproblem(
            self.network, self.log_std, StepOptions(**options), np.random.default_rng(0)
        )

    def outputs(self, inputs):
        return torch.cat([self.mean(inputs), self.log_std.expand(len(inputs), 2)], 1)

    def distribution(self):
        return Normal(self.mean(self.inputs).detach(), self.log_std.exp())

    def solve(self, radius=0.05):
        return self.solver.solve(self.model, lambda norm: radius)


@given(
    seed=st.integers(0, 1000),
    radius=st.floats(1e-4, 1),
    preconditioner=st.sampled_from(["kfac", "cg", "kfac_cg"]),
    inner_steps=st.integers(1, 4),
    minibatch_size=st.sampled_from([None, 128]),
)
def test_every_step_gains_and_stays_in_the_region(seed, radius, **options):
    problem = Problem(seed, **options)
    step = problem.solve(radius)
    new = problem.distribution()
    kl = kl_divergence(problem.old, new).sum(1).mean().item()
    ratio = (new.log_prob(problem.actions) - problem.old.log_prob(problem.actions)).sum(1).clamp(max=2).exp()
    assert step.inner_steps >= 1
    assert kl <= radius * 1.001
    assert step.kl == pytest.approx(kl, rel=1e-2, abs=1e-6)
    assert 0 < step.gain == pytest.approx(((ratio - 1) * problem.advantages).mean().item(), rel=1e-2)


@pytest.mark.parametrize("preconditioner", ["kfac", "cg", "kfac_cg"])
def test_a_linear_policy_takes_the_closed_form_step(preconditioner):
    problem = Problem(hidden=False, preconditioner=preconditioner, damping=1e-8, std_share=0)
    before = problem.network.weights()
    step = problem.solve(0.01)
    x = torch.cat([problem.inputs, torch.ones(256, 1)], 1)
    natural = torch.linalg.lstsq(x, problem.advantages[:, None] * (problem.actions - problem.old.mean)).solution
    norm = ((x @ natural) / problem.old.stddev).square().sum(1).mean().sqrt().item()
    assert torch.cosine_similarity(problem.network.weights() - before, natural.T.flatten(), 0) > 0.99
    assert step.gradient_norm == pytest.approx(norm, rel=0.02)
    assert step.kl == pytest.approx(0.01, rel=0.06)


def test_the_log_std_moves_separately_within_its_share():
    problem = Problem(std_rate=100)
    problem.solve(0.05)
    alone = kl_divergence(problem.old, Normal(problem.old.mean, problem.log_std.exp())).sum(1).mean()
    assert (problem.log_std < -0.5).all()
    assert 0.0005 < alone < 0.0055


@pytest.mark.parametrize(("tolerance", "stop", "steps"), [(10.0, "small gain", 1), (1e-9, "inner steps", 3)])
def test_inner_steps_stop_on_a_small_gain(tolerance, stop, steps, monkeypatch):
    monkeypatch.setattr(subproblem, "GAIN_TOLERANCE", tolerance)
    step = Problem(inner_steps=3).solve()
    assert (step.stop, step.inner_steps) == (stop, steps)


def test_inner_steps_stop_on_a_change_of_entropy(monkeypatch):
    monkeypatch.setattr(subproblem, "GAIN_TOLERANCE", 1e-9)
    monkeypatch.setattr(subproblem, "ENTROPY_TOLERANCE", 1e-3)
    problem = Problem(inner_steps=5)
    problem.network.forward = lambda x: problem.mean(x).repeat(1, 2) / torch.tensor([1, 1, 3, 3])
    reference = problem.network.outputs(problem.inputs)
    problem.model = LocalModel(Gaussian(2), problem.inputs, problem.actions, problem.advantages, reference)
    problem.solver.log_std = None
    assert problem.solve().stop == "entropy"


@pytest.mark.parametrize("scale", [0.0, float("nan"), float("inf")])
def test_a_useless_gradient_leaves_the_weights_alone(scale):
    problem = Problem(scale=scale)
    before = problem.network.weights()
    assert problem.solve().stop == "no gradient"
    assert torch.equal(problem.network.weights(), before)


@pytest.mark.parametrize("preconditioner", ["kfac", "kfac_cg"])
def test_non_finite_curvature_costs_one_step(preconditioner):
    problem = Problem(preconditioner=preconditioner)
    problem.solve(0.001)
    problem.solver.kfac.factors[0][0].moment.fill_(float("nan"))
    assert [problem.solve().inner_steps for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("factor", [-1.0, float("nan")])
def test_a_broken_fisher_product_leaves_the_weights_alone(factor, monkeypatch):
    monkeypatch.setattr(ModuleNetwork, "fisher", lambda *_: lambda v: factor * v)
    problem = Problem(preconditioner="cg")
    before = problem.network.weights()
    assert problem.solve().inner_steps == 0
    assert torch.equal(problem.network.weights(), before)


def test_regression_reaches_the_least_squares_solution():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(4, 1), torch.randn(200, 4) * torch.tensor([0.1, 1, 3, 10])
    targets = inputs @ torch.tensor([[5.0], [1], [0.3], [-0.1]]) + torch.randn(200, 1)
    network = ModuleNetwork(layer, layer, list(layer.parameters()), inputs)
    regression, fitted = Regression(network, CriticOptions(critic_damping=1e-6)), network.weights()
    regression.refresh(inputs)
    for _ in range(40):
        fitted = regression.step(fitted, Sample(inputs, lambda outputs: targets - outputs))
    network.move(fitted)
    x = torch.cat([inputs, torch.ones(200, 1)], 1)
    best = (x @ torch.linalg.lstsq(x, targets).solution - targets).square().mean()
    assert (layer(inputs) - targets).square().mean() < 1.01 * best
