"""The tables of docs/benchmarks.md that a study's own report does not have."""

import math
from collections.abc import Iterable
from operator import attrgetter
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from pages import markdown

from stro.studies.report.curves import Curve, common_band, first_reach
from stro.studies.report.statistics import stratified_bootstrap
from stro.studies.report.summary import Cell, Summary
from stro.studies.report.tables import shown

# The best on-policy scores at 1M steps that we know of. docs/benchmarks.md names their sources.
PUBLISHED = {
    "HalfCheetah-v5": 5784,
    "Hopper-v5": 3372,
    "Walker2d-v5": 4502,
    "Ant-v5": 3554,
    "Swimmer-v5": 359,
    "Humanoid-v5": 3600,
}
# The best mean of 100 games within 10M steps that STRO's authors report for PPO.
AUTHORS_PPO = {"Pong": 20, "MsPacman": 2125, "Seaquest": 1004, "Bowling": 50, "Freeway": 30, "PrivateEye": 100}


def cell_of(summary: Summary, env: str, variant: str) -> Cell:
    return summary.select([env], [variant]).cells[0]


def algorithm_of(cell: Cell) -> str:
    return cell.settings["algo"].upper()


def mean_and_sd(values: Iterable[float]) -> str:
    array = np.array(list(values))
    return f"{shown(float(array.mean()))} ± {shown(float(f'{array.std(ddof=1):.2g}'))}"


def mean_curve(cell: Cell) -> Curve:
    curves = [run.curve for run in cell.scored]
    steps, returns = common_band(curves, "steps")
    seconds = np.mean([np.interp(steps, curve.steps, curve.seconds) for curve in curves], axis=0)
    return Curve(steps, seconds, returns.mean(0))


class Arrival(NamedTuple):
    cell: Cell
    steps: float
    seconds: float


def race(ours: Cell, rivals: list[Cell]) -> tuple[float, Arrival, Arrival]:
    """The rivals' best final score, and when our mean curve and the first of theirs reach it."""
    curves = [mean_curve(cell) for cell in rivals]
    target = max(curve.returns[-1] for curve in curves)
    theirs = (Arrival(cell, *first_reach(curve, target)) for cell, curve in zip(rivals, curves, strict=True))
    return target, Arrival(ours, *first_reach(mean_curve(ours), target)), min(theirs, key=attrgetter("steps"))


def _thousands(steps: float) -> str:
    return f"{steps / 1000:,.0f}k" if math.isfinite(steps) else "never"


def _listed(scores: Iterable[float]) -> str:
    return "; ".join(f"{score:,.0f}" for score in scores)


def _ratio(value: float) -> str:
    return f"{value:.2f}" if math.isfinite(value) else "–"


def against_published(summary: Summary) -> str:
    rows, ratios = [], []
    for cell in summary.select(variants=["STRO"]).cells:
        ratios.append(cell.scores.mean() / PUBLISHED[cell.env])
        rows.append([cell.env, _listed(cell.scores), f"{PUBLISHED[cell.env]:,}", _ratio(ratios[-1])])
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}**"])
    return markdown(["Environment", "STRO, each seed", "Published", "Mean over published"], *rows)


def against_matched(zoo: Summary, matched: Summary) -> str:
    rows = []
    for env in matched.envs:
        for cell in sorted(zoo.of_env(env), key=algorithm_of):
            ratio = cell.scores.mean() / cell_of(matched, env, algorithm_of(cell)).scores.mean()
            evaluations = [run.evaluation for run in cell.scored]
            rows.append([env, cell.variant, _listed(cell.scores), _ratio(ratio), _listed(evaluations)])
    return markdown(["Environment", "Variant", "Each seed's score", "Mean over matched", "Evaluation"], *rows)


def against_baseline(summary: Summary, stock: Summary, algorithms: list[str]) -> str:
    """On each environment, a race against every variant of `algorithms`."""
    rows, reached = [], []
    for env in summary.envs:
        rivals = [cell for cell in summary.of_env(env) if algorithm_of(cell) in algorithms]
        target, (_, steps, seconds), (theirs, their_steps, _) = race(cell_of(summary, env, "STRO"), rivals)
        # Only the matched runs were timed on STRO's machine.
        matched = mean_curve(cell_of(summary, env, algorithm_of(theirs)))
        their_seconds = float(np.interp(their_steps, matched.steps, matched.seconds))
        [timed] = cell_of(stock, env, algorithm_of(theirs)).runs
        ratios = steps / their_steps, seconds / their_seconds, seconds / (their_steps * timed.seconds / timed.steps)
        counts = map(_thousands, (their_steps, steps))
        rows.append([env, f"{target:,.0f}", theirs.variant, *counts, *map(_ratio, ratios)])
        reached += [ratios] if math.isfinite(steps) else []
    means = [f"**{geometric_mean(column):.2f}**" for column in zip(*reached, strict=True)]
    rows.append([f"Geometric mean of the {len(reached)} reached", "", "", "", "", *means])
    head = ["Environment", "Target", "Baseline", "Its steps", "STRO's steps"]
    return markdown([*head, "Steps ratio", "Time ratio", "At stock speed"], *rows)


def atari_games(summary: Summary) -> str:
    runs = {(cell.env, cell.variant): cell.scored for cell in summary.cells}
    rows = []
    for game, published in AUTHORS_PPO.items():
        sides = [runs.get((f"{game}NoFrameskip-v4", name), []) for name in ("STRO", "PPO")]
        scores = ["; ".join(shown(run.score) for run in side) or "not run" for side in sides]
        evaluations = ["; ".join(shown(run.evaluation) for run in side) or "–" for side in sides]
        minutes = ["; ".join(f"{run.seconds / 60:.0f}" for run in side) or "–" for side in sides]
        rows.append([game, *scores, f"{published:,}", *map(" / ".join, (evaluations, minutes))])
    head = ["Game", "STRO, each seed", "PPO", "Authors' PPO at 10M", "Evaluation, STRO / PPO", "Minutes, STRO / PPO"]
    return markdown(head, *rows)


def as_far_as(summary: Summary, env: str, stopped: str) -> str:
    """Every run on `env`, at the step where the one run of the variant `stopped` ended."""
    [last] = cell_of(summary, env, stopped).runs
    rows = []
    for cell in summary.of_env(env):
        for run in cell.runs:
            curve = run.curve
            score, seconds = (np.interp(last.steps, curve.steps, part) for part in (curve.returns, curve.seconds))
            rows.append([cell.variant, str(run.seed), f"{score:.1f}", f"{seconds / 60:.0f}"])
    return markdown(["Algorithm", "Seed", f"Score at {_thousands(last.steps)} steps", "Minutes"], *rows)


def side_by_side(summary: Summary) -> str:
    rows = [[env, *(mean_and_sd(cell.scores) for cell in summary.of_env(env))] for env in summary.envs]
    return markdown(["Environment", *summary.variants], *rows)


def _geometric_ratio(strata: list[np.ndarray]) -> np.ndarray:
    """Strata alternate between a variant's scores on an environment and the reference's."""
    logs = np.log([stratum.mean(-1) for stratum in strata])
    return np.exp((logs[::2] - logs[1::2]).mean(0))


def relative_scores(summary: Summary, reference: str, variants: list[str]) -> list[list[str]]:
    """Rows of each variant's scores, and their geometric mean over the reference's with its 95% interval."""
    rows = []
    for name in (reference, *variants):
        strata = [cell_of(summary, env, side).scores for env in summary.envs for side in (name, reference)]
        value, low, high = stratified_bootstrap(_geometric_ratio, strata)
        ratio = "1" if name == reference else f"{value:.2f} ({low:.2f} to {high:.2f})"
        rows.append([name, *map(mean_and_sd, strata[::2]), ratio])
    return rows
