"""The learned surrogate: the gradient in the action of a Q that is fitted to all recent samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from stro.agent.collection.batch import Batch
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.layers import Moments
from stro.agent.policies.networks import action_frame
from stro.agent.policies.tensors import Weights
from stro.agent.policies.views import encoder, standardiser
from stro.agent.surrogates.falls import Falls
from stro.agent.surrogates.protocol import Incumbent
from stro.agent.surrogates.q_fit import QBatch, QFit
from stro.agent.surrogates.sampled import SampledSurrogate
from stro.agent.surrogates.transitions import Transitions
from stro.settings.schemas import StroSettings
from stro.trust_region.action_values import ActionValues
from stro.trust_region.estimators import Gain, paired_gain
from stro.trust_region.families import Gaussian
from stro.trust_region.growth import FULL_SIZE
from stro.trust_region.local_model import LinearModel, LocalModel
from stro.trust_region.network import each

BATCH, BATCHES_AT_ONCE = 256, 16
STATES = 512  # in each subproblem
RECENT_SHARE, RECENT_ROWS = 0.3, 20_000  # of Q's batches
# Q's first fit waits for this many samples, and then takes this many steps. Until then, steps are sampled.
WARM_UP, FIRST_STEPS = 1024, 100
# A policy that has learnt already has much to lose to a young Q, so its steps stay sampled for longer.
TRAINED_WARM_UP = 20_000
# The most noise, as the log of its share of half the action range. It falls with the log of the samples, and not with
# the budget, so that many short calls of `learn` explore as one long one does.
FIRST_LOG_STD, LAST_LOG_STD, NOISE_FALL, NOISE_SAMPLES = -1.0, -2.0, 0.26, 10_000
NOISE_PULL = 0.1
# Q pools all the samples, so a larger rollout only means fewer steps. It may double once, to save time, after these.
EARLY_SAMPLES = 100_000


def can_learn(bridge: Bridge) -> bool:
    return type(bridge.family) is Gaussian and not bridge.policy.squash_output and not bridge.shared


class LearnedSurrogate(SampledSurrogate):
    """It keeps the sampled surrogate's critic, which gives the policy its values, and takes sampled steps at first.

    Q sees actions clipped, as the environment does, and scaled to [−1, 1].
    """

    def __init__(self, bridge: Bridge, settings: StroSettings, rngs: list[np.random.Generator], background: bool):
        super().__init__(bridge, settings, rngs, background)
        space, self.fit_rng, self.fit_view = bridge.policy.observation_space, rngs[2], bridge.actor_view()
        self.centre, self.half = (part.astype(np.float32) for part in action_frame(bridge.policy.action_space))  # type: ignore[arg-type]
        self.features = encoder(space, [], {})
        self._second_core = background
        self.forget()

    def forget(self) -> None:
        space = self.bridge.policy.observation_space
        self.moments = Moments((n_features := spaces.flatdim(space),))
        self.transitions = Transitions(space, len(self.half), self.settings.replay_size)
        self.q = ActionValues(n_features + len(self.half), self.fit_rng)
        self.samples, self.warm_up, self.steps_on_q = 0, WARM_UP, False
        self.q_fit, self.falls = QFit(self.q, self._second_core), Falls()
        self._use_q(True)

    def _use_q(self, uses: bool) -> None:
        self.uses_q = uses
        if self.critic:
            self.critic.is_sideline = uses

    @property
    def doublings(self) -> tuple[int, int]:
        """Sampled steps on small rollouts are noisy: they can spoil a trained policy, or settle a gait for good."""
        if not self.uses_q or self.samples < self.warm_up == TRAINED_WARM_UP:
            return FULL_SIZE, FULL_SIZE
        return 0, int(self.samples >= EARLY_SAMPLES)

    def _inputs(self, observations: Any, actions: np.ndarray) -> Tensor:
        parts = self._standardised(self.features(observations)), actions.clip(-1, 1), np.ones_like(actions[:, :1])
        return torch.from_numpy(np.concatenate(parts, 1))

    def _scaled(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.centre) / self.half

    def _drawn(self, outputs: Tensor, rng: np.random.Generator) -> np.ndarray:
        family: Any = self.bridge.family
        return self._scaled(family.sample(_arrays(outputs), family.draw_noise(rng, (len(outputs),))))

    def measure(self, seen: Batch, incumbent: Incumbent) -> Gain:
        """The trial's real rewards and next states, valued by Q at the incumbent's mean action."""
        self.q_fit.finish()
        if not self.steps_on_q or self.settings.estimator == "episodes":
            return super().measure(seen, incumbent)

        def values(observations: Any, outputs: Tensor) -> Tensor:
            inputs = self._inputs(_arrays(observations), self._scaled(_arrays(self.bridge.family.split(outputs)[0])))
            return self.q.published.outputs(inputs)[:, 0].to(outputs.device) + self.q.level

        now = values(seen.observations, seen.outputs).view_as(seen.rewards)
        edges = values(seen.edge_observations, self.bridge.outputs_under(incumbent.weights, seen.edge_observations))
        errors = seen.rewards + self.settings.gamma * seen.successors(now, edges) - now
        return paired_gain(seen.weights, errors)._replace(estimator="learned")

    def learn(self, rollout: Batch, weights: Weights) -> None:
        self.q_fit.finish()
        if self.uses_q and self.settings.surrogate == "auto":
            self.falls.hear(rollout)
            self._use_q(not self.falls.are_tempting())
        super().learn(rollout, weights)
        if not self.uses_q:
            return
        if not self.samples:
            mean, log_std = self.bridge.family.split(rollout.outputs)
            self.warm_up = TRAINED_WARM_UP if (mean.std(0) > 0.3 * log_std.exp().mean(0)).any() else WARM_UP
        self.transitions.add(rollout, self._scaled(_arrays(rollout.actions)))
        self.moments.absorb(torch.from_numpy(self.features(_arrays(rollout.observations))), 1.0)
        self._standardised = standardiser(self.moments.mean, self.moments.variance)
        before, self.samples = self.samples, self.samples + len(rollout.actions)
        if self.samples < WARM_UP:
            return
        steps = self.samples * self.settings.replays // BATCH - before * self.settings.replays // BATCH
        if not self.q.steps:
            steps = max(steps, FIRST_STEPS)
            self.q.level = rollout.steady_value(self.settings.gamma)
            self.q.unit = 10 * rollout.reward_spread(self.settings.gamma) or 1.0
        self.q_fit.begin(self._batches(weights, steps), steps)

    def _batches(self, weights: Weights, steps: int) -> Iterator[QBatch]:
        transitions, rng, settings = self.transitions, self.fit_rng, self.settings
        for done in range(0, steps, BATCHES_AT_ONCE):
            count = BATCH * min(steps - done, BATCHES_AT_ONCE)
            rows = transitions.draw(
                rng, count, np.where(rng.random(count) < RECENT_SHARE, RECENT_ROWS, len(transitions))
            )
            rewards, discounts, later = transitions.returns(rows, settings.gamma, settings.look_ahead)
            after = transitions.read(later)[0]
            actions = self._drawn(self.fit_view.outputs(weights, self.bridge.tensors(after)), rng)
            parts = (
                self._inputs(*transitions.read(rows)).numpy(),
                rewards,
                discounts,
                self._inputs(after, actions).numpy(),
            )
            yield from zip(*(np.split(part, count // BATCH) for part in parts), strict=True)

    def at(self, incumbent: Incumbent, progress: float) -> LocalModel:
        """L is linear in the mean action. Its unit is the spread of Q over the policy's own actions."""
        self.steps_on_q = self.uses_q and self.q.is_published and self.samples >= self.warm_up
        if not self.steps_on_q:
            return super().at(incumbent, progress)
        observations = self.transitions.read(self.transitions.draw(self.rng, STATES, len(self.transitions)))[0]
        states = self.bridge.tensors(observations)
        reference = self.bridge.outputs_under(incumbent.weights, states)
        actions = self._drawn(reference, self.rng)
        slopes = self.q.published.input_slopes(self._inputs(observations, actions), slice(-len(self.half) - 1, -1))
        # Past a bound Q is flat, but an action that should be smaller must find its way back.
        slopes = slopes * ((np.abs(actions) <= 1) | (slopes * actions < 0)) / self.half
        std = self.bridge.family.split(reference)[1].exp().cpu().numpy()
        unit = math.sqrt(np.square(slopes * std, dtype=float).sum(1).mean()) or 1.0
        most = max(FIRST_LOG_STD - NOISE_FALL * math.log1p(self.samples / NOISE_SAMPLES), LAST_LOG_STD)
        excess = np.log(std / self.half).mean() - most
        narrowing = np.full_like(slopes, -NOISE_PULL * np.clip(excess, 0, 1))
        signal = torch.from_numpy(np.concatenate([slopes / unit, narrowing], 1)).to(reference)
        bounds = self._bounds(reference)
        return LinearModel(
            self.bridge.family, states, reference, signal, reference, self.settings.ent_coef, None, bounds, unit
        )

    def state_dict(self) -> dict[str, Any]:
        self.q_fit.finish()
        return super().state_dict() | {
            "numbers": [self.samples, self.warm_up, self.steps_on_q, self.uses_q],
            "falls": vars(self.falls),
            "moments": dict(self.moments.state_dict()),
            "transitions": self.transitions.state_dict(),
            "q": self.q.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.samples, self.warm_up, self.steps_on_q, uses_q = state["numbers"]
        self._use_q(uses_q)
        self.falls = Falls(**state["falls"])
        self.moments.load_state_dict(state["moments"])
        self.transitions.load_state_dict(state["transitions"])
        self.q.load_state_dict(state["q"])
        self._standardised = standardiser(self.moments.mean, self.moments.variance)


def _arrays(tensors: Any) -> Any:
    return each(lambda part: part.cpu().numpy(), tensors)
