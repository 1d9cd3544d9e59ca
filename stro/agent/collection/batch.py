"""One rollout, kept so that it can be weighed and valued again for another policy or critic."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from stro.agent.policies.bridge import Bridge
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import advantages
from stro.trust_region.local_model import MAX_LOG_RATIO
from stro.trust_region.network import Inputs


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """What happened. Shapes are (steps, envs), or (steps·envs, ...) in the same order for what a network reads."""

    observations: Inputs
    actions: Tensor
    rewards: Tensor
    done: Tensor
    starts: Tensor  # (envs,): whether the first step begins an episode
    # Rows that are cut short, by a time limit or by the rollout's end, and the observations that follow them,
    # with a spare one at the end.
    edge_rows: Tensor
    edge_observations: Inputs
    behaviour: Tensor  # log-probabilities of the actions when they were taken
    offsets: Tensor | None = None  # added to the policy's outputs, to rule masked actions out

    def masked(self, outputs: Tensor) -> Tensor:
        return outputs if self.offsets is None else outputs + self.offsets

    def facts(self) -> dict[str, Any]:
        """The fields of a plain `Rollout`."""
        return {field.name: getattr(self, field.name) for field in fields(Rollout)}

    @property
    def ends(self) -> Tensor:
        """Where the task itself ended, and not a time limit."""
        return self.done.flatten().index_fill(0, self.edge_rows, False).view_as(self.done)

    def steady_value(self, gamma: float) -> float:
        """The one value for all states that leaves no mean TD error."""
        fading = 1 - gamma + gamma * float(self.ends.double().mean())
        return float(self.rewards.double().mean()) / fading if fading else 0.0

    def reward_spread(self, gamma: float) -> float:
        """The spread of the TD errors under `steady_value`. Where nothing ends, it is the rewards' deviation."""
        errors = self.rewards.double() + self.steady_value(gamma) * gamma * (~self.ends).double()
        return float((errors - errors[0, 0]).std())  # exactly 0 if they are all equal

    def successors(self, values: Tensor, edge_values: Tensor) -> Tensor:
        """The value after each step, which is 0 after a true end."""
        following = values.roll(-1, 0) * ~self.done
        following.view(-1)[self.edge_rows] = edge_values[:-1]
        return following

    def gae(self, values: Tensor, following: Tensor, settings: StroSettings, weights: Tensor | None = None) -> Tensor:
        errors = torch.add(self.rewards - values, following, alpha=settings.gamma)
        return advantages(errors, self.done, settings.gamma * settings.gae_lambda, weights)


@dataclass(frozen=True, kw_only=True)
class Batch(Rollout):
    """A rollout as one policy and one critic see it."""

    outputs: Tensor
    weights: Tensor  # the probability of each action under `outputs`, over its probability when taken
    values: Tensor
    next_values: Tensor
    advantages: Tensor


def appraise(rollout: Rollout, outputs: Tensor, bridge: Bridge, settings: StroSettings, revalue: bool = True) -> Batch:
    """The critic is the one that the policy holds, or without `revalue` the one that last saw this batch."""
    outputs = rollout.masked(outputs)
    if isinstance(rollout, Batch) and not revalue:
        values, following = rollout.values, rollout.next_values
    else:
        values = outputs[:, -1] if bridge.shared else bridge.state_values(rollout.observations)
        values = values.reshape(rollout.rewards.shape)
        following = rollout.successors(values, bridge.state_values(rollout.edge_observations))
    log_ratio = bridge.family.log_prob(outputs, rollout.actions) - rollout.behaviour
    weights = log_ratio.clamp(max=MAX_LOG_RATIO).exp().view_as(rollout.rewards)
    found = rollout.gae(values, following, settings, weights)
    return Batch(
        **rollout.facts(), outputs=outputs, weights=weights, values=values, next_values=following, advantages=found
    )
