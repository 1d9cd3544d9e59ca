"""The sampled surrogate: importance weights on the advantages of the incumbent's last rollouts."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stro.agent.collection.batch import Batch, Rollout, appraise
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.networks import action_frame
from stro.agent.policies.tensors import Weights
from stro.agent.surrogates.critic import Critic
from stro.agent.surrogates.novelty import Novelty
from stro.agent.surrogates.protocol import Incumbent, Surrogate
from stro.agent.surrogates.shared_value import SharedValue
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import Gain, episode_gain, paired_gain, whole_episodes
from stro.trust_region.exploration import Walk, entropy_share, random_preference
from stro.trust_region.families import Bernoulli, Categorical
from stro.trust_region.local_model import BoundsTerm, LocalModel
from stro.trust_region.network import join
from stro.trust_region.subproblem import Step

MAX_WEIGHT = 2.0


class SampledSurrogate(Surrogate):
    """With `background`, the critic is fitted on a thread of its own. `rngs` are for the critic and for exploration."""

    def __init__(self, bridge: Bridge, settings: StroSettings, rngs: list[np.random.Generator], background: bool):
        self.bridge, self.settings, self.rng = bridge, settings, rngs[1]
        view = bridge.critic_view() if bridge.valuing else None
        self.critic: Critic | None = Critic(bridge, view, settings, rngs[0], background) if view else None
        self.shared_value, self.walk, self._fresh = SharedValue(bridge), Walk(), torch.empty(0)
        searches = settings.exploration and isinstance(bridge.family, Categorical | Bernoulli)
        self.novelty = Novelty(bridge) if searches else None
        if isinstance(space := bridge.policy.action_space, spaces.Box):
            half = action_frame(space)[1]
            parts = space.low.ravel()[: len(half)], space.high.ravel()[: len(half)], half
            self._range = [torch.tensor(part, dtype=torch.float32, device=bridge.device) for part in parts]

    @property
    def overlaps(self) -> bool:
        return bool(self.critic and self.critic.is_threaded)

    def configure(self, settings: StroSettings) -> None:
        self.settings = settings
        if old := self.critic:
            self.critic = Critic(self.bridge, old.view, settings, old.rng, old.background)
            self.critic.load_state_dict(old.state_dict())
            self.critic.is_sideline = old.is_sideline

    def forget(self) -> None:
        """The critic's window is short already."""

    def begin(self, rollout: Rollout) -> None:
        if self.critic:
            self.critic.begin(rollout)

    def seen_by(self, weights: Weights, rollout: Batch) -> Batch:
        outputs = self.bridge.outputs_under(weights, rollout.observations)
        return appraise(rollout, outputs, self.bridge, self.settings, revalue=self.bridge.shared)

    def measure(self, seen: Batch, incumbent: Incumbent) -> Gain:
        if self.settings.estimator == "episodes":
            before, after = (whole_episodes(b.rewards, b.done, b.starts) for b in (incumbent.batches[0], seen))
            if len(before) and len(after):
                return episode_gain(before, after)
        return paired_gain(seen.weights, seen.advantages)

    def learn(self, rollout: Batch, weights: Weights) -> None:
        self._fresh = rollout.values
        if self.novelty:
            self.novelty.hear(rollout)
        if self.critic:
            self.critic.learn(rollout, weights)

    def at(self, incumbent: Incumbent, progress: float) -> LocalModel:
        bridge, settings, family = self.bridge, self.settings, self.bridge.family
        pool = [
            # A critic with weights of its own has learnt since the earlier rollouts of a streak.
            batch if batch.values is self._fresh or bridge.shared else appraise(batch, batch.outputs, bridge, settings)
            for batch in incumbent.batches
        ]
        actions, reference = join([b.actions for b in pool]), join([b.outputs for b in pool])
        raw_weights, advantages = (
            join([b.weights for b in pool]).flatten(),
            join([b.advantages for b in pool]).flatten(),
        )
        weights = raw_weights.clamp(max=MAX_WEIGHT)
        weights /= weights.mean()
        centred = advantages - (weights * advantages).mean()
        spread, value = float(centred.std()) + 1e-12, None
        if bridge.shared:
            values = join([b.values for b in pool]).flatten()
            value = self.shared_value.term(values, advantages, raw_weights, pool[-1].rewards, settings.value_radius)
            spread = value.spread
        offsets = None
        if any(b.offsets is not None for b in pool):
            # A rollout from before the masks were turned on allowed everything.
            offsets = join([b.masked(torch.zeros_like(b.outputs)) for b in pool])
        signal, ent_coef = weights * centred / spread, settings.ent_coef
        inputs, newest = join([b.observations for b in pool]), slice(-len(pool[-1].actions), None)
        if (settings.entropy_floor or settings.exploration) and isinstance(family, Categorical | Bernoulli):
            share = entropy_share(family, reference, offsets)
            ent_coef += max(settings.entropy_floor * (1 - progress) - share, 0.0)
            self.walk.update(share, pool[-1].rewards)
            if self.walk.wandering:
                preference = random_preference(family, reference, offsets, actions, self.rng)
                signal = weights * (preference - (weights * preference).mean())
        fading, bounds = (1 - settings.anneal * progress) ** 2, self._bounds(reference)
        if settings.exploration and self.novelty and self.novelty.weight:
            rises = join([self.novelty.advantages(batch) for batch in pool]).flatten()
            rises -= (weights * rises).mean()
            signal = signal + fading * self.novelty.weight * weights * rises / (rises.std() + 1e-12)
        # Each of several choices explains only its share of the advantages.
        barrier = fading * settings.exploration / len(family.sizes) ** 0.5 if family.sizes else 0.0
        return LocalModel(
            family, inputs, actions, signal, reference, ent_coef, value, bounds, spread, newest, offsets, barrier
        )

    def _bounds(self, reference: Tensor) -> BoundsTerm | None:
        family = self.bridge.family
        if not (family.n_normal and self.settings.bounds_pull) or self.bridge.policy.squash_output:
            return None
        low, high, half = self._range
        mean, log_std = family.split(reference)
        if ((low <= mean) & (mean <= high)).all():
            return None
        return BoundsTerm(low, high, self.settings.bounds_pull / (half * log_std.mean(0).exp()))

    def after(self, step: Step, model: LocalModel, weights: Weights) -> Weights:
        self.walk.stalled = not step.inner_steps
        return self.shared_value.after(step, model.value, weights) if model.value else weights

    def settle(self) -> None:
        if self.critic:
            self.critic.settle()

    def state_dict(self) -> dict[str, Any]:
        value = self.shared_value
        return {
            "shared_value": [value.spread, value.largest_reward, value.weight],
            "walk": [self.walk.stalled, self.walk.wandering],
            "novelty": self.novelty and self.novelty.state_dict(),
            "critic": self.critic and self.critic.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        value, self.walk = self.shared_value, Walk(*state["walk"])
        value.spread, value.largest_reward, value.weight = state["shared_value"]
        if self.novelty and state["novelty"]:
            self.novelty.load_state_dict(state["novelty"])
        if self.critic:
            self.critic.load_state_dict(state["critic"])
