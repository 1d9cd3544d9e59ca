"""STRO's outer loop: hold an incumbent, judge each trial by its rollout, and adapt the radius."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from stro.agent.collection.batch import Batch
from stro.agent.heads import Heads
from stro.agent.proposer import Proposer
from stro.agent.update import Update, Verdict
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import Gain, episode_gain, paired_gain, whole_episodes
from stro.trust_region.ratio import gain_ratio


@dataclass
class Rejected:
    actual: float
    weights: list[Tensor]
    batch: Batch


class Learner:
    """Between `propose` and `judge` the policy holds the trial's weights, unless `withdraw` has put it aside."""

    def __init__(self, heads: Heads, settings: StroSettings, rng: np.random.Generator, mu: float) -> None:
        self.heads, self.settings, self.mu = heads, settings, mu
        self.proposer = Proposer(heads, settings, rng)
        self.forget()

    def configure(self, settings: StroSettings) -> None:
        self.settings = self.proposer.settings = settings
        if self.proposer.critic:
            self.proposer.critic.settings = settings

    def forget(self) -> None:
        """Take the policy's present weights as the incumbent, with no history."""
        self.incumbent = self.heads.snapshot()
        self.trial: list[Tensor] | None = None
        self.pending = Update()
        self.pool: list[Batch] = []  # the incumbent's own rollout, then those of the trials rejected since
        self.best: Rejected | None = None

    def propose(self, progress: float) -> None:
        self.pending = self.proposer.propose(self.pool, self.mu, progress)
        if self.pending.verdict == Verdict.SKIPPED:
            self.heads.restore(self.incumbent)
        else:
            self.trial = self.heads.snapshot()

    def keep_untested(self, last: Update) -> Update:
        """Accept the pending trial with no rollout of its own."""
        update = replace(self.pending, entropy=last.entropy, explained_variance=last.explained_variance)
        self.forget()
        return update

    def withdraw(self) -> None:
        """Put the incumbent back, and keep the trial for `reinstate`."""
        if self.trial and self.heads.matches(self.trial):
            self.heads.restore(self.incumbent)

    def reinstate(self) -> None:
        if self.trial and self.heads.matches(self.incumbent):
            self.heads.restore(self.trial)

    def recover(self) -> bool:
        """Go back to the incumbent in mid-rollout, if a trial is playing."""
        if self.trial:
            self.heads.restore(self.incumbent)
        return self.trial is not None

    def judge(self, batch: Batch) -> Update:
        """Decide on the trial that played `batch`. The policy is then the incumbent, old or new."""
        heads = self.heads
        if not batch.broken and not heads.matches(self.trial or self.incumbent):
            # The user has set the weights, and those stand.
            self.forget()
            batch.outputs = heads.actor.outputs(batch.observations)
        update = replace(self.pending, **self._diagnostics(batch))
        if self.proposer.critic:
            self.proposer.critic.replay.add(batch)
        if self.trial is None:
            self.proposer.take_first_statistics(batch)
            self._adopt(heads.snapshot(), batch)
            return update

        heads.restore(self.incumbent)
        seen_by_incumbent = replace(batch, outputs=heads.actor.outputs(batch.observations))
        gain, update.estimator = self._actual_gain(seen_by_incumbent)
        update.predicted *= gain.steps
        update.actual, update.sigma = (-math.inf, 0.0) if batch.broken else (gain.actual, gain.sigma)
        update.ratio = gain_ratio(update.actual, update.predicted, update.sigma * self.settings.use_sigma)
        rule = self.settings.radius_rule
        self.mu = rule.next_mu(self.mu, update.ratio)
        if rule.accepts(update.ratio) or (not self.settings.ratio_test and math.isfinite(update.ratio)):
            update.verdict = Verdict.ACCEPTED.value
            self._adopt(self.trial, batch)
        else:
            update.verdict = self._reject(Rejected(update.actual, self.trial, batch), seen_by_incumbent).value
        return update

    def _diagnostics(self, batch: Batch) -> dict[str, Any]:
        advantages = batch.advantages(self.settings.gamma, self.settings.gae_lambda)
        variance = float((batch.values + advantages).var())
        return {
            "entropy": float(self.heads.family.entropy(batch.outputs).mean()),
            "explained_variance": 1 - float(advantages.var()) / variance if variance > 0 else 0.0,
        }

    def _actual_gain(self, batch: Batch) -> tuple[Gain, str]:
        if self.settings.estimator == "episodes":
            before, after = (whole_episodes(b.rewards, b.done, b.starts) for b in (self.pool[0], batch))
            if len(before) and len(after):
                return episode_gain(before, after), "episodes"
        weights = batch.weights(self.heads.family)
        return paired_gain(weights, batch.advantages(self.settings.gamma, self.settings.gae_lambda, weights)), "paired"

    def _adopt(self, weights: list[Tensor], batch: Batch) -> None:
        self.heads.restore(weights)
        self.incumbent, self.trial, self.pending, self.pool, self.best = weights, None, Update(), [batch], None

    def _reject(self, rejected: Rejected, seen_by_incumbent: Batch) -> Verdict:
        verdict, self.trial = Verdict.REJECTED, None
        if math.isfinite(rejected.actual) and (self.best is None or rejected.actual > self.best.actual):
            self.best = rejected
        self.pool.append(seen_by_incumbent)
        if len(self.pool) > self.settings.max_rejections:
            if self.settings.forced_acceptance and self.best:
                verdict = Verdict.FORCED
                self._adopt(self.best.weights, self.best.batch)
            else:
                del self.pool[1]
        if self.heads.shared:
            self.pool[-1].revalue(self.heads)  # the trial's critic has gone with the trial
        return verdict

    def state_dict(self) -> dict[str, Any]:
        return {
            "mu": self.mu,
            "incumbent": self.incumbent,
            "trial": self.trial,
            "pending": vars(self.pending),
            "pool": [vars(batch) for batch in self.pool],
            "best": self.best and vars(self.best) | {"batch": vars(self.best.batch)},
            "proposer": self.proposer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mu, self.incumbent, self.trial = state["mu"], state["incumbent"], state["trial"]
        self.pending, self.pool = Update(**state["pending"]), [Batch(**batch) for batch in state["pool"]]
        best = state["best"]
        self.best = best and Rejected(**best | {"batch": Batch(**best["batch"])})
        self.proposer.load_state_dict(state["proposer"])
