import io
import itertools

import pytest
import torch
from torch import nn

from stro.optim import ProbabilisticLineSearch
from stro.optim.line_search import optimizer as optimizer_module


class Regression:
    def __init__(self):
        torch.manual_seed(0)
        self.x = torch.randn(500, 5)
        self.y = self.x @ torch.randn(5, 1) + 0.1 * torch.randn(500, 1)
        self.model = nn.Linear(5, 1)

    def losses(self, rows=slice(None)):
        return (self.model(self.x[rows]) - self.y[rows]).square()

    def batch(self):
        return self.losses(torch.randint(500, (32,)))

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def train(self, optimizer, steps):
        for _ in range(steps):
            optimizer.step(self.batch)


@pytest.mark.parametrize("initial_step", [1e-6, 1e-2, 1e2, 1e30])
def test_reaches_the_least_squares_loss_from_any_initial_step(initial_step):
    problem = Regression()
    problem.train(ProbabilisticLineSearch(problem.model.parameters(), initial_step), 150)
    design = torch.cat([problem.x, torch.ones(500, 1)], 1)
    best = (design @ torch.linalg.lstsq(design, problem.y).solution - problem.y).square().mean()
    assert problem.losses().mean() < 1.5 * best


def test_rare_hard_samples_do_not_collapse_the_step():
    torch.manual_seed(0)
    x = torch.randn(500, 5)
    y = (x[:, 0] > 0).long()
    model = nn.Linear(5, 2)
    optimizer = ProbabilisticLineSearch(model.parameters())
    steps = []
    for _ in range(600):
        optimizer.step(
            lambda: nn.functional.cross_entropy(model(x[i := torch.randint(500, (8,))]), y[i], reduction="none")
        )
        steps.append(optimizer.last_search.step)
    assert torch.tensor(steps[-100:]).median() > 0.05
    assert (model(x).argmax(1) == y).float().mean() > 0.97


def test_the_search_is_given_the_batch_statistics(monkeypatch):
    problem, given = Regression(), {}
    real = optimizer_module.search
    monkeypatch.setattr(optimizer_module, "search", lambda f, **start: given.update(start) or real(f, **start))
    residuals = (problem.model(problem.x) - problem.y).detach()
    per_sample = 2 * residuals * torch.cat([problem.x, torch.ones(500, 1)], 1)
    gradient, before = per_sample.mean(0), problem.weights()
    optimizer = ProbabilisticLineSearch(problem.model.parameters())
    loss = optimizer.step(problem.losses)
    assert given["value_sd"] == pytest.approx(residuals.square().std().item() / 500**0.5, rel=1e-4)
    assert given["slope"] == pytest.approx(-float(gradient @ gradient), rel=1e-4)
    assert given["slope_sd"] == pytest.approx((gradient**2 @ per_sample.var(0) / 500).sqrt().item(), rel=1e-4)
    torch.testing.assert_close(problem.weights(), before - optimizer.last_search.step * gradient)
    torch.testing.assert_close(loss, problem.losses().mean())


def test_parameters_end_at_the_chosen_step_even_if_it_was_not_the_last_tried():
    x = torch.zeros((), requires_grad=True)
    optimizer = ProbabilisticLineSearch([x], initial_step=1.0)
    loss = optimizer.step(lambda: torch.where(x < 50, -x, torch.nan).expand(2))
    assert optimizer.last_search.trials[-2:] == (32, 64)
    assert (x.item(), loss.item()) == (32, -32)


def test_the_last_point_is_reused_unless_the_parameters_were_changed():
    problem = Regression()
    optimizer = ProbabilisticLineSearch(problem.model.parameters())

    def evaluations_at_the_start():
        before = optimizer.evaluations
        optimizer.step(problem.batch)
        return optimizer.evaluations - before - optimizer.last_search.evaluations

    assert [evaluations_at_the_start(), evaluations_at_the_start()] == [1, 0]
    nn.init.zeros_(problem.model.weight)
    assert evaluations_at_the_start() == 1
    frozen = problem.model.bias.requires_grad_(False).clone()
    assert evaluations_at_the_start() == 1
    assert torch.equal(problem.model.bias, frozen)


def test_resuming_from_a_checkpoint_is_exact():
    first, second, file = Regression(), Regression(), io.BytesIO()
    optimizer = ProbabilisticLineSearch(first.model.parameters())
    first.train(optimizer, 5)
    torch.save((first.model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), file)
    first.train(optimizer, 5)

    file.seek(0)
    weights, state, generator = torch.load(file, weights_only=True)
    resumed = ProbabilisticLineSearch(second.model.parameters())
    resumed.load_state_dict(state)
    second.model.load_state_dict(weights)
    torch.set_rng_state(generator)
    second.train(resumed, 5)
    assert torch.equal(first.weights(), second.weights())
    assert resumed.evaluations == optimizer.evaluations


def test_a_closure_that_raises_leaves_the_parameters_alone():
    problem = Regression()
    before, batches = problem.weights(), iter([slice(10)])
    with pytest.raises(StopIteration):
        ProbabilisticLineSearch(problem.model.parameters()).step(lambda: problem.losses(next(batches)))
    assert torch.equal(problem.weights(), before)


def test_non_finite_losses_never_reach_the_parameters():
    problem = Regression()
    before, factors = problem.weights(), itertools.chain([1.0], itertools.repeat(torch.nan))
    optimizer = ProbabilisticLineSearch(problem.model.parameters())
    optimizer.step(lambda: problem.batch() * next(factors))
    with pytest.raises(FloatingPointError, match="not finite"):
        optimizer.step(lambda: problem.batch() * next(factors))
    assert torch.equal(problem.weights(), before)


def test_a_zero_gradient_is_no_error():
    x = torch.zeros(3, requires_grad=True)
    assert ProbabilisticLineSearch([x]).step(lambda: x.square() + 2) == 2
    assert not x.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_noiseless_problem_converges_and_stays_there(dtype):
    x = torch.zeros(3, dtype=dtype, requires_grad=True)
    curvature, target = torch.tensor([1.0, 3.0, 9.0], dtype=dtype), torch.tensor([0.1, -2.3, 0.7], dtype=dtype)
    optimizer = ProbabilisticLineSearch([x])
    for _ in range(400):
        optimizer.step(lambda: (1 + (curvature * (x - target).square() + x / 3).sum()).expand(2))
    torch.testing.assert_close(x, target - 1 / (6 * curvature), atol=3 * torch.finfo(dtype).eps ** 0.5, rtol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.mean, "reduction='none'"),
        (lambda losses: losses[:1], "at least 2"),
        (lambda losses: losses.expand(-1, 3), r"shape \(32, 3\)"),
        (torch.detach, "do not depend"),
        (lambda losses: None, "NoneType"),
    ],
)
def test_a_wrong_closure_is_explained(spoil, message):
    problem = Regression()
    with pytest.raises((ValueError, TypeError), match=message):
        ProbabilisticLineSearch(problem.model.parameters()).step(lambda: spoil(problem.batch()))


def test_wrong_settings_are_refused():
    parameters = list(Regression().model.parameters())
    with pytest.raises(ValueError, match="initial_step"):
        ProbabilisticLineSearch(parameters, 0.0)
    with pytest.raises(ValueError, match="weight_decay"):
        ProbabilisticLineSearch([{"params": parameters, "weight_decay": 0.1}])
