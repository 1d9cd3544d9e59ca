"""A linear-quadratic regulator: bring a gantry crane's trolley home, and stop its load from swinging.

    stro train --env envs.regulator:Regulator-v0 --steps 150k

The state x is the trolley's position and speed, and the rope's angle and its rate. The action u is the trolley's
acceleration. Each step costs xᵀQx + uᵀRu and leads to Ax + Bu + noise, so the Riccati equation gives the best policy.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are
from scipy.signal import cont2discrete

GRAVITY, ROPE, STEP_SECONDS = 9.81, 2.5, 0.2
MAX_ACCELERATION = 4.0  # m/s², which the best policy does not reach from any start
START_RANGE = np.array([2.0, 0.5, 0.2, 0.2])
NOISE_STD = np.array([0.0, 0.02, 0.0, 0.02])  # gusts change the two speeds

# For small angles θ, the rope obeys θ'' = -(g·θ + u) / length. The acceleration is held over each step.
_DRIFT = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, -GRAVITY / ROPE, 0]])
_PUSH = np.array([[0], [1], [0], [-1 / ROPE]])
A, B = cont2discrete((_DRIFT, _PUSH, np.eye(4), np.zeros((4, 1))), STEP_SECONDS)[:2]
Q = np.diag([1.0, 0.1, 10.0, 1.0])
R = np.array([[0.5]])


def riccati_gain() -> np.ndarray:
    """K of the best policy u = -Kx: K = (R + BᵀPB)⁻¹BᵀPA, where P solves the discrete algebraic Riccati equation."""
    cost_to_go = solve_discrete_are(A, B, Q, R)
    return np.linalg.solve(R + B.T @ cost_to_go @ B, B.T @ cost_to_go @ A)


class Regulator(gym.Env):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gym.spaces.Box(-MAX_ACCELERATION, MAX_ACCELERATION, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-START_RANGE, START_RANGE)
        return self.state.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost = self.state @ Q @ self.state + action @ R @ action
        self.state = A @ self.state + B @ action + NOISE_STD * self.np_random.standard_normal(4)
        return self.state.copy(), -float(cost), False, False, {}


gym.register("Regulator-v0", Regulator, max_episode_steps=50)
