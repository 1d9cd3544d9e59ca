"""`minimize`: the same methods for a smooth function written in torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stro.optim.composite.problem import Indices, Problem, Product
from stro.optim.composite.quasi_newton import Lbfgs
from stro.optim.composite.solve import MAX_ITER, TOLERANCE, Method, finite_array
from stro.optim.composite.units import solve_in_any_units
from stro.optim.result import Array, Result


@dataclass(frozen=True)
class TorchFunction:
    """f(x), or f(x, rows) where there are rows, with derivatives from autograd."""

    f: Callable[..., Tensor]
    shape: tuple[int, ...]
    rows: Tensor | None
    entering_share = 10.0  # autograd works on all coordinates anyway

    @property
    def n_samples(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    def batch(self, rows: Indices) -> Self:
        return replace(self, rows=torch.from_numpy(rows))

    def evaluate(self, x: Array) -> tuple[float, Array]:
        _, value, gradient = self._differentiate(x, twice=False)
        return value.item(), gradient.numpy()

    def hessian(self, x: Array, block: Indices) -> Product:
        variable, _, gradient = self._differentiate(x, twice=True)
        if not gradient.requires_grad:  # f is linear
            return np.zeros_like
        padded = np.zeros_like(x)

        def product(v: Array) -> Array:
            padded[block] = v
            along = torch.from_numpy(padded)
            (result,) = torch.autograd.grad(gradient, variable, along, retain_graph=True, materialize_grads=True)
            return result.detach().numpy()[block]

        return product

    @torch.enable_grad()
    def _differentiate(self, x: Array, twice: bool) -> tuple[Tensor, Tensor, Tensor]:
        variable = torch.tensor(x, requires_grad=True)
        shaped = variable.view(self.shape)
        value = self.f(shaped) if self.rows is None else self.f(shaped, self.rows)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise ValueError("f must return a tensor of one element, computed from x by torch operations")
        if value.dtype != torch.float64:
            raise ValueError(f"f must compute in float64, but returned {value.dtype}")
        return variable, value, torch.autograd.grad(value, variable, create_graph=twice)[0]


def minimize(
    f: Callable[..., Tensor],
    x0: Tensor | ArrayLike,
    penalty: Tensor | ArrayLike,
    method: Method = "newton",
    *,
    n_samples: int | None = None,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITER,
    lbfgs: Lbfgs = "coordinate",
    seed: int = 0,
) -> Result[Any]:
    """Find a stationary point of f(x) + Σ penalty·|x|, for a smooth f that need not be convex.

    f takes a float64 tensor shaped like x0. If it is a mean over data, give `n_samples` and write it as
    f(x, rows), the mean over those rows: the stochastic methods then use batches. `penalty` is one l1 weight, or
    one per entry of x0. The residual is the norm of the shortest subgradient, with each entry taken relative to its
    own scale. The solution is a tensor if x0 is one, and otherwise an array.
    """
    start, weights = _array("x0", x0), _array("penalty", penalty)
    if start.size == 0:
        raise ValueError("x0 is empty")
    if weights.shape not in ((), start.shape) or (weights < 0).any():
        raise ValueError(f"penalty must be at least 0, and be one number or have x0's shape {start.shape}")
    if n_samples is not None and (not isinstance(n_samples, Integral) or n_samples < 1):
        raise ValueError(f"n_samples must be a whole number, at least 1; got {n_samples!r}")

    function = TorchFunction(f, start.shape, None if n_samples is None else torch.arange(n_samples))
    problem = Problem(function, np.broadcast_to(weights, start.shape).flatten())
    try:
        if problem.at(start.flatten()).objective == np.inf:
            raise ValueError("f or its gradient is NaN or infinite at x0")
    except RuntimeError as error:
        error.add_note("minimize calls f with a float64 tensor on the CPU: convert f's data with .double()")
        raise
    result = solve_in_any_units(problem, start.flatten(), method, lbfgs, seed, tol, max_iter)
    x = result.x.reshape(start.shape)
    return replace(result, x=torch.from_numpy(x) if isinstance(x0, Tensor) else x)  # type: ignore[arg-type]


def _array(name: str, values: Tensor | ArrayLike) -> Array:
    return finite_array(name, values.numpy(force=True) if isinstance(values, Tensor) else values)
