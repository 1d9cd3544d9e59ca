"""Exact Fisher-vector products, and conjugate gradients to solve with them."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stro.trust_region.network import Inputs, Network, count


@torch.enable_grad()
def fisher_product(
    network: Network, inputs: Inputs, divergence: Callable[[Tensor, Tensor], Tensor], vector: Tensor
) -> Tensor:
    """F·vector, where F is the Hessian of mean(divergence(now, moved)) in the moved weights, at the present ones."""
    total, pieces = torch.zeros_like(vector), network.views(vector)
    for _, part in network.chunks(inputs):
        outputs = network.forward(part)
        distance = divergence(outputs.detach(), outputs).sum()
        gradients = torch.autograd.grad(distance, network.parameters, create_graph=True, materialize_grads=True)
        slope = torch.stack([(gradient * piece).sum() for gradient, piece in zip(gradients, pieces, strict=True)])
        total += network.flatten(torch.autograd.grad(slope.sum(), network.parameters, materialize_grads=True))
    return total / count(inputs)


class Solution(NamedTuple):
    x: Tensor
    status: Literal["converged", "iteration limit", "no curvature"]
    iterations: int
    residual: float


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, max_iterations: int, tolerance: float = 1e-4
) -> Solution:
    """Solve product(x) = b from x = 0. Stops, with the last good x, where the curvature is not positive."""
    x, residual, direction = torch.zeros_like(b), b.clone(), b.clone()
    first = size = float(b @ b)
    for iteration in range(max_iterations):
        if size <= tolerance**2 * first:
            return Solution(x, "converged", iteration, size**0.5)
        image = product(direction)
        curvature = float(direction @ image)
        if not 0 < curvature < float("inf"):
            return Solution(x, "no curvature", iteration, size**0.5)
        x += size / curvature * direction
        residual -= size / curvature * image
        size, previous = float(residual @ residual), size
        direction = residual + size / previous * direction
    return Solution(x, "iteration limit", max_iterations, size**0.5)
