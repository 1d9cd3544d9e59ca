"""From the incumbent's rollouts to a trial policy, and a better critic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stro.agent.batch import Batch
from stro.agent.heads import Heads
from stro.agent.settings import StroSettings
from stro.agent.update import Update, Verdict
from stro.trust_region.network import Inputs, join
from stro.trust_region.regression import Regression
from stro.trust_region.subproblem import Step, Subproblem
from stro.trust_region.surrogate import Surrogate, ValueTerm

MAX_WEIGHT = 2.0
# New observation statistics change the policy too. They may use this share of the last radius.
DRIFT_SHARE = 0.25
# A policy that the first statistics change by less than this KL has learnt nothing that they could spoil.
BLANK_KL = 0.05
# With a shared value, advantages are scaled by a running spread of at least this share of the largest reward,
# so that a long stretch without rewards is not blown up into a signal.
MIN_SPREAD = 0.02


class Estimates(NamedTuple):
    """One entry for each sample of the rollouts, under the incumbent."""

    weights: Tensor
    advantages: Tensor
    targets: Tensor


class Proposer:
    def __init__(self, heads: Heads, settings: StroSettings, rng: np.random.Generator) -> None:
        self.heads, self.settings = heads, settings
        log_std = heads.log_std if heads.log_std is not None and heads.log_std.requires_grad else None
        self.subproblem = Subproblem(heads.actor, log_std, settings, rng)
        self.regression = heads.critic and Regression(heads.critic, settings, rng)
        self.last_radius = 0.0
        self.spread, self.largest_reward, self.value_weight = 0.0, 0.0, 0.1  # for a shared value

    def take_first_statistics(self, batch: Batch) -> None:
        """Standardising for the first time is part of a blank policy's initialisation, not a step."""
        heads = self.heads
        if heads.normalizer.keys and heads.normalizer.unused:
            self._absorb(batch, BLANK_KL, fractions=[1.0])

    def propose(self, pool: Sequence[Batch], mu: float) -> Update:
        """Move the policy to a trial. `pool` is the incumbent's own rollout, then those of rejected trials."""
        heads, settings = self.heads, self.settings
        estimates, observations = self._estimate(pool), join([batch.observations for batch in pool])
        drift = self._absorb(pool[0], DRIFT_SHARE * self.last_radius) if heads.normalizer.keys else 0.0
        surrogate, spread = self._surrogate(pool, observations, estimates)
        newest = slice(len(surrogate) - len(pool[-1].actions), None)
        step = self.subproblem.solve(surrogate, lambda norm: settings.fixed_radius or mu * norm, newest)
        self.last_radius = step.radius
        if heads.shared:
            self._balance_value(step)
        elif heads.critic and heads.critic.parameters:
            self._fit_critic(pool, observations, estimates.targets)
        return Update(
            radius=step.radius,
            kl=step.kl,
            predicted=step.gain * spread,
            verdict=Verdict.UNTESTED.value if step.inner_steps else Verdict.SKIPPED.value,
            mu=mu,
            gradient_norm=step.gradient_norm,
            samples=len(surrogate),
            inner_steps=step.inner_steps,
            backtracks=step.backtracks,
            cg_iterations=step.cg_iterations,
            stop=step.stop,
            drift=drift,
            value_move=step.value_move,
        )

    def _estimate(self, pool: Sequence[Batch]) -> Estimates:
        parts = []
        for batch in pool:
            weights = batch.weights(self.heads.family)
            advantages = batch.advantages(self.settings.gamma, self.settings.gae_lambda, weights)
            parts.append((weights, advantages, batch.values + weights.clamp(max=1) * advantages))
        return Estimates(*(torch.cat(column).flatten() for column in zip(*parts, strict=True)))

    def _absorb(self, batch: Batch, limit: float, fractions: Sequence[float] = (1.0, 0.2, 0.02)) -> float:
        """Move the observation statistics towards the batch's, as far as a KL of `limit` allows. Returns the KL."""
        heads, before = self.heads, self.heads.snapshot()
        for fraction in fractions:
            heads.normalizer.absorb(batch.observations, fraction)
            drift = float(heads.family.kl(batch.outputs, heads.actor.outputs(batch.observations)).mean())
            if drift <= limit:
                return drift
            heads.restore(before)
        return 0.0

    def _surrogate(self, pool: Sequence[Batch], observations: Inputs, estimates: Estimates) -> tuple[Surrogate, float]:
        """The surrogate, and the factor that takes its gains back to the rewards' units."""
        weights = estimates.weights.clamp(max=MAX_WEIGHT)
        weights /= weights.mean()
        centred = estimates.advantages - (weights * estimates.advantages).mean()
        spread, value = float(centred.std()) + 1e-12, None
        if self.heads.shared:
            size = float(estimates.advantages.square().mean().sqrt())
            self.largest_reward = max(self.largest_reward, float(pool[-1].rewards.abs().max()))
            running = 0.95 * self.spread + 0.05 * size if self.spread else size
            spread = self.spread = max(running, MIN_SPREAD * (self.largest_reward or 1.0))
            value = ValueTerm(estimates.targets, spread, self.value_weight, self.settings.value_radius)
        actions, reference = torch.cat([b.actions for b in pool]), torch.cat([b.outputs for b in pool])
        signal = weights * centred / spread
        return Surrogate(
            self.heads.family, observations, actions, signal, reference, self.settings.ent_coef, value
        ), spread

    def _balance_value(self, step: Step) -> None:
        """Weigh the value's error so that policy and value each use their own radius."""
        if step.kl > 0 and step.value_move > 0:
            imbalance = (self.settings.value_radius / step.value_move) / (step.radius / step.kl)
            self.value_weight = float(np.clip(self.value_weight * np.clip(imbalance, 0.1, 10) ** 0.1, 1e-3, 10))

    def _fit_critic(self, pool: Sequence[Batch], observations: Inputs, targets: Tensor) -> None:
        assert self.regression
        for round_ in range(self.settings.critic_rounds):
            if round_:
                for batch in pool:
                    batch.revalue(self.heads)
                targets = self._estimate(pool).targets
            self.regression.fit(observations, targets[:, None] / self._rescale_value(targets))

    @torch.no_grad()
    def _rescale_value(self, targets: Tensor) -> Tensor:
        """Follow the size of the targets with the critic's scale, and leave its values as they are."""
        assert self.regression
        scale, size = self.heads.value_scale.scale, float(targets.double().square().mean().sqrt())
        if 1e-12 < size < 1e30:
            blank = not self.heads.policy.value_net.weight.any()
            new = size if blank else 0.9 * float(scale) + 0.1 * size
            for parameter in self.heads.policy.value_net.parameters():
                parameter *= float(scale) / new
            scale.fill_(new)
        return scale

    def state_dict(self) -> dict[str, Any]:
        return {
            "numbers": [self.last_radius, self.spread, self.largest_reward, self.value_weight],
            "calibration": self.subproblem.calibration,
            "actor": self.subproblem.kfac.state_dict(),
            "critic": self.regression and self.regression.kfac.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_radius, self.spread, self.largest_reward, self.value_weight = state["numbers"]
        self.subproblem.calibration = state["calibration"]
        self.subproblem.kfac.load_state_dict(state["actor"])
        if self.regression:
            self.regression.kfac.load_state_dict(state["critic"])
