from itertools import pairwise

import pytest
import torch
from torch import nn

from stro.trust_region.conjugate_gradient import conjugate_gradient
from stro.trust_region.factors import DenseFactor, LowRankFactor, factor_for
from stro.trust_region.families import Categorical, Gaussian
from stro.trust_region.kfac import Kfac
from stro.trust_region.mlp import Mlp, relu, tanh
from stro.trust_region.module_network import ModuleNetwork


def network_of(module, inputs, chunk=8192):
    return ModuleNetwork(module, module.double(), list(module.parameters()), inputs, chunk)


def kl_of(family):
    return lambda old, new, _: family.kl(old, new)


def dense_fisher(network, inputs, family):
    """The expected outer product of the score, summed over every action of a categorical."""
    total = 0
    for row in inputs:
        for log_p in network.forward(row[None])[0].log_softmax(0):
            score = network.flatten(torch.autograd.grad(log_p, network.parameters, retain_graph=True))
            total = total + log_p.exp().detach() * torch.outer(score, score)
    return total / len(inputs)


def kfac_of(network, inputs, family, damping):
    """With each input repeated, and unit vectors for noise, the sampled factors are exact."""
    kfac, width = Kfac(network, damping, memory=0.0), family.width
    noise = width**0.5 * torch.eye(width, dtype=torch.float64).repeat(len(inputs), 1)
    kfac.refresh(inputs.repeat_interleave(width, 0), lambda outputs: family.fisher_root(outputs, noise))
    return kfac


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("chunk", [3, 7])
def test_fisher_products_equal_the_dense_fisher_for_any_layers(chunk):
    inputs, family = torch.randn(7, 1, 4, 4).double(), Categorical([3])
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3))
    network = network_of(module, inputs, chunk)
    dense, product = dense_fisher(network, inputs, family), network.fisher(inputs, kl_of(family))
    for vector in torch.randn_like(dense[:2]):
        torch.testing.assert_close(product(vector), dense @ vector)


@pytest.mark.parametrize("first", [nn.Linear(4, 5), nn.Conv2d(1, 5, 2)], ids=["linear", "conv"])
def test_kronecker_factors_equal_the_dense_blocks_for_one_input(first):
    inputs, family = torch.randn((1, 4) if isinstance(first, nn.Linear) else (1, 1, 2, 2)).double(), Categorical([3])
    network = network_of(nn.Sequential(first, nn.ELU(inplace=True), nn.Flatten(), nn.Linear(5, 3, bias=False)), inputs)
    a1, g1, a2, g2 = (factor.moment for pair in kfac_of(network, inputs, family, 0.1).factors for factor in pair)
    dense = dense_fisher(network, inputs, family)
    torch.testing.assert_close(torch.kron(g1, a1), dense[:25, :25])
    torch.testing.assert_close(torch.kron(g2, a2), dense[25:, 25:])


def test_convolution_factors_are_exact_when_positions_are_independent():
    """Each output is a unit normal of its own, so the Fisher matrix is JᵀJ."""
    inputs = torch.randn(6, 2, 7, 7).double()
    network = network_of(nn.Sequential(nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.Flatten()), inputs)
    kfac = Kfac(network, 1e-12, memory=0.0)
    kfac.refresh(inputs, lambda outputs: torch.eye(3).double().repeat(2, 1).repeat_interleave(16, 1) * 3**0.5)
    vector = torch.randn_like(network.weights())
    product = network.fisher(inputs, lambda old, new, _: 0.5 * (new - old).square().sum(1))(vector)
    torch.testing.assert_close(kfac.solve(product), vector, atol=1e-3, rtol=1e-3)


def test_kfac_gives_the_natural_gradient_of_a_linear_gaussian():
    inputs, family = torch.randn(50, 4).double() + 1, Gaussian(2)
    layer, log_std = nn.Linear(4, 2).double(), torch.tensor([[-1.0, 0.5]]).double()
    network = ModuleNetwork(
        lambda x: torch.cat([layer(x), log_std.expand(len(x), 2)], 1), layer, [*layer.parameters()], inputs
    )
    vector = torch.randn_like(network.weights())
    solved = kfac_of(network, inputs, family, 1e-14).solve(network.fisher(inputs, kl_of(family))(vector))
    torch.testing.assert_close(solved, vector, atol=1e-3, rtol=1e-3)


def test_layers_that_kfac_does_not_know_get_an_ascent_direction():
    inputs, twice = torch.randn(9, 4).double(), nn.Linear(4, 4)
    network = network_of(nn.Sequential(twice, nn.LayerNorm(4), twice, nn.Linear(4, 3)), inputs)
    assert (len(network.layers), len(network.loose)) == (2, 2)
    gradient = torch.randn_like(network.weights())
    direction = kfac_of(network, inputs, Categorical([3]), 0.1).solve(gradient)
    assert all(
        (g * d).sum() > 0 for g, d in zip(network.blocks(gradient)[1], network.blocks(direction)[1], strict=True)
    )


def test_conjugate_gradient_solves_and_says_when_it_did_not():
    root, b = torch.randn(8, 8).double(), torch.randn(8).double()
    matrix = root @ root.T + torch.eye(8)
    solution = conjugate_gradient(matrix.mv, b, 50, tolerance=1e-12)
    assert solution.status == "converged"
    torch.testing.assert_close(solution.x, torch.linalg.solve(matrix, b))
    assert conjugate_gradient(matrix.mv, b, 2).status == "iteration limit"


def test_a_few_iterations_from_kfac_come_nearest_to_the_natural_gradient():
    inputs, family = torch.randn(200, 4).double() * torch.tensor([0.1, 1, 3, 10]), Categorical([3])
    network = network_of(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), inputs)
    dense, kfac = dense_fisher(network, inputs, family), kfac_of(network, inputs, family, 1e-3)
    matrix = dense + 1e-3 * torch.eye(len(dense))
    natural = torch.randn_like(network.weights())
    gradient = matrix @ natural

    def error(iterations, **options):
        miss = conjugate_gradient(matrix.mv, gradient, iterations, 1e-10, **options).x - natural
        return miss @ matrix @ miss

    assert error(4, precondition=kfac.solve) < min(error(4), error(1, precondition=kfac.solve)) / 2
    assert error(len(dense), precondition=kfac.solve) < 1e-9


@pytest.mark.parametrize("factor", [0.0, -1.0, float("nan")])
def test_conjugate_gradient_stays_put_without_curvature(factor):
    solution = conjugate_gradient(lambda v: factor * v, torch.ones(3), 10)
    assert solution.status == "no curvature"
    assert not solution.x.any()


@pytest.mark.parametrize(("activation", "layer"), [(tanh, nn.Tanh), (relu, nn.ReLU)])
@pytest.mark.parametrize("sizes", [(5, 2), (5, 7, 6, 2), (5, 7, 1)])
def test_the_hand_written_mlp_equals_autograd(activation, layer, sizes):
    n, inputs, mlp = sizes[-1], torch.randn(9, 5), Mlp(sizes, activation, tail=sizes[-1])
    mlp.shift, mlp.scale, mlp.tail = torch.randn(3, n)
    module = nn.Sequential(*(m for pair in pairwise(sizes) for m in (nn.Linear(*pair), layer())))[:-1]

    def forward(x):
        return torch.cat([mlp.shift + mlp.scale * module(x), mlp.tail.expand(len(x), n)], 1)

    reference = ModuleNetwork(forward, module, list(module.parameters()), inputs)
    mlp.move(reference.weights())
    slopes, vector, found = torch.randn(9, 2 * n), torch.randn_like(mlp.flat), []
    for network, x in ((mlp, nn.functional.pad(inputs, (0, 1), value=1.0)), (reference, inputs)):
        signals = network.signals(x, lambda _: slopes)
        found.append([network.gradient(x, lambda *_: slopes), signals, network.fisher(x, kl_of(Gaussian(n)))(vector)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_layer_called_twice_gets_the_factors_of_one_call_that_serves_both():
    inputs, trunk, heads = torch.randn(6, 4).double(), nn.Linear(4, 5), nn.ModuleList(nn.Linear(5, 1) for _ in "ab")
    module, factors = nn.ModuleList([trunk, heads]).double(), []
    for features in (lambda x: [trunk(x)] * 2, lambda x: [trunk(x), trunk(x)]):

        def forward(x, features=features):
            return torch.cat([head(part) for head, part in zip(heads, features(x), strict=True)], 1)

        network = ModuleNetwork(forward, module, list(module.parameters()), inputs)
        kfac = Kfac(network, 0.1, memory=0.0)
        kfac.refresh(inputs.repeat_interleave(2, 0), lambda _: torch.eye(2).double().repeat(6, 1))
        factors.append([factor.moment for factor in kfac.factors[0]])
    torch.testing.assert_close(*factors)


@pytest.mark.parametrize("kind", ["few directions", "one-hot"])
def test_a_low_rank_factor_solves_as_the_dense_one_where_its_form_fits(kind):
    size, basis, factors = 600, torch.randn(20, 600), (DenseFactor(), LowRankFactor())
    for weight in (1.0, 0.5, 0.5):
        one_hot = torch.eye(size)[torch.randint(40, (100,)) ** 2 // 3]
        rows = torch.randn(100, 20) @ basis / 20 if kind == "few directions" else one_hot
        for factor in factors:
            factor.absorb(rows, 100, weight)
            factor.invert(torch.tensor(0.05))
    wanted = torch.cat([rows[:3], torch.randn(3, size)])
    dense, low_rank = (factor.solve(wanted) for factor in factors)
    assert ((dense - low_rank).norm(dim=1) < 0.02 * dense.norm(dim=1)).all()
    assert isinstance(factor_for(size, 64), LowRankFactor) and isinstance(factor_for(size, 256), DenseFactor)
