"""The composite problem ψ(x) = f(x) + Σ wᵢ|xᵢ|, as every method sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from stro.optim.proximal import soft_threshold
from stro.optim.result import Array

Indices = NDArray[np.intp]
Product = Callable[[Array], Array]
Hessian: TypeAlias = Array | LinearOperator

ROUNDING = 1e-13  # a generous bound on the relative error of a value of f


class Smooth(Protocol):
    """A twice differentiable mean over `n_samples` terms."""

    @property
    def n_samples(self) -> int: ...

    @property
    def entering_share(self) -> float:
        """By what share of itself the support may grow in one step: small where a wider Hessian costs much more."""

    def evaluate(self, x: Array) -> tuple[float, Array]:
        """The value and the gradient."""

    def hessian(self, x: Array, block: Indices) -> Array | Product:
        """The Hessian's rows and columns in `block`, which is sorted and covers the support of x."""

    def batch(self, rows: Indices) -> "Smooth":
        """The mean over these terms alone."""


@dataclass(frozen=True, eq=False)
class Point:
    """x with f(x) and ∇f(x), which are estimates from a batch if `sampled`."""

    x: Array
    value: float
    gradient: Array
    weights: Array
    sampled: bool = False

    @cached_property
    def objective(self) -> float:
        """ψ(x), or infinity where f or its gradient is not finite, so that such a point fails every test."""
        objective = self.value + float(self.weights @ np.abs(self.x))
        return objective if np.isfinite(objective) and np.isfinite(self.gradient).all() else np.inf

    @cached_property
    def subgradient(self) -> Array:
        """The shortest element of ∂ψ(x). It is the limit of F(x)/t as t → 0, and zero just where x is stationary."""
        at_zero = soft_threshold(self.gradient, self.weights)
        return np.where(self.x == 0, at_zero, self.gradient + self.weights * np.sign(self.x))

    @cached_property
    def stationarity(self) -> float:
        return float(np.linalg.norm(self.subgradient))

    @property
    def rounding(self) -> float:
        """Changes in ψ below this may be rounding error."""
        return ROUNDING * max(1.0, abs(self.objective))

    def improves_on(self, other: "Point", margin: float = 0.0) -> bool:
        """Whether ψ fell by `margin`. Where rounding hides the change, stationarity decides."""
        if abs(self.objective - other.objective) <= other.rounding:
            return self.stationarity < other.stationarity
        return self.objective < other.objective - margin


class Problem:
    """Evaluates f on all the data or on a batch of it, and counts the work in passes over the data."""

    def __init__(self, smooth: Smooth, weights: Array) -> None:
        self.smooth, self.weights = smooth, weights
        self.data_passes = 0.0

    def draw(self, size: float, rng: np.random.Generator) -> Smooth:
        """A batch without repeats, or f itself if `size` covers most of the data."""
        if 2 * size > self.smooth.n_samples:
            return self.smooth
        return self.smooth.batch(np.sort(rng.choice(self.smooth.n_samples, int(size), replace=False)))

    def at(self, x: Array, batch: Smooth | None = None) -> Point:
        batch = batch or self.smooth
        self._count(batch)
        return Point(x, *batch.evaluate(x), self.weights, sampled=batch is not self.smooth)

    def hessian(self, x: Array, block: Indices, batch: Smooth | None = None) -> Hessian:
        """Forming a block reads the batch once, and so does each product with a block that is not formed."""
        batch = batch or self.smooth
        self._count(batch)
        hessian = batch.hessian(x, block)
        if not callable(hessian):
            return hessian

        def product(v: Array) -> Array:
            self._count(batch)
            return hessian(v)

        return LinearOperator((block.size, block.size), product, dtype=float)

    def _count(self, batch: Smooth) -> None:
        self.data_passes += batch.n_samples / self.smooth.n_samples
