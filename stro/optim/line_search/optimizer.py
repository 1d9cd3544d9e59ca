"""Stochastic gradient descent whose every step length comes from the probabilistic line search."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .moments import BatchGradient
from .scalar import SearchResult, StepMemory, search


class _Point(NamedTuple):
    """What one batch says about one setting of the parameters. The slope is along its own descent direction."""

    loss: float
    loss_sd: float
    slope: float
    slope_sd: float
    gradients: list[Tensor]


class _Trial(NamedTuple):
    """One call of the closure. Most of the cost of its noise levels is put off until a search starts from it."""

    loss: float
    loss_sd: float
    gradient: BatchGradient

    def point(self) -> _Point | None:
        """None if anything is not finite."""
        gradients = self.gradient.mean
        slope = -_dot(gradients, gradients)
        if not math.isfinite(self.loss + self.loss_sd + slope):
            return None
        slope_var = _dot([v.mul_(g) for v, g in zip(self.gradient.variances(), gradients, strict=True)], gradients)
        return _Point(self.loss, self.loss_sd, slope, math.sqrt(slope_var), gradients) if slope_var < math.inf else None


class ProbabilisticLineSearch(torch.optim.Optimizer):
    """SGD without a learning rate (Mahsereci and Hennig, arXiv 1502.02846).

    `step` takes a closure that draws a fresh batch and returns its per-sample losses, shape (m,) with m ≥ 2,
    without calling `backward`. `initial_step` is only where the first search starts looking.
    """

    last_search: SearchResult | None = None
    _versions: list[tuple[bool, int]] | None = None

    def __init__(self, params: ParamsT, initial_step: float = 0.01) -> None:
        if not 0 < initial_step < math.inf:
            raise ValueError(f"initial_step must be positive and finite, not {initial_step}")
        super().__init__(params, {})
        memory = StepMemory(float(initial_step), float(initial_step))
        self._shared.update(memory=vars(memory), evaluations=0, point=None, peak_loss_sd=0.0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if options := sorted(set(param_group) - {"params", "param_names", "name"}):
            raise ValueError(f"one search moves all parameters together, so a group cannot set {', '.join(options)}")
        super().add_param_group(param_group)
        if any(p.is_complex() for p in param_group["params"]):
            raise ValueError("complex parameters are not supported")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._versions = None

    @property
    def evaluations(self) -> int:
        """How often the closure has been called."""
        return self._shared["evaluations"]

    @property
    def _shared(self) -> dict[str, Any]:
        """State of the optimiser as a whole. It is filed under the first parameter so that `state_dict` holds it."""
        return self.state[self.param_groups[0]["params"][0]]

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:  # type: ignore[override]
        """Run one line search, and return the mean batch loss where it ends.

        If the closure raises, the parameters are left as they were.
        """
        if closure is None:
            raise TypeError("step needs a closure that returns one loss per sample")
        parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        start = self._recall(parameters) or self._evaluate(closure, parameters).point()
        if start is None:
            raise FloatingPointError("the loss or its gradient is not finite at the current parameters")
        if start.slope == 0:  # there is no line to search; the next step draws another batch
            self._remember(parameters, None)
            return torch.tensor(start.loss)
        self._shared["peak_loss_sd"] = max(self._shared["peak_loss_sd"], start.loss_sd)
        result, end = self._search(closure, parameters, start)
        self._shared["memory"] = vars(StepMemory(**self._shared["memory"]).after(result))
        self._remember(parameters, end)
        self.last_search = result
        return torch.tensor(result.value)

    def _search(
        self, closure: Callable[[], Tensor], parameters: list[Tensor], start: _Point
    ) -> tuple[SearchResult, _Point | None]:
        """Move the parameters to the chosen step. The point there is known if that step was the last one tried."""
        origin = [p.clone() for p in parameters]
        latest: list[_Trial] = []

        def move(step: float) -> None:
            for p, x, gradient in zip(parameters, origin, start.gradients, strict=True):
                torch.sub(x, gradient, alpha=step, out=p)

        def evaluate(step: float) -> tuple[float, float]:
            latest.clear()  # frees its graph before the next is built
            move(step)
            latest.append(trial := self._evaluate(closure, parameters))
            return trial.loss, -_dot(trial.gradient.mean, start.gradients)

        try:
            result = search(
                evaluate,
                value=start.loss,
                slope=start.slope,
                value_sd=start.loss_sd,
                slope_sd=start.slope_sd,
                initial_step=self._shared["memory"]["initial_step"],
                max_step=min(torch.finfo(p.dtype).max for p in parameters),
                peak_value_sd=self._shared["peak_loss_sd"],
            )
            if result.step == result.trials[-1]:
                return result, latest[0].point()
        except BaseException:
            move(0.0)
            raise
        move(result.step)
        return result, None

    def _evaluate(self, closure: Callable[[], Tensor], parameters: list[Tensor]) -> _Trial:
        with torch.enable_grad():
            losses = _checked(closure())
        self._shared["evaluations"] += 1
        loss_sd, loss = (x.item() for x in torch.std_mean(losses.double()))
        return _Trial(loss, loss_sd / math.sqrt(len(losses)), BatchGradient(losses, parameters))

    def _current_versions(self) -> list[tuple[bool, int]]:
        return [(p.requires_grad, p._version) for group in self.param_groups for p in group["params"]]

    def _remember(self, parameters: list[Tensor], point: _Point | None) -> None:
        """The point where a search ends starts the next, which saves an evaluation."""
        self._shared["point"] = point and point[:-1]
        self._versions = self._current_versions()
        if point:
            for p, gradient in zip(parameters, point.gradients, strict=True):
                self.state[p]["gradient"] = gradient

    def _recall(self, parameters: list[Tensor]) -> _Point | None:
        """None if there is no point, or if someone else has since changed the parameters."""
        if self._shared["point"] is None or self._versions not in (None, self._current_versions()):
            return None
        if any("gradient" not in self.state[p] for p in parameters):
            return None
        return _Point._make([*self._shared["point"], [self.state[p]["gradient"] for p in parameters]])


def _checked(losses: Tensor) -> Tensor:
    if not isinstance(losses, Tensor):
        raise TypeError(f"the closure must return a tensor of per-sample losses, not {type(losses).__name__}")
    if losses.dim() == 0 or len(losses) < 2 or losses.numel() != len(losses):
        raise ValueError(
            f"the closure must return one loss for each of at least 2 samples, but its result has shape "
            f"{tuple(losses.shape)}: use reduction='none', and sum over every dimension but the first"
        )
    if losses.grad_fn is None:
        raise ValueError("the closure's losses do not depend on any parameter that requires a gradient")
    return losses.flatten()


def _dot(left: list[Tensor], right: list[Tensor]) -> float:
    # Half precision would overflow or underflow in a sum of products.
    wide = ((a, b) if a.itemsize > 2 else (a.float(), b.float()) for a, b in zip(left, right, strict=True))
    return sum(torch.dot(a.flatten(), b.flatten()).item() for a, b in wide)
