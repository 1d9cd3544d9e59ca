"""Exact STRO beside vectorised value iteration, on toy-text environments and on large sparse MDPs."""

import json
import statistics
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import sparse
from threadpoolctl import threadpool_limits

from stro import solve_tabular
from stro.tabular.model import FiniteMDP, from_arrays, from_env

RESULT = Path(__file__).parent.parent / "docs" / "results" / "tabular.json"
SEEDS = range(3)


def random_mdp(seed: int, states: int, reach: int) -> tuple:
    """Four actions, each with five successors among the next `reach` states of a ring."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(4 * states), 5)
    columns = (rows // 4 + rng.integers(0, reach, len(rows))) % states
    probabilities = rng.dirichlet(np.ones(5), 4 * states).ravel()
    transitions = sparse.csr_array((probabilities, (rows, columns)), shape=(4 * states, states))
    return transitions, rng.normal(size=(states, 4)), np.full(states, 1 / states)


PROBLEMS = [
    ("FrozenLake 8x8", 0.99, lambda _: (gym.make("FrozenLake8x8-v1"),)),
    ("CliffWalking", 0.99, lambda _: (gym.make("CliffWalking-v1"),)),
    ("Taxi", 0.99, lambda _: (gym.make("Taxi-v4"),)),
    ("FrozenLake 100x100", 0.999, lambda seed: (gym.make("FrozenLake-v1", desc=generate_random_map(100, 0.95, seed)),)),
    ("Random graph", 0.99, lambda seed: random_mdp(seed, 10_000, 10_000)),
    ("Ring", 0.99, lambda seed: random_mdp(seed, 10_000, 10)),
]


def value_iteration(mdp: FiniteMDP, gamma: float) -> np.ndarray:
    """The optimal values to within 1e-8."""
    states, actions = mdp.rewards.shape
    by_action = np.arange(states * actions).reshape(states, actions).T.ravel()  # a maximum over rows is far quicker
    transitions, rewards = gamma * mdp.transitions[by_action], mdp.rewards.T.ravel()
    values = np.zeros(states)
    while True:
        previous, values = values, (rewards + transitions @ values).reshape(actions, states).max(axis=0)
        if abs(values - previous).max() < 1e-8 * (1 - gamma):
            return values


def measure(problem: tuple, gamma: float) -> dict:
    """Both times include reading and checking the input."""
    start = time.process_time()
    result = solve_tabular(*problem, gamma=gamma)
    middle = time.process_time()
    mdp = from_env(problem[0].unwrapped, None) if len(problem) == 1 else from_arrays(*problem)
    values = value_iteration(mdp, gamma)
    return {
        "states": len(values),
        "iterations": len(result.objectives),
        "seconds": middle - start,
        "value_iteration_seconds": time.process_time() - middle,
        "difference": abs(result.values - values).max(),
    }


def main() -> None:
    print("| Problem | States | γ | Iterations | STRO, s | Value iteration, s | Largest difference in V |")
    print("|---" * 7 + "|")
    results = {}
    for name, gamma, make in PROBLEMS:
        runs = [measure(make(seed), gamma) for seed in SEEDS]
        columns = results[name] = {key: [run[key] for run in runs] for key in runs[0]}
        iterations, ours, theirs = (
            f"{statistics.median(columns[key]):.3g} ({min(columns[key]):.3g}–{max(columns[key]):.3g})"
            for key in ("iterations", "seconds", "value_iteration_seconds")
        )
        difference = max(columns["difference"])
        print(f"| {name} | {runs[0]['states']:,} | {gamma} | {iterations} | {ours} | {theirs} | {difference:.0e} |")
    RESULT.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
