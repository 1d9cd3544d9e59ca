"""The tables of a study's report, each a function of its summary."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stro.studies.report.aggregates import improvements, interquartile_means, pool, score_range
from stro.studies.report.baselines import rivals, stated_settings
from stro.studies.report.curves import first_reach, mean_curve, mean_margin
from stro.studies.report.statistics import Estimate
from stro.studies.report.summary import TESTED, Cell, Summary

Value = str | int | float | None
INTERVAL = ["95% low", "95% high"]


def shown(value: Value) -> str:
    """A cell for people: about four figures, and a dash for what is not known."""
    if value is None:
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _csv_cell(value: Value) -> Value:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _markdown_cell(value: Value) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(shown(value).split()))


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Value]]

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[i], int | float) for row in self.rows) for i in range(len(self.columns))]

    @property
    def _lines(self) -> list[Sequence[Value]]:
        return [self.columns, *self.rows]

    def to_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in self._lines)
        return text.getvalue()

    def to_markdown(self) -> str:
        header, *rows = ([_markdown_cell(value) for value in row] for row in self._lines)
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None


def _estimate(estimate: Estimate) -> list[Value]:
    return [None if value is None else round(float(value), 3) for value in estimate]


def _score_row(cell: Cell) -> list[Value]:
    scores, done = cell.scores, [run for run in cell.runs if run.status == "done"]
    spread: list[Value] = [None] * 3
    if len(scores) > 1:
        margin = mean_margin(scores)
        spread = [float(value) for value in (scores.std(ddof=1), scores.mean() - margin, scores.mean() + margin)]
    evaluation = _mean([run.evaluation for run in done if run.evaluation is not None])
    seeds = f"{len(scores)} of {len(cell.runs)}"
    return [cell.env, cell.variant, seeds, _mean(scores), *spread, evaluation, _mean([run.seconds for run in done])]


def scores_table(summary: Summary) -> Table:
    columns = ["Environment", "Variant", "Seeds", "Score", "SD", *INTERVAL, "Evaluation", "Seconds"]
    return Table(columns, [_score_row(cell) for env in summary.envs for cell in summary.of_env(env)])


def iqm_table(summary: Summary) -> Table:
    envs, strata = pool(summary)
    rows: list[list[Value]] = [
        [name, len(envs), sum(map(len, strata[name])), *_estimate(estimate)]
        for name, estimate in interquartile_means(summary).items()
    ]
    return Table(["Variant", "Environments", "Runs", "IQM", *INTERVAL], rows)


def improvement_table(summary: Summary) -> Table:
    rows: list[list[Value]] = [
        [each.variant, each.baseline, len(each.envs), *_estimate(each.probability)] for each in improvements(summary)
    ]
    return Table(["Variant", "Baseline", "Environments", "Probability", *INTERVAL], rows)


def normalisation_table(summary: Summary) -> Table:
    rows: list[list[Value]] = [[env, *score_range(summary, env)] for env in pool(summary).envs]
    return Table(["Environment", "Return at 0", "Return at 1"], rows)


def reach_table(summary: Summary) -> Table:
    """When a variant's mean curve first gets to the end of a rival's."""
    rows: list[list[Value]] = []
    baselines, best = summary.baselines, rivals(summary).values()
    for env in summary.envs:
        cells = [cell for cell in summary.of_env(env) if cell.scored]
        curves = {cell.variant: mean_curve([run.curve for run in cell.scored]) for cell in cells}
        for baseline in (each[env] for each in best if env in each):
            target = float(curves[baseline.variant].returns[-1])
            for cell in (cell for cell in cells if cell is baseline or cell.variant not in baselines):
                steps, seconds = first_reach(curves[cell.variant], target)
                when: list[Value] = [round(steps), seconds] if np.isfinite(steps) else ["never", "never"]
                reached = sum(np.isfinite(first_reach(run.curve, target)[0]) for run in cell.scored)
                rows.append([env, baseline.variant, target, cell.variant, f"{reached} of {len(cell.scored)}", *when])
    return Table(["Environment", "Baseline", "Its score", "Variant", "Seeds that reach it", "Steps", "Seconds"], rows)


def info_table(summary: Summary) -> Table:
    rows: list[list[Value]] = []
    for env in summary.envs:
        infos = {cell.variant: [run.info for run in cell.scored if run.info] for cell in summary.of_env(env)}
        for key in dict.fromkeys(key for runs in infos.values() for info in runs for key in info):
            means = (_mean([info[key] for info in infos.get(name, ()) if key in info]) for name in summary.variants)
            rows.append([env, key, *means])
    return Table(["Environment", "Number", *summary.variants], rows)


def verdicts_table(summary: Summary) -> Table:
    rows: list[list[Value]] = []
    for cell in summary.cells:
        if regions := [run.trust_region for run in cell.scored if run.trust_region]:
            counts = [sum(sum(getattr(region, verdict)) for region in regions) for verdict in TESTED]
            shares = [round(100 * count / sum(counts), 1) for count in counts]
            rows.append([cell.env, cell.variant, len(regions), sum(counts), *shares])
    return Table(["Environment", "Variant", "Seeds", "Trials", "Accepted %", "Rejected %", "Forced %"], rows)


def runs_table(summary: Summary) -> Table:
    fields = ["status", "steps", "seconds", "episodes", "score", "evaluation"]
    rows = [
        [cell.env, cell.variant, str(run.seed), *(getattr(run, field) for field in fields)]
        for cell in summary.cells
        for run in cell.runs
    ]
    return Table(["Environment", "Variant", "Seed", *map(str.capitalize, fields)], rows)


def _setting(value: Any) -> Value:
    if isinstance(value, str) or (isinstance(value, int | float) and not isinstance(value, bool) and value < 0):
        return value  # as text, a negative number would look like a formula
    return json.dumps(value, ensure_ascii=False)


def _by_variant(cells: list[Cell], read: Callable[[Cell], dict[str, Any]]) -> Table:
    """One row for a setting that a variant has on all its environments, and otherwise one for each of them."""
    rows: list[list[Value]] = []
    settings = {(cell.env, cell.variant): read(cell) for cell in cells if cell.settings}
    envs, variants = (list(dict.fromkeys(place[i] for place in settings)) for i in (0, 1))
    for key in dict.fromkeys(key for own in settings.values() for key in own if key != "env"):
        values = {place: _setting(own[key]) for place, own in settings.items() if key in own}
        common = {name: value for (_, name), value in values.items()}
        if all(common[name] == value for (_, name), value in values.items()):
            rows.append([key, "all", *map(common.get, variants)])
        else:
            rows += [[key, env, *(values.get((env, name)) for name in variants)] for env in envs]
    return Table(["Setting", "Environment", *variants], rows)


def settings_table(summary: Summary) -> Table:
    return _by_variant(summary.cells, lambda cell: cell.settings)


def baselines_table(summary: Summary) -> Table:
    return _by_variant([cell for cell in summary.cells if cell.algo != "stro"], stated_settings)


def versions_table(summary: Summary) -> Table:
    runs = [run for cell in summary.cells for run in cell.runs if run.versions]
    facts = ({"cores for each run": str(run.cores), "device": run.device, **run.versions} for run in runs)
    counts = Counter(item for each in facts for item in each.items())
    order = list(dict.fromkeys(key for key, _ in counts))
    rows: list[list[Value]] = [[*item, counts[item]] for item in sorted(counts, key=lambda item: order.index(item[0]))]
    return Table(["What", "Value", "Runs"], rows)


TABLES: dict[str, Callable[[Summary], Table]] = {
    "scores": scores_table,
    "info": info_table,
    "baselines": baselines_table,
    "iqm": iqm_table,
    "improvement": improvement_table,
    "normalisation": normalisation_table,
    "reach": reach_table,
    "verdicts": verdicts_table,
    "runs": runs_table,
    "settings": settings_table,
    "versions": versions_table,
}


def make_tables(summary: Summary) -> dict[str, Table]:
    """Every table that has rows."""
    return {name: table for name, make in TABLES.items() if (table := make(summary)).rows}
