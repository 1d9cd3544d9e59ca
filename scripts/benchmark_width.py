"""Time and memory against the width of observations, actions and layers. Run it on an idle Linux machine.

    python scripts/benchmark_width.py

It draws docs/results/width.png, from one run of 2,048 steps on one core for each point.
"""

import resource
import time
from functools import partial

import gymnasium as gym
import numpy as np
from benchmark_speed import pinned
from matplotlib import pyplot
from pages import DOCS
from stable_baselines3 import PPO

from stro import STRO

WIDTHS = (10, 100, 400, 1000, 4000, 20_000)


class Noise(gym.Env):
    def __init__(self, observations: int, actions: int) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (observations,))
        self.action_space = gym.spaces.Box(-1, 1, (actions,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.step(np.zeros(1))[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.np_random.random(self.observation_space.shape, np.float32), float(action[0]), False, False, {}


def cost(algorithm: type, observations: int = 10, actions: int = 2, layer: int | None = None) -> tuple[float, float]:
    began = time.perf_counter()
    network = {"net_arch": [layer]} if layer else None
    algorithm("MlpPolicy", Noise(observations, actions), policy_kwargs=network, seed=0).learn(2048)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    figure, panels = pyplot.subplots(2, 3, figsize=(10, 5), sharex=True, sharey="row", layout="constrained")
    titles = {"observations": "Observed numbers", "actions": "Actions", "layer": "Units in one hidden layer"}
    for (kind, title), column in zip(titles.items(), panels.T, strict=True):
        for algorithm in (STRO, PPO):
            widths = WIDTHS if algorithm is STRO else WIDTHS[::2]
            costs = np.array([pinned(partial(cost, algorithm, **{kind: width})) for width in widths])
            print(kind, algorithm.__name__, dict(zip(widths, costs.round(1).tolist(), strict=True)), flush=True)
            for panel, values in zip(column, costs.T, strict=True):
                panel.loglog(widths, values, "o-", label=algorithm.__name__)
        column[1].set_xlabel(title)
    panels[0, 0].set_ylabel("Seconds")
    panels[1, 0].set_ylabel("Peak memory, MB")
    panels[0, 0].legend()
    figure.savefig(DOCS / "results" / "width.png", dpi=100)
