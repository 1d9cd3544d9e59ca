"""Exact Fisher-vector products, and conjugate gradients to solve with them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stro.trust_region.network import Inputs, Network, count

Operator = Callable[[Tensor], Tensor]


def fisher_operator(network: Network, inputs: Inputs, divergence: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    """v ↦ F·v, where F is the Hessian of mean(divergence(now, moved)) in the moved weights, at the present ones.

    It holds until the weights move.
    """
    parts = [part for _, part in network.chunks(inputs)]

    @lru_cache(maxsize=1)  # a batch of one chunk builds its graph once, and a larger one never holds them all
    @torch.enable_grad()
    def gradients(chunk: int) -> tuple[Tensor, ...]:
        outputs = network.forward(parts[chunk])
        distance = divergence(outputs.detach(), outputs).sum() / count(inputs)
        return torch.autograd.grad(distance, network.parameters, create_graph=True, materialize_grads=True)

    def product(vector: Tensor) -> Tensor:
        total, pieces = torch.zeros_like(vector), network.views(vector)
        for chunk in range(len(parts)):
            images = torch.autograd.grad(
                gradients(chunk), network.parameters, pieces, retain_graph=True, materialize_grads=True
            )
            total += network.flatten(images)
        return total

    return product


class Solution(NamedTuple):
    x: Tensor
    status: Literal["converged", "iteration limit", "no curvature"]
    iterations: int
    residual: float


def conjugate_gradient(
    product: Operator, b: Tensor, max_iterations: int, tolerance: float = 1e-4, precondition: Operator = torch.clone
) -> Solution:
    """Solve product(x) = b from x = 0. Stops, with the last good x, where the curvature is not positive.

    `precondition` approximates the inverse of `product`, and the residual is measured in its norm.
    """
    x, residual, direction = torch.zeros_like(b), b.clone(), precondition(b)
    first = size = abs(float(b @ direction))
    for iteration in range(max_iterations):
        if size <= tolerance**2 * first:
            return Solution(x, "converged", iteration, size**0.5)
        image = product(direction)
        curvature = float(direction @ image)
        if not 0 < curvature < float("inf"):
            return Solution(x, "no curvature", iteration, size**0.5)
        x += size / curvature * direction
        residual -= size / curvature * image
        correction = precondition(residual)
        size, previous = abs(float(residual @ correction)), size
        direction = correction + size / previous * direction
    return Solution(x, "iteration limit", max_iterations, size**0.5)
