"""The extra-step method as a torch optimiser."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stro.optim.composite.quasi_newton import Lbfgs, QuasiNewton, is_coordinate

LONGEST_REACH = 30.0
AVERAGING = 0.01  # the share of each new gradient in the running mean


class ExtraStep(torch.optim.Optimizer):
    """Minimises loss + weight·Σ|p| by proximal quasi-Newton steps, which leave exact zeros in the parameters.

    As with `torch.optim.LBFGS`, `step` takes a closure that computes the loss, calls `backward` and returns the
    loss. It is called twice, on the same batch. Leave the penalty out of the loss.

    Args:
        params: parameters, or groups of them. A group may have its own `weight`, such as 0 for biases.
        weight: the l1 weight.
        lr: multiplies the step length, which the optimiser finds by itself. Anneal it to quieten batch noise.
        lbfgs: "coordinate" learns the curvature of the nonzero parameters alone, "full" that of all.
    """

    def __init__(self, params: ParamsT, weight: float = 0.0, lr: float = 1.0, lbfgs: Lbfgs = "coordinate") -> None:
        super().__init__(params, {"weight": weight, "lr": lr, "coordinate": is_coordinate(lbfgs)})
        self._check_groups()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss before it. After an error the parameters are as they were."""
        if closure is None:
            raise TypeError(
                "ExtraStep.step needs a closure that computes the loss, calls backward and returns the loss"
            )
        self._check_groups()
        trained = [(p, group["weight"]) for group in self.param_groups for p in group["params"] if p.requires_grad]
        parameters = [p for p, _ in trained]
        x = torch.cat([p.flatten() for p in parameters])
        weights = torch.cat([x.new_full((p.numel(),), weight) for p, weight in trained])
        settings = self.param_groups[0]
        state = self.state[settings["params"][0]]
        if state.get("size") != x.numel():  # the first step, or other parameters are being trained
            self._check_repeatable(closure, parameters)
            state.update(size=x.numel(), memory={}, mean_gradient=torch.zeros_like(x))
        rounding = 4 * torch.finfo(x.dtype).eps
        stepper = QuasiNewton(settings["coordinate"], LONGEST_REACH, rounding, **state["memory"])

        with _same_randomness(x):
            loss, gradient = self._evaluate(closure, parameters)
        if not math.isfinite(loss + gradient.sum()):
            raise ValueError("the loss or its gradient is NaN or infinite at the current parameters")

        def estimate(point: Tensor) -> tuple[float, Tensor]:
            if point is x:
                return float(loss), gradient
            _assign(parameters, point)
            trial_loss, trial_gradient = self._evaluate(closure, parameters)
            return float(trial_loss), trial_gradient

        # Batch noise alone would knock most zeros off zero, so leaving it takes the evidence of many batches.
        state["mean_gradient"] = state["mean_gradient"].lerp(gradient, AVERAGING)
        may_cross = state["mean_gradient"].abs() >= weights
        following = x
        try:
            following = stepper.step(x, estimate, weights, settings["lr"], may_cross)
        finally:
            _assign(parameters, following)
        state["memory"] = {"step_length": stepper.step_length, "reach": stepper.reach, "pairs": stepper.pairs}
        return loss

    def _evaluate(self, closure: Callable[[], Any], parameters: list[Tensor]) -> tuple[Any, Tensor]:
        self.zero_grad()
        with torch.enable_grad():
            loss = closure()
        if loss is None or all(p.grad is None for p in parameters):
            raise ValueError("the closure must call backward on the loss, and return the loss")
        return loss, torch.cat([p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters])

    def _check_repeatable(self, closure: Callable[[], Any], parameters: list[Tensor]) -> None:
        """Gradients from two batches would pass for huge curvature, and training would freeze without a sign."""
        losses = []
        for _ in range(2):
            with _same_randomness(parameters[0]):
                losses.append(float(self._evaluate(closure, parameters)[0]))
        if abs(losses[0] - losses[1]) > 1e-4 * abs(losses[0]):
            raise ValueError("the closure gave two losses for the same parameters: choose the batch outside it")

    def _check_groups(self) -> None:
        for group in self.param_groups:
            for name in "weight", "lr":
                if not 0 <= group[name] < math.inf:
                    raise ValueError(f"{name} must be finite and at least 0; got {group[name]}")
            if any(group[name] != self.param_groups[0][name] for name in ("lr", "coordinate")):
                raise ValueError("ExtraStep moves all parameters together, so groups may differ only in weight")


def _same_randomness(like: Tensor) -> Any:
    """Rewinds torch's generator on leaving, so that the next call of the closure has the same dropout."""
    return torch.random.fork_rng([] if like.is_cpu else [like.device], device_type=like.device.type)


def _assign(parameters: list[Tensor], flat: Tensor) -> None:
    for parameter, values in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))
