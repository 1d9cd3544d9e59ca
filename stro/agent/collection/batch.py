"""One rollout, kept so that it can be weighed and valued again for another policy or critic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stro.agent.heads import Heads
from stro.trust_region.estimators import advantages
from stro.trust_region.families import Family
from stro.trust_region.network import Inputs
from stro.trust_region.surrogate import MAX_LOG_RATIO


@dataclass
class Batch:
    """Shapes are (steps, envs), or (steps·envs, ...) in the same order for what a network reads or writes."""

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
    outputs: Tensor  # of the policy that is being improved or judged
    values: Tensor
    next_values: Tensor  # 0 after a true end
    # Whether the weights turned non-finite, so that the incumbent had to finish the rollout.
    broken: bool = False

    def revalue(self, heads: Heads) -> None:
        values = self.outputs[:, -1] if heads.shared else heads.state_values(self.observations)
        self.values = values.reshape(self.rewards.shape)
        self.next_values = self.values.roll(-1, 0) * ~self.done
        self.next_values.view(-1)[self.edge_rows] = heads.state_values(self.edge_observations)[:-1]

    def weights(self, family: Family) -> Tensor:
        """The probability of each action under `outputs`, over its probability when taken."""
        log_ratio = family.log_prob(self.outputs, self.actions) - self.behaviour
        return log_ratio.clamp(max=MAX_LOG_RATIO).exp().view_as(self.rewards)

    def advantages(self, gamma: float, gae_lambda: float, weights: Tensor | None = None) -> Tensor:
        errors = torch.add(self.rewards - self.values, self.next_values, alpha=gamma)
        return advantages(errors, self.done, gamma * gae_lambda, weights)
