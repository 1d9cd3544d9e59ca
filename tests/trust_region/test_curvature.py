import pytest
import torch
from torch import nn

from stro.trust_region.families import Categorical, Gaussian
from stro.trust_region.fisher import conjugate_gradient, fisher_operator
from stro.trust_region.kfac import Kfac
from stro.trust_region.network import Network


def network_of(module, inputs, chunk=8192):
    return Network(module, module.double(), list(module.parameters()), inputs, chunk)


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
    dense, product = dense_fisher(network, inputs, family), fisher_operator(network, inputs, family.kl)
    for vector in torch.randn_like(dense[:2]):
        torch.testing.assert_close(product(vector), dense @ vector)


@pytest.mark.parametrize("first", [nn.Linear(4, 5), nn.Conv2d(1, 5, 2)], ids=["linear", "conv"])
def test_kronecker_factors_equal_the_dense_blocks_for_one_input(first):
    inputs, family = torch.randn((1, 4) if isinstance(first, nn.Linear) else (1, 1, 2, 2)).double(), Categorical([3])
    network = network_of(nn.Sequential(first, nn.ELU(inplace=True), nn.Flatten(), nn.Linear(5, 3, bias=False)), inputs)
    a1, g1, a2, g2 = kfac_of(network, inputs, family, 0.1).factors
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
    product = fisher_operator(network, inputs, lambda old, new: 0.5 * (new - old).square().sum(1))(vector)
    torch.testing.assert_close(kfac.solve(product), vector, atol=1e-3, rtol=1e-3)


def test_kfac_gives_the_natural_gradient_of_a_linear_gaussian():
    inputs, family = torch.randn(50, 4).double() + 1, Gaussian(2)
    layer, log_std = nn.Linear(4, 2).double(), torch.tensor([[-1.0, 0.5]]).double()
    network = Network(
        lambda x: torch.cat([layer(x), log_std.expand(len(x), 2)], 1), layer, [*layer.parameters()], inputs
    )
    vector = torch.randn_like(network.weights())
    solved = kfac_of(network, inputs, family, 1e-14).solve(fisher_operator(network, inputs, family.kl)(vector))
    torch.testing.assert_close(solved, vector, atol=1e-3, rtol=1e-3)


def test_layers_that_kfac_does_not_know_get_an_ascent_direction():
    inputs, twice = torch.randn(9, 4).double(), nn.Linear(4, 4)
    network = network_of(nn.Sequential(twice, nn.LayerNorm(4), twice, nn.Linear(4, 3)), inputs)
    assert (len(network.layers), len(network.loose)) == (1, 4)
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
