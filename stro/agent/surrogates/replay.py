"""The last few rollouts, for the critic: one ring of rows, in which each environment's steps follow each other."""

from typing import Any

import torch
from torch import Tensor

from stro.agent.collection.batch import Rollout
from stro.trust_region.network import Inputs, each


def arranged(batch: Rollout) -> tuple[Tensor, Tensor]:
    """For a rollout's steps and then its edges: the order in which a ring holds them, and their facts."""
    (n_steps, n_envs), edges = batch.rewards.shape, batch.edge_rows
    steps = torch.arange(n_steps * n_envs, device=edges.device)
    place = 2 * (steps % n_envs * n_steps + steps // n_envs)
    follows = (~batch.ends).flatten().float()
    facts = torch.stack([batch.rewards.flatten(), torch.ones_like(follows), follows], 1)
    return torch.cat([place, place[edges] + 1]).argsort(), torch.cat([facts, facts.new_zeros(len(edges), 3)])


class Replay:
    """Where a stretch of steps is cut short, the observation that follows it gets a row of its own, which is no step.

    `facts` has three columns: the reward, whether the row is a step, and whether the next row follows from it.
    The newest row never has a follower, so a segment may run past it into the oldest.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.observations: Any = None
        self.facts = torch.empty(0, 3)
        self.written = self.newest = 0  # rows ever added, and those of the last rollout

    def __len__(self) -> int:
        return min(self.written, len(self.facts))

    def add(self, batch: Rollout) -> None:
        (order, facts), device = arranged(batch), batch.rewards.device
        observations = each(
            lambda seen, after: torch.cat([seen, after[:-1]]), batch.observations, batch.edge_observations
        )

        if len(facts) > len(self.facts):
            size = max(self.capacity, len(facts) + len(facts) // 8)
            self.observations = each(lambda part: part.new_zeros(size, *part.shape[1:]), observations)
            self.facts, self.written = facts.new_zeros(size, 3), 0
        rows = torch.empty_like(order)
        rows[order] = (self.written + torch.arange(len(order), device=device)) % len(self.facts)
        each(lambda ring, new: ring.index_copy_(0, rows, new), self.observations, observations)
        self.facts.index_copy_(0, rows, facts)
        self.written, self.newest = self.written + len(rows), len(rows)

    def segments(self, starts: Tensor, length: int) -> tuple[Inputs, Tensor]:
        """`length` + 1 observations from each start, flat and time-major, and facts of shape (length, starts, 3)."""
        rows = ((starts + torch.arange(length + 1, device=starts.device)[:, None]) % len(self)).view(-1)
        facts = self.facts.index_select(0, rows[: -len(starts)]).view(length, len(starts), 3)
        return each(lambda ring: ring.index_select(0, rows), self.observations), facts
