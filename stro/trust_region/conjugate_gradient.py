"""Conjugate gradients, for a matrix that is known only by its products."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stro.trust_region.network import Operator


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
