"""Maximise the surrogate L subject to mean KL(π_k ‖ π) ≤ δ, by preconditioned steps with a line search."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.conjugate_gradient import conjugate_gradient
from stro.trust_region.kfac import Kfac
from stro.trust_region.local_model import ALL, LocalModel
from stro.trust_region.network import Network, Rows
from stro.trust_region.options import StepOptions
from stro.trust_region.sampling import draw_noise, draw_rows

MAX_BACKTRACKS = 12
# A step aims just inside the boundary, so that the first try usually fits.
AIM = 0.95
# The same where the curvature is measured on a small part of the batch, and so is less sure.
ROUGH_AIM = 0.7
# Curvature is measured by a move of about this KL: large enough for float32, small enough to be quadratic.
PROBE_KL = 0.01
# A shared value may move by this multiple of its radius before it limits the step.
VALUE_SLACK = 4.0
# Inner steps stop when L changes by less than this, relatively, or the entropy by more than this.
GAIN_TOLERANCE, ENTROPY_TOLERANCE = 1e-4, 0.05


@dataclass
class Step:
    """What the subproblem did. With no inner step taken, the weights are exactly as they were."""

    stop: str = "inner steps"
    radius: float = 0.0
    kl: float = 0.0
    gain: float = 0.0  # predicted, in the rewards' units
    gradient_norm: float = 0.0
    inner_steps: int = 0
    backtracks: int = 0
    cg_iterations: int = 0
    value_move: float = 0.0


class Line(NamedTuple):
    start: Tensor
    direction: Tensor
    slope: float  # of L
    policy_slope: float  # of L without a shared value's term
    kl_rate: float  # KL ≈ kl_rate·step²
    value_rate: float


class Subproblem:
    """`log_std`, a Gaussian policy's free log standard deviation, is not among the network's parameters."""

    def __init__(self, network: Network, log_std: Tensor | None, options: StepOptions, rng: np.random.Generator):
        self.network, self.log_std, self.options, self.rng = network, log_std, options, rng
        self.kfac = Kfac(network, options.damping, options.curvature_memory)
        self.solves = 0
        self.calibration = 1.0  # the true step to a given KL, over the step that the preconditioner implies

    def solve(self, model: LocalModel, radius_for: Callable[[float], float]) -> Step:
        """Move the weights to the trial point. `radius_for` maps ‖∇L‖, in the Fisher norm, to δ."""
        options, report = self.options, Step()
        share = options.std_share if self.log_std is not None else 0.0
        if options.preconditioner != "cg" and self.kfac.is_due(self.solves, options.curvature_interval):
            self._refresh_curvature(model)
        self.solves += 1
        origin = outputs = None
        for _ in range(options.inner_steps):
            batch = model.subset(self._draw(model, options.minibatch_size))
            at_start, line = self._line(batch, report)
            if origin is None:
                origin = at_start if batch is model else self.network.outputs(model.inputs)
            outputs = origin if outputs is None else outputs
            if line is None:
                report.stop = "no gradient"
                break
            if not report.inner_steps:
                report.gradient_norm = max(line.policy_slope, 0.0) / math.sqrt(2 * line.kl_rate)
                report.radius = radius_for(report.gradient_norm)
            moved = self._search(model, line, outputs, (1 - share) * report.radius, report)
            if moved is None:
                report.stop = "no ascent"
                break
            before, outputs = outputs, moved
            report.inner_steps += 1
            if report.inner_steps < options.inner_steps and (reason := self._converged(model, before, outputs)):
                report.stop = reason
                break

        if report.inner_steps:
            assert origin is not None and outputs is not None
            if share:
                outputs = self._step_log_std(model, origin, outputs, report)
            report.kl, report.gain = model.kl(outputs), model.unit * float(model.gains(outputs).mean())
            report.value_move = float(model.value_moves(origin, outputs).mean())
        return report

    def state_dict(self) -> dict[str, Any]:
        return {"calibration": self.calibration, "solves": self.solves, "kfac": self.kfac.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.calibration, self.solves = state["calibration"], state["solves"]
        self.kfac.load_state_dict(state["kfac"])

    def _draw(self, model: LocalModel, size: int | None) -> Rows:
        return draw_rows(self.rng, len(model), size, model.actions.device) if size and self.network.separable else ALL

    def _refresh_curvature(self, model: LocalModel) -> None:
        some = model.subset(self._draw(model, self.options.curvature_samples))
        self.kfac.refresh(some.inputs, lambda outputs: some.score(outputs, draw_noise(self.rng, outputs)))

    def _precondition(self, batch: LocalModel, gradient: Tensor, report: Step) -> Tensor:
        if self.options.preconditioner == "kfac":
            return self.kfac.solve(gradient)
        fisher = self.network.fisher(batch.inputs, batch.divergence)
        solution = conjugate_gradient(
            lambda v: fisher(v) + self.options.damping * v,
            gradient,
            self.options.cg_iterations,
            precondition=torch.clone if self.options.preconditioner == "cg" else self.kfac.solve,
        )
        report.cg_iterations += solution.iterations
        self._forget_broken_curvature(solution.residual)
        return solution.x

    def _line(self, batch: LocalModel, report: Step) -> tuple[Tensor, Line | None]:
        """The present outputs, and the natural direction with its curvature, measured by a small move."""
        outputs, gradient = self.network.gradient(batch.inputs, batch.slopes)
        direction = self._precondition(batch, gradient, report)
        slope = float(gradient @ direction)
        if not 1e-20 < slope < math.inf:
            self._forget_broken_curvature(slope)
            return outputs, None
        rows = self._draw(batch, self.options.probe_samples)
        probed, here, start = batch.subset(rows), outputs[rows], self.network.weights()
        implied = math.sqrt(2 * PROBE_KL / slope)
        for _ in range(4):
            step = self.calibration * implied
            self.network.move(start, direction, step)
            there = self.network.outputs(probed.inputs)
            kl, value_move = probed.kl(there, here), float(batch.value_moves(here, there).mean())
            size = max(kl, value_move * PROBE_KL / batch.value.radius) if batch.value else kl
            correction = math.sqrt(PROBE_KL / max(size, 1e-6)) if math.isfinite(size) else 0.1
            self.calibration = min(max(self.calibration * max(correction, 0.1), 1e-4), 1e4)
            if 0.3 < correction < 3:
                break
        self.network.move(start)
        if not 0 < size < math.inf:
            return outputs, None
        policy_slope = slope
        if batch.value:
            policy_slope = float((probed.gains(there) - probed.gains(here)).mean()) / step
        return outputs, Line(start, direction, slope, policy_slope, max(kl, 1e-9) / step**2, value_move / step**2)

    def _forget_broken_curvature(self, slope: float) -> None:
        # A non-finite factor would otherwise stay in the running average for ever.
        if not math.isfinite(slope):
            self.kfac.reset()

    def _search(self, model: LocalModel, line: Line, outputs: Tensor, budget: float, report: Step) -> Tensor | None:
        """Take the longest step along the line that raises L inside the region. Return its outputs, if any."""
        used, level = model.kl(outputs), model.objective(outputs)
        aim = (AIM if 2 * self.options.probe_samples >= len(model) else ROUGH_AIM) * budget
        if not aim > used:
            return None
        # The steps left share what room is left, as if they all went the same way.
        step = math.sqrt((aim - used) / line.kl_rate) / (self.options.inner_steps - report.inner_steps)
        if model.value and line.value_rate > 0:
            step = min(step, math.sqrt(VALUE_SLACK * model.value.radius / line.value_rate))
        for _ in range(MAX_BACKTRACKS):
            self.network.move(line.start, line.direction, step)
            moved = self.network.outputs(model.inputs)
            kl = model.kl(moved)
            if kl <= budget and model.objective(moved) > level:
                return moved
            report.backtracks += 1
            step *= max(math.sqrt((AIM * budget - used) / (kl - used)), 0.3) if kl > budget else 0.6
        self.network.move(line.start)
        return None

    def _converged(self, model: LocalModel, before: Tensor, after: Tensor) -> str | None:
        level = model.objective(before)
        if abs(model.objective(after) - level) / (1 + abs(level)) <= GAIN_TOLERANCE:
            return "small gain"
        start, now = (float(model.entropies(outputs).mean()) for outputs in (model.reference, after))
        if abs(now - start) / (1 + abs(start)) >= ENTROPY_TOLERANCE:
            return "entropy"
        return None

    @torch.no_grad()
    def _step_log_std(self, model: LocalModel, origin: Tensor, outputs: Tensor, report: Step) -> Tensor:
        """The log-std's own natural step, at a share of the mean's multiplier, within its share of δ.

        It is taken at the old mean: around the new one the good actions lie closer, which would collapse entropy.
        """
        assert self.log_std is not None
        columns = slice(model.family.width - len(self.log_std), model.family.width)
        origin = origin[newest := model.newest]
        slope = model.slopes(origin, newest)[:, columns].mean(0) * len(model)
        multiplier = math.sqrt(2 * model.kl(outputs)) / report.gradient_norm if report.gradient_norm else 0.0
        step = self.options.std_rate * multiplier * slope / 2  # the Fisher matrix of a log-std is 2
        step *= min(1.0, math.sqrt(self.options.std_share * report.radius / (float(step @ step) + 1e-20)))
        level = model.terms(origin, newest).mean()
        for _ in range(4):
            alone, together = origin.clone(), outputs.clone()
            alone[:, columns] += step
            together[:, columns] += step
            if model.kl(together) <= report.radius and model.terms(alone, newest).mean() > level:
                self.log_std += step
                return together
            step /= 2
        return outputs
