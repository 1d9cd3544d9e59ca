"""Until a task has paid a few times, favour the actions that lead to unusual observations."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor

from stro.agent.collection.batch import Batch, Rollout
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.views import encoder
from stro.trust_region.estimators import advantages
from stro.trust_region.exploration import UNIFORM, entropy_share
from stro.trust_region.network import Inputs, each

# The pull falls by a factor e with each so many payments, and is dropped below this weight.
PAYMENTS, LEAST_WEIGHT = 50, 0.01
DECAY = 0.9  # of the credit that an action gets for each later step


def payments(rollout: Rollout) -> int:
    """The steps that show what the task wants. A cost for a step or a mistake does not, but an end to it does."""
    rewards, ends = rollout.rewards, rollout.ends
    return int(((rewards > rewards.median()) | (ends & (rewards < 0)) | (ends.any() & (rewards > 0))).sum())


class Novelty:
    """An observation's novelty is the log of its squared distance from the run's mean, in standard deviations.

    For one-hot observations that is about −log(share of the visits).
    """

    def __init__(self, bridge: Bridge) -> None:
        self.bridge, space = bridge, bridge.policy.observation_space
        self.features, self.seen = encoder(space, [], {}), RunningMeanStd(0, (spaces.flatdim(space),))
        self.weight = 1.0

    def _rows(self, observations: Inputs) -> np.ndarray:
        return self.features(each(lambda part: part.cpu().numpy(), self.bridge.observed(observations))).astype(float)

    def hear(self, rollout: Batch) -> None:
        if not self.weight:
            return
        # A policy that has learnt already, such as a loaded one, has nothing to search for.
        is_blank = self.seen.count or entropy_share(self.bridge.family, rollout.outputs, rollout.offsets) >= UNIFORM
        self.weight *= math.exp(-payments(rollout) / PAYMENTS)
        if is_blank and self.weight >= LEAST_WEIGHT:
            self.seen.update(self._rows(rollout.observations))
        else:
            self.weight = 0.0

    def _of(self, observations: Inputs, like: Tensor) -> Tensor:
        precision = np.divide(1, self.seen.var, out=np.zeros_like(self.seen.var), where=self.seen.var > 0)
        return torch.from_numpy(np.log1p(np.square(self._rows(observations) - self.seen.mean) @ precision)).to(like)

    def advantages(self, rollout: Rollout) -> Tensor:
        """How far novelty rises after each step. The observation that a true end shows is not one to go on from."""
        now = self._of(rollout.observations, rollout.rewards).view_as(rollout.rewards)
        rise = rollout.successors(now, self._of(rollout.edge_observations, now)) - now
        return advantages(rise * ~rollout.ends, rollout.done, DECAY)

    def state_dict(self) -> dict[str, Any]:
        moments = [torch.from_numpy(self.seen.mean), torch.from_numpy(self.seen.var)]
        return {"weight": self.weight, "count": self.seen.count, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight, self.seen.count = state["weight"], state["count"]
        self.seen.mean, self.seen.var = (part.cpu().numpy() for part in state["moments"])
