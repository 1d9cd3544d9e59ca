"""One extra step, after Yang, Milzarek, Wen and Zhang, Math. Program. 194 (2022).

Vectors are flat NumPy arrays or flat torch tensors: the solver and the torch optimiser both run this code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from stro.optim.proximal import soft_threshold

Vector: TypeAlias = Any
Lbfgs = Literal["coordinate", "full"]

MEMORY = 10
LEAST_COSINE = 1e-4
SAFETY = 0.25  # |Δ∇f|/|Δx| along one step lies well below L
SMOOTHING = 0.3


def is_coordinate(lbfgs: Lbfgs) -> bool:
    if lbfgs not in get_args(Lbfgs):
        raise ValueError(f"lbfgs must be 'coordinate' or 'full'; got {lbfgs!r}")
    return lbfgs == "coordinate"


def norm(v: Vector) -> float:
    return math.sqrt(float(v @ v))


def lbfgs_product(pairs: list[tuple[Vector, Vector]], v: Vector, least_scale: float) -> Vector:
    """W·v by the two-loop recursion, for pairs (u, y), oldest first, and W₀ = max(mean uᵀy/yᵀy, least_scale)·I.

    Pairs without clearly positive curvature are skipped, so W is positive definite.
    """
    used, scales = [], []
    for u, y in reversed(pairs):
        curvature, size = float(u @ y), norm(y)
        if curvature > LEAST_COSINE * norm(u) * size > 0:
            coefficient = float(u @ v) / curvature
            v = v - coefficient * y
            used.append((u, y, curvature, coefficient))
            scales.append(curvature / size / size)
    v = max(least_scale, sum(scales) / max(1, len(scales))) * v
    for u, y, curvature, coefficient in reversed(used):
        v = v + (coefficient - float(y @ v) / curvature) * u
    return v


@dataclass
class QuasiNewton:
    """The step, and what it remembers: the L-BFGS pairs, the step length t, and the reach, which bounds |d|/|F|."""

    coordinate: bool
    longest_reach: float
    rounding: float  # the relative error of a value of f
    step_length: float = 1.0
    reach: float = 1.0
    pairs: list[tuple[Vector, Vector]] = field(default_factory=list)

    def step(
        self,
        x: Vector,
        estimate: Callable[[Vector], tuple[float, Vector]],
        weights: Vector,
        damping: float = 1.0,
        may_cross: Vector = True,
    ) -> Vector:
        """The next x. `estimate` gives the value and gradient of f on one batch, and `damping` multiplies t.

            F = x − proxₜ(x − t∇f(x)),    z = x − W·F/t,    x⁺ = proxₜ(z − t∇f(z))

        z is kept on the proximal point's orthant. If ψ on the batch is higher at z, x stays and the reach shrinks.
        Coordinates outside the mask `may_cross` can reach zero, but neither leave nor cross it.
        """

        def descend(point: Vector, gradient: Vector, t: float) -> Vector:
            moved = soft_threshold(point - t * gradient, t * weights)
            return moved * ((moved * point > 0) | may_cross)

        t = damping * self.step_length
        value, gradient = estimate(x)
        proximal = descend(x, gradient, t)
        residual, active = x - proximal, proximal != 0
        if norm(residual) == 0:
            return x
        direction = self._direction(residual, active, t)
        stretch = norm(direction) / norm(residual)
        z = x - direction * (self.reach / max(self.reach, stretch))
        z = z * ((z * proximal > 0) | (weights == 0))

        value_z, gradient_z = estimate(z)
        moved, change = z - x, gradient_z - gradient
        rise = value_z - value + float(weights @ (abs(z) - abs(x)))
        if not math.isfinite(rise + norm(change)):
            self.restart()
            return x
        response = change if self.coordinate else (z - descend(z, gradient_z, t) - residual) / t
        self.pairs = [*self.pairs, (moved, response)][-MEMORY:]
        self._adapt_step_length(norm(moved), norm(change * active))
        if rise > self.rounding * abs(value):
            self._retreat(min(self.reach, stretch))
            return x
        self.reach = min(1.5 * self.reach, self.longest_reach)
        return descend(z, gradient_z, min(t, damping * self.step_length))

    def restart(self) -> None:
        """Fall back on short proximal gradient steps."""
        self.pairs, self.reach, self.step_length = [], 1.0, self.step_length / 4

    def _direction(self, residual: Vector, active: Vector, t: float) -> Vector:
        """W·F/t. The coordinate form applies L-BFGS to the active coordinates alone, where F/t changes as ∇f does."""
        if not self.coordinate:
            return lbfgs_product(self.pairs, residual / t, t)
        mask = active + 0 * residual  # multiplying by floats is faster than by booleans
        pairs = [(u * mask, y * mask) for u, y in self.pairs]
        return lbfgs_product(pairs, residual * mask / t, t) + residual * (1 - mask)

    def _adapt_step_length(self, moved: float, change: float) -> None:
        """Keep t near a running geometric mean of SAFETY·|Δx|/|Δ∇f|."""
        ratio = SAFETY * moved / change / self.step_length if change > 0 else math.inf
        self.step_length *= min(max(ratio, 1e-3), 10.0) ** SMOOTHING

    def _retreat(self, failed_reach: float) -> None:
        if failed_reach <= 1:
            self.step_length /= 2
        self.reach = max(1.0, failed_reach / 2)
