"""The steps and time that STRO takes to reach a baseline's final score."""

import math
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from benchmark_tables import SAC_PUBLISHED, best_of, cell_of, evaluations, score_text, task_name
from pages import markdown

from stro.studies.report.curves import first_reach, mean_curve
from stro.studies.report.summary import Cell, Summary

SAC_STEPS = 1_000_000


class Race(NamedTuple):
    """Steps and seconds are infinite where STRO never gets there."""

    env: str
    peer: str
    evaluation: float  # the peer's, at its end
    target: float
    their_steps: float
    steps: float
    seconds: float


def _reach(cell: Cell, target: float) -> tuple[float, float]:
    return first_reach(mean_curve([run.curve for run in cell.scored]), target)


def race(summary: Summary, env: str, peers: list[str]) -> Race:
    """Against the best final score of any variant of `peers`, and the first of them to reach it."""
    ours = cell_of(summary, env, "STRO")
    if peers == ["SAC"]:
        target = SAC_PUBLISHED[env]
        return Race(env, "SAC", target, target, SAC_STEPS, *_reach(ours, target))
    rivals = [cell for cell in summary.of_env(env) if cell.algo.upper() in peers]
    target = max(mean_curve([run.curve for run in cell.scored]).returns[-1] for cell in rivals)
    first = min(rivals, key=lambda cell: _reach(cell, target)[0])
    evaluation = max(evaluations(best_of(summary, env, peer)).mean() for peer in peers)
    return Race(env, first.algo.upper(), evaluation, target, _reach(first, target)[0], *_reach(ours, target))


def races(summary: Summary, peers: list[str]) -> list[Race]:
    return [race(summary, env, peers) for env in (SAC_PUBLISHED if peers == ["SAC"] else summary.envs)]


def ratios(race: Race, rates: Summary) -> list[float]:
    """STRO's steps over the peer's, and its time over the peer's at the matched and at the stock step rate."""
    variants = [race.peer, race.peer if race.peer == "SAC" else f"stock {race.peer}"]
    timed = [cell_of(rates, race.env, variant).runs[0] for variant in variants]
    times = [race.seconds / (race.their_steps * run.seconds / run.steps) for run in timed]
    return [race.steps / race.their_steps, *times]


def _share(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-") if math.isfinite(value) else "–"


def _thousands(steps: float) -> str:
    return f"{steps / 1000:,.0f}k" if math.isfinite(steps) else "never"


def _means(found: list[Race], rates: Summary) -> list[str]:
    reached = [ratios(each, rates) for each in found if math.isfinite(each.steps)]
    return [_share(geometric_mean(column)) for column in zip(*reached, strict=True)] or ["–"] * 3


def task_by_task(summary: Summary, rates: Summary, peers: list[str]) -> str:
    found = races(summary, peers)
    rows = [
        [
            each.env,
            f"{each.peer}'s {each.target:,.0f}",
            *map(_thousands, (each.their_steps, each.steps)),
            *map(_share, ratios(each, rates)),
        ]
        for each in found
    ]
    head = ["Task", "Target", "Its steps", "STRO's steps", "Steps ratio", "Time ratio", "At stock speed"]
    return markdown(head, *rows, ["Geometric mean of those reached", "", "", "", *_means(found, rates)])


def against_sac_runs(summary: Summary) -> str:
    """Both ran on one machine, so their own clocks are compared."""
    rows = []
    for env in sorted(summary.select(variants=["SAC"]).envs):
        cells = [cell_of(summary, env, name) for name in ("STRO", "SAC")]
        ours, theirs = (_reach(cell, cells[1].scores.mean()) for cell in cells)
        seconds = ", ".join(f"{np.mean([run.seconds for run in cell.scored]):,.0f}" for cell in cells)
        rows.append([task_name(env), *map(score_text, cells), seconds, *map(_share, np.divide(ours, theirs))])
    return markdown(["Task", "STRO", "SAC", "Seconds of each", "Steps ratio", "Time ratio"], *rows)


def headline(summary: Summary, rates: Summary) -> str:
    rows = []
    for peer, name in (("PPO", "PPO"), ("TRPO", "TRPO"), ("SAC", "SAC, published scores")):
        found = races(summary, [peer])
        score = geometric_mean(evaluations(cell_of(summary, x.env, "STRO")).mean() / x.evaluation for x in found)
        reached = f"{sum(math.isfinite(each.steps) for each in found)} of {len(found)}"
        rows.append([name, f"{score:.2f}", reached, *_means(found, rates)[:2]])
    head = ["Against", "STRO's score over theirs", "Tasks where it reaches theirs", "In this share of their steps"]
    return markdown([*head, "And of their time"], *rows)
