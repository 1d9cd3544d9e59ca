"""A scheduling problem with masks and mixed actions: choose the next job for one machine, and how fast to run it.

    stro train --env envs.workshop:Workshop-v0 --steps 100k

An episode has JOBS jobs, each with an amount of work and a cost for every hour until it is done. A job run at speed v
takes work / v hours and costs ENERGY·work·v for power. A job that is done cannot be chosen again, which the mask says.
"""

from itertools import permutations
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

JOBS, ENERGY = 5, 1.0
SLOWEST, FASTEST = 0.3, 2.5


def least_cost(work: np.ndarray, urgency: np.ndarray) -> float:
    """Over every order. While jobs of total urgency u wait, the best speed is √(u / ENERGY)."""
    orders = np.array(list(permutations(range(len(work)))))
    waiting = urgency[orders][:, ::-1].cumsum(1)[:, ::-1]
    speed = np.sqrt(waiting / ENERGY).clip(SLOWEST, FASTEST)
    return float((work[orders] * (waiting / speed + ENERGY * speed)).sum(1).min())


class Workshop(gym.Env):
    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 2, (2, JOBS), np.float32)  # each open job's work and urgency
        self.action_space = spaces.Dict(job=spaces.Discrete(JOBS), speed=spaces.Box(SLOWEST, FASTEST, ()))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform(0.1, [[2.0], [1.0]], (2, JOBS)).astype(np.float32)
        return self.jobs.copy(), {}

    def action_masks(self) -> np.ndarray:
        return self.jobs[0] > 0

    def step(self, action: dict[str, Any]) -> tuple[np.ndarray, float, bool, bool, dict]:
        job, speed = action["job"], float(action["speed"])
        if not self.action_masks()[job]:
            raise ValueError(f"Job {job} is done already.")
        cost = self.jobs[0, job] * (self.jobs[1].sum() / speed + ENERGY * speed)
        self.jobs[:, job] = 0
        return self.jobs.copy(), -float(cost), not self.jobs.any(), False, {}


gym.register("Workshop-v0", Workshop)
