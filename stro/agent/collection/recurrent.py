"""The rollout of a policy with memory, which stores with each step what the policy had in mind."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stro.agent.collection.batch import Rollout
from stro.agent.collection.lean import LeanCollector
from stro.agent.policies.players import RecurrentPlayer
from stro.agent.policies.recurrent import OBSERVED, RecurrentBridge


class RecurrentCollector(LeanCollector):
    bridge: RecurrentBridge
    player: RecurrentPlayer

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        shape = (self.n_steps, self.n_envs, *self.bridge.memory_shape)
        self.before, self.after = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.serials = np.zeros(shape[:2], np.int64)

    def _act(self, step: int) -> np.ndarray:
        carried, starts = self.model.carried, self.model._last_episode_starts
        if "memory" in carried and carried["memory"].shape == self.before.shape[1:]:
            self.before[step], self.serials[step] = carried["memory"], carried["serial"]
        else:
            starts = np.ones(self.n_envs, bool)
        if starts.any():
            self.before[step, starts], self.serials[step, starts] = 0, self.model.rng.integers(2**62, size=starts.sum())
        actions = super()._act(step)
        self.after[step] = self.player.next_memory
        carried.update(memory=self.player.next_memory, serial=self.serials[step] + 1)
        return actions

    def _inputs(self, observations: Any, steps: slice) -> Any:
        memory = self.before[steps].reshape(-1, *self.bridge.memory_shape)
        return {OBSERVED: observations, "memory": memory, "serial": self.serials[steps].ravel()}

    def _rollout(self, actions: np.ndarray, log_probs: torch.Tensor) -> Rollout:
        rollout: Any = super()._rollout(actions, log_probs)
        rows = self.bridge.tensors(self._inputs(rollout.observations[OBSERVED], slice(None)))
        # The spare edge is the first row.
        memory = torch.cat([self._tensor(self.after).flatten(0, 1)[rollout.edge_rows], rows["memory"][:1]])
        serials = torch.cat([rows["serial"][rollout.edge_rows] + 1, rows["serial"][:1]])
        edges = rollout.edge_observations | {"memory": memory, "serial": serials}
        return replace(rollout, observations=rows, edge_observations=edges)
