"""STRO's scores with default settings, beside its peers', on suites of tasks. It needs `pip install '.[suites]'`.

    python scripts/benchmark_scores.py [SUITE ...] [--tables]

Each finished run goes into docs/results/scores-SUITE.json, and is not repeated. `--tables` runs nothing. The tables go
to the screen and into docs/benchmarks.md. Times are CPU seconds on one core, so other work hardly disturbs them.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from filelock import FileLock
from pages import DOCS, fill, markdown

from stro.files import write_text
from stro.runs.config import resolve_config
from stro.runs.evaluate import evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.logs import read_episodes
from stro.runs.train import train

POINTS = 20
STRO = {"STRO": {}}
MATCHED = {"PPO, matched": {"algo": "ppo"}}
PPOS = MATCHED | {"PPO, defaults": {"algo": "ppo", "preset": "usual"}}


class Suite(NamedTuple):
    tasks: dict[str, dict[str, Any]]
    learners: dict[str, dict[str, Any]]
    seeds: tuple[int, ...] = (10, 11, 12)
    timed: bool = True  # whether all its runs had the same kind of machine


def without_velocities(env_id: str, kept: list[int]) -> gym.Env:
    env = gym.make(env_id).unwrapped
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda seen: seen[kept], space)


gym.register("BlindCartPole-v0", lambda: without_velocities("CartPole-v1", [0, 2]), max_episode_steps=500)
gym.register("BlindPendulum-v0", lambda: without_velocities("Pendulum-v1", [0, 1]), max_episode_steps=200)
for name, game in (("Asterix", "asterix"), ("Breakout", "breakout"), ("SpaceInvaders", "space_invaders")):
    gym.register(f"Min{name}-v0", "minatar.gym:BaseEnv", kwargs={"game": game, "use_minimal_action_set": True})
for kind in ("Discrete", "MultiDiscrete"):
    gym.register(f"Invalid{kind}-v0", f"sb3_contrib.common.envs:InvalidActionEnv{kind}")


def task(env: str, steps: str, **more: Any) -> dict[str, Any]:
    return {"env": env, "steps": steps, **more}


def control(name: str, steps: str) -> dict[str, Any]:
    return task(f"shimmy:dm_control/{name}-v0", steps)


def grid(name: str, steps: str) -> dict[str, Any]:
    flat_view = ["minigrid.wrappers:ImgObsWrapper", "gymnasium.wrappers:FlattenObservation"]
    return task(f"minigrid:MiniGrid-{name}-v0", steps, wrappers=flat_view)


SUITES = {
    "untouched": Suite(
        {
            "FrozenLake8x8": task("FrozenLake8x8-v1", "60k"),
            "MiniGrid Dynamic-Obstacles-5x5": grid("Dynamic-Obstacles-5x5", "30k"),
            "MiniGrid Unlock": grid("Unlock", "50k"),
            "MinAtar Asterix": task("MinAsterix-v0", "50k"),
            "dm_control reacher-hard": control("reacher-hard", "40k"),
            "dm_control cartpole-balance_sparse": control("cartpole-balance_sparse", "40k"),
            "dm_control hopper-stand": control("hopper-stand", "40k"),
            "dm_control swimmer6": control("swimmer-swimmer6", "40k"),
        },
        STRO | PPOS,
        (60, 61, 62),
    ),
    "field": Suite(
        {
            "Blackjack": task("Blackjack-v1", "30k"),
            "FrozenLake": task("FrozenLake-v1", "50k"),
            "MiniGrid DoorKey-5x5": grid("DoorKey-5x5", "50k"),
            "MinAtar Breakout": task("MinBreakout-v0", "50k"),
            "MountainCarContinuous": task("MountainCarContinuous-v0", "40k"),
            "BipedalWalker": task("BipedalWalker-v3", "50k"),
            "dm_control pendulum-swingup": control("pendulum-swingup", "40k"),
            "dm_control cartpole-balance": control("cartpole-balance", "40k"),
            "CliffWalkingSlippery": task("CliffWalkingSlippery-v1", "40k"),
            "MiniGrid LavaGapS5": grid("LavaGapS5", "40k"),
            "MinAtar SpaceInvaders": task("MinSpaceInvaders-v0", "40k"),
            "BipedalWalkerHardcore": task("BipedalWalkerHardcore-v3", "40k"),
            "highway-env lane-keeping": task("highway_env:lane-keeping-v0", "30k"),
            "InvertedPendulum": task("InvertedPendulum-v5", "30k"),
            "dm_control point_mass-easy": control("point_mass-easy", "40k"),
            "dm_control fish-upright": control("fish-upright", "40k"),
        },
        STRO | PPOS,
        timed=False,
    ),
    "masks": Suite(
        {
            "Taxi": task("Taxi-v4", "80k"),
            "InvalidActionEnvDiscrete": task(
                "InvalidDiscrete-v0", "20k", env_kwargs={"dim": 40, "n_invalid_actions": 20}
            ),
            "InvalidActionEnvMultiDiscrete": task(
                "InvalidMultiDiscrete-v0", "20k", env_kwargs={"dims": [8, 8], "n_invalid_actions": 6}
            ),
        },
        STRO | PPOS,
    ),
    "memory": Suite(
        {
            "CartPole without velocities": task("BlindCartPole-v0", "50k", memory="lstm"),
            "Pendulum without velocities": task("BlindPendulum-v0", "50k", memory="lstm"),
            "RepeatPreviousEasy": task("popgym:popgym-RepeatPreviousEasy-v0", "50k", memory="lstm"),
        },
        STRO | MATCHED,
    ),
}


def results_file(suite: str) -> Path:
    return DOCS / "results" / f"scores-{suite}.json"


def results(suite: str) -> dict[str, Any]:
    return json.loads(file.read_text()) if (file := results_file(suite)).exists() else {}


def run(suite: str, name: str, learner: str, seed: int) -> None:
    """`curve` is the mean return of the episodes that ended in each twentieth of the run, or None."""
    if (key := f"{name} | {learner} | {seed}") in results(suite):
        return
    config = resolve_config(SUITES[suite].tasks[name] | SUITES[suite].learners[learner] | {"seed": seed, "cores": 1})
    with tempfile.TemporaryDirectory() as folder:
        clock = []
        train(config, folder, watch=lambda _: clock.append(time.process_time()))
        episodes = read_episodes(RunFolder(folder))
        evaluation = evaluate(open_run(folder)[1], config.spec, 10, seed, max_steps=2000).mean
    parts = [episodes.returns[(episodes.steps - 1) * POINTS // config.options.steps == i] for i in range(POINTS)]
    curve = [float(f"{part.mean():.5g}") if len(part) else None for part in parts]
    found = {
        "steps": config.options.steps,
        "seconds": round(clock[-1] - clock[0], 2),
        "evaluation": round(evaluation, 3),
    }
    with FileLock(Path(tempfile.gettempdir(), "stro-scores.lock")):
        rows = sorted((results(suite) | {key: found | {"curve": curve}}).items())
        write_text(
            results_file(suite), "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows) + "\n}\n"
        )


class Runs:
    """The seeds of one learner on one task."""

    def __init__(self, suite: str, name: str, learner: str) -> None:
        runs = [found for key, found in results(suite).items() if key.startswith(f"{name} | {learner} | ")]
        self.curves = np.array([found["curve"] for found in runs], float).reshape(-1, POINTS)
        for i in range(1, POINTS):
            self.curves[:, i] = np.where(np.isnan(self.curves[:, i]), self.curves[:, i - 1], self.curves[:, i])
        self.finals = self.curves[:, -2:].mean(1)
        self.seconds = np.array([found["seconds"] for found in runs])


def spread(values: np.ndarray) -> str:
    form = ".0f" if np.abs(values).max() >= 100 else ".3g"
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{values.mean():{form}} ({values.min():{form}} to {values.max():{form}})"


def table(suite: str) -> Iterator[list[str]]:
    tasks, peers = SUITES[suite].tasks, [name for name in SUITES[suite].learners if name not in STRO]
    head = ["Task", "Steps", "STRO", "The better PPO", "Which", "Seeds", "Steps to its score", "Time to it"]
    yield [*head, "Steps/s over its"]
    reached = []
    for name, values in tasks.items():
        ours, theirs = Runs(suite, name, "STRO"), {peer: Runs(suite, name, peer) for peer in peers}
        best = theirs[which := max(peers, key=lambda peer: theirs[peer].finals.mean())]
        # Both count from where their mean curve first reaches the peer's final score.
        us, them = (np.flatnonzero(runs.curves.mean(0) >= best.finals.mean() - 1e-9)[:1] + 1 for runs in (ours, best))
        speed = best.seconds.mean() / ours.seconds.mean()
        reached += (ratios := [(us[0] / them[0], us[0] / them[0] / speed)] if len(us) else [])
        shares = [f"{ratio:.2f}" for ratio in ratios[0]] if ratios else ["never"] * 2
        scores, seeds = (spread(ours.finals), spread(best.finals)), f"{len(ours.finals)} and {len(best.finals)}"
        yield [name, values["steps"], *scores, which.removeprefix("PPO, "), seeds, *shares, f"{speed:.1f}"]
    means = [f"{geometric_mean(column):.2f}" for column in zip(*reached, strict=True)] or ["", ""]
    yield ["Geometric mean of those reached", *[""] * 5, *means, ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--tables", action="store_true")
    options = parser.parse_args()
    for chosen in options.suites or SUITES:
        tasks, learners, seeds, timed = SUITES[chosen]
        for seed, name, learner in () if options.tables else product(seeds, tasks, learners):
            run(chosen, name, learner, seed)
        print(text := markdown(*(row if timed else row[:-2] for row in table(chosen))), flush=True)
        fill("benchmarks.md", f"scores-{chosen}", text)
