"""Fit a critic that has weights of its own: TD(λ) on segments of recent rollouts, by Gauss-Newton steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stro.agent.collection.batch import Batch, Rollout
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.tensors import Weights
from stro.agent.policies.views import View
from stro.agent.surrogates.background import begin
from stro.agent.surrogates.replay import Replay
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import advantages
from stro.trust_region.regression import Regression, Sample

# The first guess at the size of the values, in rewards.
FIRST_UNIT = 50.0
MAX_REWARD = 10.0  # in units
# A wide critic's step costs far more, and fits more of the batch.
STEPS, WIDE_STEPS, WIDE_WEIGHTS = 8, 3, 60_000


@dataclass
class _Measures:
    """What the samples of one fit show, as their errors are computed."""

    level: Tensor  # the latest sample's mean error
    size: Tensor  # of the newest rollout's targets, from the origin


class Critic:
    """The policy holds a running average of the fitted weights, which is less noisy. `lead` is fitted − average.

    In the fit, an output of 1 stands for a return of `unit`, so the last layer stays near 1 for any rewards.
    """

    def __init__(self, bridge: Bridge, view: View, settings: StroSettings, rng: np.random.Generator, background: bool):
        self.bridge, self.view, self.settings, self.rng = bridge, view, settings, rng
        self.regression, self.replay = Regression(view.network, settings), Replay(settings.critic_window)
        self.lead, self._in_head, self._in_bias = (torch.zeros_like(view.network.flat) for _ in range(3))
        self.origin, self.unit, self.fits, self.background = 0.0, 0.0, 0, background and view.private
        if (head := view.layer(bridge.value_head)) is not None:
            view.network.blocks(self._in_head)[0][head].fill_(1)
            view.network.blocks(self._in_bias)[0][head][:, -1] = bridge.bias_slope and 1 / bridge.bias_slope
        self._head = None if head is None else bridge.value_head
        # Whether the policy's steps do without its values, so that a rough fit is enough.
        self.is_sideline = False
        self._pending: tuple[Weights, Callable[[], Weights]] | None = None

    @property
    def is_threaded(self) -> bool:
        return self.background and not self.is_sideline

    def begin(self, rollout: Rollout) -> None:
        """Measure from the rewards' own level, and start a blank critic there, so that a shift changes nothing."""
        # Under one constant cost, values that start too high are what drives the search for an end.
        if not self.unit and rollout.reward_spread(self.settings.gamma):
            self.origin, bridge = rollout.steady_value(self.settings.gamma), self.bridge
            if bridge.bias_slope and not bridge.state_values(rollout.observations).any():
                name = f"{bridge.value_head}.bias"
                bridge.slots.write({name: bridge.slots[name].detach() + self.origin / bridge.bias_slope})

    def learn(self, rollout: Batch, acting: Weights) -> None:
        """The fit's result waits for `settle`, so it is the same whether or not a thread computes it meanwhile."""
        before = self.bridge.slots.read(self.bridge.valuing)
        self._pending = before, begin(partial(self._fit, rollout, acting | before), self.is_threaded)

    def settle(self) -> None:
        if self._pending:
            (before, fit), self._pending, slots = self._pending, None, self.bridge.slots
            edits = slots.changes(before)  # what a callback has set meanwhile stands
            slots.write(fit() | edits)

    def _fit(self, rollout: Batch, weights: Weights) -> Weights:
        settings, network = self.settings, self.view.network
        self.replay.add(rollout)
        self.view.load(weights)
        average, facts = network.weights(), self.replay.facts[: len(self.replay)]
        rewards = (facts[:, 0] - (1 - settings.gamma) * self.origin) * facts[:, 1]
        if not self.unit:
            known = float((rollout.values.double() - self.origin).square().mean().sqrt())
            self.unit = (
                max(FIRST_UNIT * (rollout.reward_spread(settings.gamma) or float(rewards.abs().max())), known) or 1.0
            )
        # A rare large reward must not be thousands of units, or a single step would wreck the network.
        self._rescale(max(float(rewards.abs().max()) / self.unit / MAX_REWARD, 1.0))
        units = 1 - self._in_head + self._in_head * self.unit
        average /= units
        measures = _Measures(average.new_zeros(()), average.new_ones(()))
        with self.view.in_units(self.unit, self._head):
            if self.regression.kfac.is_due(self.fits, settings.curvature_interval):
                network.move(average)
                self.regression.refresh(self._sample(measures, newest=True).inputs)
            fitted = average + self.lead
            steps = settings.critic_steps or (WIDE_STEPS if len(average) >= WIDE_WEIGHTS else STEPS)
            for step in range(1 if self.is_sideline else steps):
                fitted = self.regression.step(fitted, self._sample(measures, newest=step == 0))
                fitted = torch.addcmul(fitted, self._in_bias, measures.level, value=0.5)
                average.lerp_(fitted, 1 - settings.critic_average)
        self.fits += 1
        self.lead, average = fitted - average, average * units
        if not average.isfinite().all():
            self.view.load(weights)
            raise FloatingPointError("The critic's weights are no longer finite. Are some rewards near 1e38?")
        network.move(average)
        if rewards.any():
            self._rescale(0.9 + 0.1 * float(measures.size))  # towards the size of the targets
        return self.view.dump()

    def _rescale(self, growth: float) -> None:
        self.lead = self.lead * (1 - self._in_head + self._in_head / growth)
        self.unit *= growth

    def _sample(self, measures: _Measures, newest: bool) -> Sample:
        settings, replay = self.settings, self.replay
        length = min(settings.critic_segment, replay.newest)
        count = max(min(settings.critic_minibatch, len(replay)) // length, 1)
        if newest:
            first, available = replay.written - replay.newest, replay.newest // length
            starts = first + length * self.rng.permutation(available)[:count]
        else:
            starts = self.rng.integers(len(replay), size=count)
        observations, facts = replay.segments(torch.from_numpy(starts).to(replay.facts.device), length)
        rewards, is_step, follows = facts.unbind(2)

        def errors(outputs: Tensor) -> Tensor:
            values = outputs.view(length + 1, -1)
            steps = torch.addcmul(rewards / self.unit - values[:-1], follows, values[1:], value=settings.gamma)
            total = advantages(steps * is_step, follows == 0, settings.gamma * settings.critic_lambda)
            # The bias alone takes the mean error, which would otherwise swamp the differences between states.
            measures.level = total.sum() / is_step.sum().clamp(min=1) * bool(self.bridge.bias_slope)
            if newest:
                measures.size = (values[:-1] + total - self.origin / self.unit).square().mean().sqrt()
            padded = torch.zeros_like(values)
            torch.addcmul(total, is_step, measures.level, value=-1, out=padded[:-1])
            return padded.view(-1, 1)

        return Sample(self.view.inputs(observations), errors)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        kfac = self.regression.kfac.state_dict()
        numbers = {"origin": self.origin, "unit": self.unit, "fits": self.fits}
        return {**numbers, "lead": self.lead, "replay": vars(self.replay), "kfac": kfac}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lead, self.origin, self.unit, self.fits = (state[key] for key in ("lead", "origin", "unit", "fits"))
        if state["replay"]["capacity"] == self.replay.capacity:
            vars(self.replay).update({key: state["replay"][key] for key in vars(self.replay)})
        self.regression.kfac.load_state_dict(state["kfac"])
