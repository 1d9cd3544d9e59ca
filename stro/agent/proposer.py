"""From the incumbent's rollouts to a trial policy, and a better critic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stro.agent.collection.batch import Batch
from stro.agent.heads import Heads
from stro.agent.layers import small_cnns, take_backgrounds
from stro.agent.policies import action_frame
from stro.agent.surrogates.critic import Critic
from stro.agent.surrogates.shared_value import SharedValue
from stro.agent.update import Update, Verdict
from stro.settings.schemas import StroSettings
from stro.trust_region.exploration import Walk, entropy_share, random_preference
from stro.trust_region.families import Gaussian
from stro.trust_region.network import join
from stro.trust_region.subproblem import Subproblem
from stro.trust_region.surrogate import BoundsTerm, Surrogate

MAX_WEIGHT = 2.0
# New observation statistics change the policy too. They may use this share of the last radius.
DRIFT_SHARE = 0.25
# Once they rest on many rollouts, a share of the later ones keeps them current. The interval is a prime, so as not
# to fall into step with the phases of the episodes.
EARLY_UPDATES, STATISTICS_INTERVAL = 30, 3
# A policy that the first statistics change by less than this KL has learnt nothing that they could spoil.
BLANK_KL = 0.05
# A few exact Fisher products mend what K-FAC's blocks miss. With more weights they cost more and mostly fit noise.
MAX_REFINED_WEIGHTS, REFINEMENTS = 12_000, 3


def _step_options(heads: Heads, settings: StroSettings) -> StroSettings:
    """Settle `preconditioner: auto`. Only a plain MLP is sure to have the second derivatives that CG needs."""
    if settings.preconditioner != "auto":
        return settings
    small = heads.is_plain_mlp and len(heads.actor.weights()) <= MAX_REFINED_WEIGHTS
    iterations = min(settings.cg_iterations, REFINEMENTS)
    return settings.model_copy(update={"preconditioner": "kfac_cg" if small else "kfac", "cg_iterations": iterations})


class Proposer:
    def __init__(self, heads: Heads, settings: StroSettings, rng: np.random.Generator) -> None:
        self.heads, self.settings, self.rng = heads, settings, rng
        log_std = heads.log_std if heads.log_std is not None and heads.log_std.requires_grad else None
        self.subproblem = Subproblem(heads.actor, log_std, _step_options(heads, settings), rng)
        trainable = heads.critic and heads.critic.parameters
        self.critic = Critic(heads, heads.critic, settings, rng) if heads.critic and trainable else None
        if isinstance(space := heads.policy.action_space, spaces.Box):
            parts = space.low.ravel(), space.high.ravel(), action_frame(space)[1]
            self._range = [torch.tensor(part, dtype=torch.float32, device=heads.device) for part in parts]
        self.last_radius, self.shared_value, self.walk = 0.0, SharedValue(heads), Walk()

    def take_first_statistics(self, batch: Batch) -> None:
        """Standardising for the first time is part of a blank policy's initialisation, not a step."""
        heads, before = self.heads, self.heads.snapshot()
        if heads.normalizer.keys and heads.normalizer.unused:
            heads.normalizer.absorb(batch.observations)
        elif not any(cnn.is_blank for cnn in small_cnns(heads.policy)):
            return
        take_backgrounds(heads.policy, batch.observations)
        outputs = heads.actor.outputs(batch.observations)
        if not float(heads.family.kl(batch.outputs, outputs).mean()) <= BLANK_KL:
            heads.restore(before)
        elif heads.shared:
            batch.outputs[:, -1] = outputs[:, -1]
            batch.revalue(heads)

    def propose(self, pool: Sequence[Batch], mu: float, progress: float) -> Update:
        """Move the policy to a trial. `pool` is the incumbent's own rollout, then those of rejected trials."""
        heads, settings = self.heads, self.settings
        mu *= 1 - settings.anneal * progress
        solves = self.subproblem.solves
        due = heads.normalizer.keys and (solves < EARLY_UPDATES or solves % STATISTICS_INTERVAL == 0)
        drift = self._absorb(pool[0], DRIFT_SHARE * self.last_radius) if due else 0.0
        if self.critic:
            self.critic.fit()
            for batch in pool:
                batch.revalue(heads)
        surrogate, spread = self._surrogate(pool, progress)
        step = self.subproblem.solve(
            surrogate,
            lambda norm: settings.fixed_radius or mu * norm,
            newest=slice(len(surrogate) - len(pool[-1].actions), None),
        )
        self.last_radius, self.walk.stalled = step.radius, not step.inner_steps
        if surrogate.value:
            self.shared_value.after(step, surrogate.value)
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

    def _estimate(self, pool: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        """Each sample's importance weight and advantage, under the incumbent."""
        gamma, gae_lambda = self.settings.gamma, self.settings.gae_lambda
        weights = [batch.weights(self.heads.family) for batch in pool]
        advantages = [batch.advantages(gamma, gae_lambda, part) for batch, part in zip(pool, weights, strict=True)]
        return torch.cat(weights).flatten(), torch.cat(advantages).flatten()

    def _absorb(self, batch: Batch, limit: float) -> float:
        """Move the observation statistics towards the batch's, as far as a KL of `limit` allows. Returns the KL."""
        heads, before = self.heads, self.heads.snapshot()
        for fraction in (1.0, 0.2, 0.02):
            heads.normalizer.absorb(batch.observations, fraction)
            drift = float(heads.family.kl(batch.outputs, heads.actor.outputs(batch.observations)).mean())
            if drift <= limit:
                return drift
            heads.restore(before)
        return 0.0

    def _surrogate(self, pool: Sequence[Batch], progress: float) -> tuple[Surrogate, float]:
        """The surrogate, and the factor that takes its gains back to the rewards' units."""
        family, settings = self.heads.family, self.settings
        actions, reference = torch.cat([b.actions for b in pool]), torch.cat([b.outputs for b in pool])
        raw_weights, advantages = self._estimate(pool)
        weights = raw_weights.clamp(max=MAX_WEIGHT)
        weights /= weights.mean()
        centred = advantages - (weights * advantages).mean()
        spread, value = float(centred.std()) + 1e-12, None
        if self.heads.shared:
            values = torch.cat([b.values for b in pool]).flatten()
            value = self.shared_value.term(values, advantages, raw_weights, pool[-1].rewards, settings.value_radius)
            spread = value.spread
        signal, ent_coef = weights * centred / spread, settings.ent_coef
        if settings.entropy_floor and not isinstance(family, Gaussian):
            share = entropy_share(family, reference)
            ent_coef += max(settings.entropy_floor * (1 - progress) - share, 0.0)
            self.walk.update(share, pool[-1].rewards)
            if self.walk.wandering:
                preference = random_preference(family, reference, actions, self.rng)
                signal = weights * (preference - (weights * preference).mean())
        inputs, bounds = join([batch.observations for batch in pool]), self._bounds(reference)
        return Surrogate(family, inputs, actions, signal, reference, ent_coef, value, bounds), spread

    def _bounds(self, reference: Tensor) -> BoundsTerm | None:
        policy, family = self.heads.policy, self.heads.family
        if not (isinstance(family, Gaussian) and self.settings.bounds_pull) or policy.squash_output:
            return None
        low, high, half = self._range
        mean, log_std = family.split(reference)
        if ((low <= mean) & (mean <= high)).all():
            return None
        return BoundsTerm(low, high, self.settings.bounds_pull / (half * log_std.mean(0).exp()))

    def state_dict(self) -> dict[str, Any]:
        solver, value = self.subproblem, self.shared_value
        return {
            "numbers": [self.last_radius, value.spread, value.largest_reward, value.weight],
            "walk": [self.walk.stalled, self.walk.wandering],
            "subproblem": [solver.calibration, solver.solves],
            "kfac": solver.kfac.state_dict(),
            "critic": self.critic and self.critic.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        solver, value = self.subproblem, self.shared_value
        self.last_radius, value.spread, value.largest_reward, value.weight = state["numbers"]
        self.walk = Walk(*state.get("walk", (False, False)))  # optional in format 1
        solver.calibration, solver.solves = state["subproblem"]
        solver.kfac.load_state_dict(state["kfac"])
        if self.critic:
            self.critic.load_state_dict(state["critic"])
