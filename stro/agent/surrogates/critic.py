"""Fit a critic that has weights of its own: TD(λ) on segments of recent rollouts, by Gauss-Newton steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stro.agent.heads import Heads
from stro.agent.surrogates.replay import Replay
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import advantages
from stro.trust_region.network import Network
from stro.trust_region.regression import Regression, Sample

# The first guess at the size of the values, in rewards.
FIRST_SCALE = 50.0
MAX_REWARD = 10.0  # in units of that size
# A wide critic's step costs far more, and fits more of the batch.
STEPS, WIDE_STEPS, WIDE_WEIGHTS = 8, 3, 60_000


@dataclass
class _Measures:
    """What the samples of one fit show, as their errors are computed."""

    unit: float  # the return that an output of 1 stands for
    level: Tensor  # the latest sample's mean error
    size: Tensor  # of the newest rollout's targets


class Critic:
    """The policy holds a running average of the fitted weights, which is less noisy. `lead` is fitted − average."""

    def __init__(self, heads: Heads, network: Network, settings: StroSettings, rng: np.random.Generator) -> None:
        self.heads, self.network, self.settings, self.rng = heads, network, settings, rng
        self.regression, self.replay = Regression(network, settings), Replay(settings.critic_window)
        self.lead, self.fits = torch.zeros_like(network.weights()), 0

        def marking(chosen: set[Tensor | None]) -> Tensor:
            return network.flatten([torch.full_like(p, p in chosen) for p in network.parameters])

        self._in_head, self._in_bias = marking(set(heads.policy.value_net.parameters())), marking({heads.value_bias})

    def fit(self) -> None:
        settings, scale = self.settings, self.heads.value_scale.scale
        rewards = self.replay.facts[: len(self.replay), 0]
        if not (self.network.weights() * self._in_head).any():
            scale.fill_(FIRST_SCALE * float(rewards.double().square().mean().sqrt()) or 1.0)
        # A rare large reward must not be thousands of units, or a single step would wreck the network.
        if (growth := float(rewards.abs().max() / scale) / MAX_REWARD) > 1:
            self._rescale(growth)
        average = self.network.weights()
        measures = _Measures(float(scale), scale.new_zeros(()), scale.new_ones(()))
        if self.regression.kfac.is_due(self.fits, settings.curvature_interval):
            self.regression.refresh(self._sample(measures, newest=True).inputs)
        fitted = average + self.lead
        for step in range(settings.critic_steps or (WIDE_STEPS if len(average) >= WIDE_WEIGHTS else STEPS)):
            fitted = self.regression.step(fitted, partial(self._sample, measures, newest=step == 0))
            fitted = torch.addcmul(fitted, self._in_bias, measures.level, value=0.5)
            average.lerp_(fitted, 1 - settings.critic_average)
        self.fits += 1
        if not average.isfinite().all():
            raise FloatingPointError("The critic's weights are no longer finite. Are some rewards near 1e38?")
        self.lead = fitted - average
        self.network.move(average)
        if measures.unit > 1e-12:
            self._rescale(0.9 + 0.1 * float(measures.size))  # towards the size of the targets

    def _rescale(self, growth: float) -> None:
        """Change the unit of the network's output, and let its last layer make up for it."""
        shrink = 1 - self._in_head + self._in_head / growth
        self.lead *= shrink
        self.network.move(self.network.weights() * shrink)
        self.heads.value_scale.scale *= growth

    def _sample(self, measures: _Measures, newest: bool) -> Sample:
        settings, replay = self.settings, self.replay
        length = min(settings.critic_segment, replay.newest)
        count = max(min(settings.critic_minibatch, len(replay)) // length, 1)
        if newest:
            first, available = replay.written - replay.newest, replay.newest // length
            starts = first + length * self.rng.permutation(available)[:count]
        else:
            starts = self.rng.integers(len(replay), size=count)
        inputs, facts = replay.segments(torch.from_numpy(starts).to(replay.facts.device), length)
        rewards, is_step, follows = facts.unbind(2)

        def errors(outputs: Tensor) -> Tensor:
            values = outputs.view(length + 1, -1)
            steps = torch.addcmul(rewards / measures.unit - values[:-1], follows, values[1:], value=settings.gamma)
            total = advantages(steps * is_step, follows == 0, settings.gamma * settings.critic_lambda)
            # The bias alone takes the mean error, which would otherwise swamp the differences between states.
            measures.level = total.sum() / is_step.sum().clamp(min=1)
            if newest:
                measures.size = (values[:-1] + total).square().mean().sqrt()
            padded = torch.zeros_like(values)
            torch.addcmul(total, is_step, measures.level, value=-1, out=padded[:-1])
            return padded.view(-1, 1)

        return Sample(inputs, errors)

    def state_dict(self) -> dict[str, Any]:
        return {
            "lead": self.lead,
            "fits": self.fits,
            "replay": vars(self.replay),
            "kfac": self.regression.kfac.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lead, self.fits = state["lead"], state["fits"]
        vars(self.replay).update({key: state["replay"][key] for key in vars(self.replay)})
        self.regression.kfac.load_state_dict(state["kfac"])
