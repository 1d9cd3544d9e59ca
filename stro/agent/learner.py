"""Keeps the iteration's state and stages in step with a policy that the user's program may change at any time."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from stro.agent.collection.batch import Batch, Rollout, appraise
from stro.agent.iteration import Rejected, State, iterate
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.tensors import Weights
from stro.agent.solver import Solver, Trial
from stro.agent.surrogates.learned import LearnedSurrogate, can_learn
from stro.agent.surrogates.protocol import Incumbent, Surrogate
from stro.agent.surrogates.sampled import SampledSurrogate
from stro.agent.update import Update
from stro.settings.schemas import StroSettings
from stro.trust_region.growth import Growth
from stro.trust_region.outliers import RewardLimit

Role = Literal["incumbent", "trial"]


class Learner:
    """Built for one policy as it is laid out now. The policy shows the weights of one `role` at a time."""

    def __init__(self, bridge: Bridge, settings: StroSettings, mu: float, seed: int, background: bool) -> None:
        self.bridge, self.settings, self._rngs = bridge, settings, np.random.default_rng(seed).spawn(4)
        self.solver = Solver(bridge, settings, self._rngs[0])
        kind = LearnedSurrogate if settings.surrogate != "sampled" and can_learn(bridge) else SampledSurrogate
        self.surrogate: Surrogate = kind(bridge, settings, self._rngs[1:], background)
        self._limit, self.growth = RewardLimit(), Growth()
        weights = bridge.slots.read(bridge.acting)
        self.state = State(mu, Incumbent(weights), Trial(weights))
        self.role: Role = "incumbent"

    def configure(self, settings: StroSettings) -> None:
        if settings is not self.settings:
            old, self.solver = self.solver, Solver(self.bridge, settings, self._rngs[0])
            self.solver.load_state_dict(old.state_dict())
            self.surrogate.configure(settings)
            self.settings = settings

    @property
    def _shown(self) -> Weights:
        return getattr(self.state, self.role).weights

    def show(self, role: Role) -> None:
        """Put the incumbent's or the trial's weights in the policy."""
        self.surrogate.settle()
        self._take_edits()
        self.role = role
        self.bridge.slots.write(self._shown)

    def _take_edits(self) -> bool:
        """What the program has written into the policy stands, whatever the verdict. Returns whether it wrote any."""
        if not (edits := self.bridge.slots.changes(self._shown)):
            return False
        incumbent, trial = self.state.incumbent, self.state.trial
        weights, stepped = incumbent.weights | edits, trial.weights | edits
        if all(stepped[name] is weights[name] for name in weights):
            self.state = State(self.state.mu, Incumbent(weights), Trial(weights))
        else:
            batches = tuple(self.surrogate.seen_by(weights, batch) for batch in incumbent.batches)
            self.state = State(self.state.mu, Incumbent(weights, batches), replace(trial, weights=stepped))
        self.bridge.slots.write(self._shown)
        return True

    def replace_broken_trial(self) -> bool:
        """Let the incumbent play in place of a trial whose outputs are not finite. False if it is playing already."""
        if self.role == "incumbent" or not self.state.trial.is_step:
            return False
        self.state = replace(self.state, trial=replace(self.state.trial, broke=True))
        self.show("incumbent")
        return True

    def start_anew(self, role: Role = "incumbent") -> None:
        """Make the weights of `role` the incumbent's, with no history."""
        self.show(role)
        self.state = State(self.state.mu, Incumbent(self._shown), Trial(self._shown))

    def update(self, rollout: Rollout, progress: float) -> tuple[Update, Batch]:
        """Judge the trial that played `rollout`, and show the next. Returns its record, and the rollout appraised."""
        bridge = self.bridge
        self.surrogate.settle()
        if (rewards := self._limit(rollout.rewards)) is not rollout.rewards:
            rollout = Rollout(**rollout.facts() | {"rewards": rewards})
        if not self.state.incumbent.batches:
            self.surrogate.begin(rollout)
        if self._take_edits() or not (isinstance(rollout, Batch) and self.state.incumbent.batches):
            rollout = appraise(rollout, bridge.outputs_under(self._shown, rollout.observations), bridge, self.settings)
        try:
            self.state, record = iterate(self.state, rollout, progress, self.surrogate, self.solver, self.settings)
            self.role = "trial"
            if not self.surrogate.overlaps:
                self.surrogate.settle()
        finally:
            bridge.slots.write(self._shown)  # the stages may have borrowed the policy
        self.growth.hear(record.actual, record.sigma, self.surrogate.doublings)
        return record, rollout

    def state_dict(self) -> dict[str, Any]:
        state, best = self.state, self.state.best
        return {
            "mu": state.mu,
            "incumbent": _point(state.incumbent),
            "trial": {"weights": state.trial.weights, "record": vars(state.trial.record)},
            "best": best and {"actual": best.actual, **_point(best.point)},
            "generators": [rng.bit_generator.state for rng in self._rngs],
            "largest_rewards": list(self._limit.largest),
            "growth": vars(self.growth),
            "solver": self.solver.state_dict(),
            "surrogate": self.surrogate.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        def point(part: dict[str, Any]) -> Incumbent:
            batches = (appraise(Batch(**b), b["outputs"], self.bridge, self.settings, False) for b in part["batches"])
            return Incumbent(part["weights"], tuple(batches))

        best, trial = saved["best"], Trial(saved["trial"]["weights"], Update(**saved["trial"]["record"]))
        best = best and Rejected(best["actual"], point(best))
        self.state, self.role = State(saved["mu"], point(saved["incumbent"]), trial, best), "incumbent"
        for rng, state in zip(self._rngs, saved["generators"], strict=True):
            rng.bit_generator.state = state
        self._limit.largest.extend(saved["largest_rewards"])
        self.growth = Growth(**saved["growth"])
        self.solver.load_state_dict(saved["solver"])
        self.surrogate.load_state_dict(saved["surrogate"])


def _point(point: Incumbent) -> dict[str, Any]:
    return {"weights": point.weights, "batches": [vars(batch) for batch in point.batches]}
