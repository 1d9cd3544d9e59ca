"""The tables of scores in docs/benchmarks.md."""

from collections.abc import Iterable
from statistics import geometric_mean

import numpy as np
from pages import markdown

from stro.studies.report.statistics import stratified_bootstrap
from stro.studies.report.summary import Cell, Summary
from stro.studies.report.tables import shown

# Evaluations after 1M steps. docs/benchmarks.md says where they come from.
SAC_PUBLISHED = {"HalfCheetah-v5": 10469, "Hopper-v5": 3149, "Walker2d-v5": 4293, "Ant-v5": 4623, "Humanoid-v5": 5044}
ON_POLICY_PUBLISHED = {
    "HalfCheetah-v5": 5784,
    "Hopper-v5": 3372,
    "Walker2d-v5": 4502,
    "Ant-v5": 3554,
    "Swimmer-v5": 359,
    "Humanoid-v5": 3600,
}
# The best mean of 100 games within 10M steps that STRO's authors report, for their STRO and their PPO.
AUTHORS = {
    "Pong": (20, 20),
    "MsPacman": (2452, 2125),
    "Seaquest": (1172, 1004),
    "Bowling": (105, 50),
    "Freeway": (31, 30),
    "PrivateEye": (100, 100),
}


def cell_of(summary: Summary, env: str, variant: str) -> Cell:
    return summary.select([env], [variant]).cells[0]


def evaluations(cell: Cell) -> np.ndarray:
    return np.array([run.evaluation for run in cell.scored], float)


def best_of(summary: Summary, env: str, algorithm: str) -> Cell:
    cells = [cell for cell in summary.of_env(env) if cell.algo.upper() == algorithm]
    return max(cells, key=lambda cell: evaluations(cell).mean())


def task_name(env: str) -> str:
    return env.removeprefix("shimmy:dm_control/").removesuffix("-v0")


def mean_and_sd(values: Iterable[float], form: str = ",.0f") -> str:
    array = np.array(list(values))
    return f"{array.mean():{form}}" + (f" ± {array.std(ddof=1):{form}}" if len(array) > 1 else "")


def score_text(cell: Cell) -> str:
    return f"{mean_and_sd(evaluations(cell))} ({cell.scores.mean():,.0f})" + ", zoo" * ("zoo" in cell.variant)


def scores(summary: Summary) -> str:
    """Each algorithm's best variant: its evaluation, and its training return in brackets."""
    algorithms, rows = list(dict.fromkeys(cell.algo.upper() for cell in summary.cells)), []
    for env in summary.envs:
        cells = [best_of(summary, env, name) for name in algorithms]
        seeds = ", ".join(str(len(cell.scored)) for cell in cells)
        seconds = np.mean([run.seconds for run in cells[0].scored])
        rows.append([task_name(env), *map(score_text, cells), seeds, f"{seconds:.0f}"])
    return markdown(["Task", *algorithms, "Seeds", "STRO's seconds"], *rows)


def against_published(summary: Summary, published: dict[str, dict[str, int]]) -> str:
    cells, tables = summary.select(variants=["STRO"]).cells, published.values()
    ours = {cell.env: evaluations(cell) for cell in cells}
    rows = [
        [
            env,
            "; ".join(f"{score:,.0f}" for score in found),
            *(f"{table[env]:,} ({found.mean() / table[env]:.2f})" if env in table else "" for table in tables),
        ]
        for env, found in ours.items()
    ]
    means = [f"({geometric_mean(ours[env].mean() / score for env, score in table.items()):.2f})" for table in tables]
    return markdown(["Task", "STRO, each seed", *published], *rows, ["Geometric mean", "", *means])


def atari_games(summary: Summary) -> str:
    rows = []
    for game, published in AUTHORS.items():
        sides = [cell_of(summary, f"{game}NoFrameskip-v4", name).scored for name in ("STRO", "PPO")]
        texts = ["; ".join(f"{shown(run.evaluation)} ({shown(run.score)})" for run in side) for side in sides]
        rows.append([game, *texts, *(f"{score:,}" for score in published)])
    return markdown(["Game", "STRO, each seed", "PPO", "Authors' STRO at 10M", "Their PPO at 10M"], *rows)


def side_by_side(summary: Summary) -> str:
    rows = [[env, *(mean_and_sd(cell.scores, ",.1f") for cell in summary.of_env(env))] for env in summary.envs]
    return markdown(["Task", *summary.variants], *rows)


def _geometric_ratio(strata: list[np.ndarray]) -> np.ndarray:
    """Strata alternate between a variant's scores on an environment and the reference's."""
    logs = np.log([stratum.mean(-1).clip(min=1) for stratum in strata])
    return np.exp((logs[::2] - logs[1::2]).mean(0))


def relative_scores(summary: Summary) -> str:
    """Each variant's evaluations, and their geometric mean over STRO's with its 95% interval."""
    rows = []
    for name in summary.variants:
        strata = [evaluations(cell_of(summary, env, side)) for env in summary.envs for side in (name, "STRO")]
        value, low, high = stratified_bootstrap(_geometric_ratio, strata)
        ratio = "1" if name == "STRO" else f"{value:.2f} ({low:.2f} to {high:.2f})"
        rows.append([name, *map(mean_and_sd, strata[::2]), ratio])
    return markdown(["Variant", *summary.envs, "Relative score"], *rows)
