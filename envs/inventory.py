"""Stock a shop whose orders take days to arrive, and whose customers go elsewhere when the shelf is empty.

    stro train --env envs.inventory:Inventory-v0 --set env_kwargs.lead_time=3 --steps 300k

Each day the shop orders, meets a Poisson demand as far as it can, and pays for every unit left over and every sale
lost. The textbook answer is a base-stock policy. It is optimal when customers wait, but not when sales are lost.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Inventory(gym.Env):
    """An order placed today is on the shelf in `lead_time` days. Costs are per unit and day."""

    def __init__(
        self, lead_time: int = 4, mean_demand: float = 5.0, holding_cost: float = 1.0, lost_sale_cost: float = 4.0
    ) -> None:
        if not isinstance(lead_time, int) or lead_time < 2:
            raise ValueError(f"lead_time must be a whole number of days, at least 2, not {lead_time!r}")
        if mean_demand <= 0:
            raise ValueError(f"mean_demand must be positive, not {mean_demand!r}")
        self.lead_time, self.mean_demand = lead_time, mean_demand
        self.holding_cost, self.lost_sale_cost = holding_cost, lost_sale_cost
        self.largest_order = int(np.ceil(2 * mean_demand))
        self.action_space = spaces.Discrete(self.largest_order + 1)
        self.observation_space = spaces.Dict(
            on_shelf=spaces.Box(0, np.inf, (1,)),
            on_order=spaces.Box(0, self.largest_order, (lead_time - 1,)),  # what arrives tomorrow comes first
        )

    def _observe(self) -> dict[str, np.ndarray]:
        return {"on_shelf": np.array([self.on_shelf], np.float32), "on_order": np.array(self.on_order, np.float32)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.on_shelf, *self.on_order = self.np_random.integers(self.largest_order + 1, size=self.lead_time).tolist()
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        demand = self.np_random.poisson(self.mean_demand)
        left_over, lost = max(self.on_shelf - demand, 0), max(demand - self.on_shelf, 0)
        arriving, *self.on_order = *self.on_order, int(action)
        self.on_shelf = left_over + arriving
        return self._observe(), -(self.holding_cost * left_over + self.lost_sale_cost * lost), False, False, {}


def base_stock(observation: dict[str, np.ndarray], level: int, largest_order: int) -> np.ndarray:
    """Order what brings the stock on the shelf and on order up to `level`. Takes one observation or a batch."""
    position = observation["on_shelf"].sum(-1) + observation["on_order"].sum(-1)
    return np.clip(level - position, 0, largest_order).astype(np.int64)


gym.register("Inventory-v0", Inventory, max_episode_steps=100)
