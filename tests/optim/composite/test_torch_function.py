import numpy as np
import pytest
import torch

from stro.optim import Status, l1_logistic, minimize

every_method = pytest.mark.parametrize("method", ["newton", "trust_region", "stochastic_newton", "extra_step"])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def assert_stationary(f, result, penalty):
    assert result.converged
    gradient, support = torch.func.grad(f)(result.x), result.x != 0
    assert gradient.abs().max() <= penalty + 1e-8
    assert (gradient + penalty * result.x.sign())[support].abs().max() <= 1e-8


@every_method
@pytest.mark.parametrize("penalty", [0.0, 0.5])
@pytest.mark.parametrize("start", [[-1.2, 1.0], [-1.2, 1.0] * 5])
def test_rosenbrock(method, penalty, start):
    result = minimize(rosenbrock, torch.tensor(start), penalty, method)
    assert_stationary(rosenbrock, result, penalty)
    assert result.objective == pytest.approx(float(rosenbrock(result.x) + penalty * result.x.abs().sum()))


@every_method
def test_leaves_a_maximum_for_the_bottom_of_a_double_well(method):
    result = minimize(lambda x: ((x**2 - 1) ** 2).sum() / 4, np.array([[0.2, -0.2], [0.01, 3.0]]), 0.1, method)
    bottom = np.roots([1, 0, -1, 0.1]).max()
    assert isinstance(result.x, np.ndarray)
    np.testing.assert_allclose(result.x, [[bottom, -bottom], [0, bottom]], rtol=1e-8)


@every_method
def test_a_nonconvex_mean_over_data(method):
    generator = torch.Generator().manual_seed(0)
    A = torch.randn(2000, 15, generator=generator, dtype=torch.float64)
    y = 2 * A[:, 0] - A[:, 1] + torch.empty(2000).cauchy_(generator=generator) / 10
    sizes = set()

    def robust_loss(x, rows):
        sizes.add(len(rows))
        return torch.log1p((A[rows] @ x - y[rows]) ** 2).mean()

    result = minimize(robust_loss, torch.zeros(15), 0.05, method, n_samples=2000)
    assert (min(sizes) < 2000) == (method in ("stochastic_newton", "extra_step"))
    assert_stationary(lambda x: robust_loss(x, torch.arange(2000)), result, 0.05)
    assert result.x.nonzero().flatten().tolist() == [0, 1]


@every_method
def test_agrees_with_l1_logistic(method):
    rng = np.random.default_rng(0)
    A, y = rng.standard_normal((80, 10)), rng.choice([-1.0, 1.0], 80)
    signed = torch.from_numpy(A * y[:, None])
    result = minimize(lambda x: torch.nn.functional.softplus(-signed @ x).mean(), np.ones(10), 0.03, method)
    np.testing.assert_allclose(result.x, l1_logistic(A, y, 0.03).x, atol=1e-7)


@every_method
def test_each_entry_can_have_its_own_weight(method):
    result = minimize(lambda x: ((x - 1) ** 2).sum() / 2, [-3, -3, -3], [0, 0.25, 2], method)
    np.testing.assert_allclose(result.x, [1, 0.75, 0], rtol=1e-8)


@every_method
def test_steps_back_from_outside_the_domain(method):
    result = minimize(lambda x: (10 * x - x.log()).sum(), [5.0], 1.0, method)
    np.testing.assert_allclose(result.x, [1 / 11], rtol=1e-8)


@every_method
@pytest.mark.parametrize("f", [lambda x: -x.sum(), lambda x: -(x**2).sum()], ids=["linear", "concave"])
def test_an_unbounded_problem_says_so(method, f):
    assert minimize(f, [1.0, 2.0], 0.1, method).status is Status.UNBOUNDED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x0": [np.nan, 0]}, "x0 contains NaN"),
        ({"x0": []}, "x0 is empty"),
        ({"penalty": -1}, "penalty must be"),
        ({"penalty": [1, 2, 3]}, "penalty must be"),
        ({"n_samples": 0}, "n_samples must be"),
        ({"f": lambda x: x}, "one element"),
        ({"f": lambda x: x.sum().item()}, "one element"),
        ({"f": lambda x: x.float().sum()}, "float64"),
        ({"f": lambda x: x.sqrt().sum()}, "NaN or infinite at x0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"f": rosenbrock, "x0": [0.0, 0.0], "penalty": 0.1} | change)


def test_float32_data_gets_a_remedy():
    with pytest.raises(RuntimeError, match=r"\.double\(\)"):
        minimize(lambda x: torch.ones(2) @ x, torch.zeros(2), 0.1)
