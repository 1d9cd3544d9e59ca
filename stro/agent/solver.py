"""From the incumbent to a trial: new observation statistics, then the subproblem, on the solver's own view."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stro.agent.collection.batch import Batch
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.shortcuts import PlainBridge
from stro.agent.policies.statistics import Statistics
from stro.agent.policies.tensors import Weights
from stro.agent.surrogates.protocol import Incumbent
from stro.agent.update import Update, Verdict
from stro.settings.schemas import StroSettings
from stro.trust_region.local_model import LocalModel
from stro.trust_region.subproblem import Step, Subproblem

# New observation statistics change the policy too. They may use this share of the last radius.
DRIFT_SHARE = 0.25
# Once they rest on many rollouts, a share of the later ones keeps them current. The interval is a prime, so as not
# to fall into step with the phases of the episodes.
EARLY_UPDATES, STATISTICS_INTERVAL = 30, 3
# A policy that the first statistics change by less than this KL has learnt nothing that they could spoil.
BLANK_KL = 0.05
# With advantages of unit variance the true ‖∇L‖ is at most 1. Far more is one sample of a very unlikely action.
MAX_NORM = 2.0
# A few exact Fisher products mend what K-FAC's blocks miss. With more weights they cost more and mostly fit noise.
MAX_REFINED_WEIGHTS, REFINEMENTS = 12_000, 3


@dataclass(frozen=True)
class Trial:
    """The weights that play the next rollout. Where no step was found, they are the incumbent's."""

    weights: Weights
    record: Update = field(default_factory=Update)
    broke: bool = False  # its outputs turned non-finite, so the incumbent played in its place

    @property
    def is_step(self) -> bool:
        return self.record.verdict == Verdict.UNTESTED


class Solver:
    def __init__(self, bridge: Bridge, settings: StroSettings, rng: np.random.Generator) -> None:
        self.bridge, self.view, self.statistics = bridge, bridge.actor_view(), Statistics(bridge)
        self.least_shared_norm, self.last_radius = settings.min_shared_norm, 0.0
        if settings.preconditioner == "auto":
            # Only a plain MLP is sure to have the second derivatives that CG needs.
            small = isinstance(bridge, PlainBridge) and len(self.view.network.flat) <= MAX_REFINED_WEIGHTS
            iterations, kind = min(settings.cg_iterations, REFINEMENTS), "kfac_cg" if small else "kfac"
            settings = settings.model_copy(update={"preconditioner": kind, "cg_iterations": iterations})
        self.subproblem = Subproblem(self.view.network, self.view.log_std, settings, rng)

    def _drift(self, batch: Batch, weights: Weights) -> float:
        outputs = batch.masked(self.view.outputs(weights, batch.observations))
        return float(self.bridge.family.kl(batch.outputs, outputs).mean())

    def initialised(self, weights: Weights, batch: Batch) -> Weights:
        """Standardising for the first time is part of a blank policy's initialisation, not a step."""
        first = self.statistics.first(weights, batch.observations)
        return first if first and self._drift(batch, first) <= BLANK_KL else weights

    def restandardised(self, incumbent: Incumbent) -> tuple[Weights, float]:
        """The incumbent's weights, with statistics as near to its rollout's as the KL allows, and that KL."""
        batch, solves = incumbent.batches[0], self.subproblem.solves
        if self.statistics.keep_moving and (solves < EARLY_UPDATES or solves % STATISTICS_INTERVAL == 0):
            for fraction in (1.0, 0.2, 0.02):
                moved = self.statistics.moved(incumbent.weights, batch.observations, fraction)
                if (drift := self._drift(batch, moved)) <= DRIFT_SHARE * self.last_radius:
                    return moved, drift
        return incumbent.weights, 0.0

    def solve(self, model: LocalModel, start: Weights, radius_for: Callable[[float], float]) -> tuple[Step, Weights]:
        """`radius_for` maps ‖∇L‖ to δ."""
        # δ must not vanish along with the policy's gradient, or a shared value would stop learning.
        least = self.least_shared_norm if model.value else 0.0
        self.view.load(start)
        model = replace(model, inputs=self.view.inputs(model.inputs))
        step = self.subproblem.solve(model, lambda norm: radius_for(min(max(norm, least), MAX_NORM)))
        self.last_radius = step.radius
        return step, start | self.view.dump()

    def state_dict(self) -> dict[str, Any]:
        return {"last_radius": self.last_radius, **self.subproblem.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_radius = state["last_radius"]
        self.subproblem.load_state_dict(state)
