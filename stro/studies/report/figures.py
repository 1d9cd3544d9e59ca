"""The figures of a study's report. Each is a function of its summary, and None where there is nothing to show."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from stro.studies.report.aggregates import THRESHOLDS, improvements, interquartile_means, pool, profiles
from stro.studies.report.curves import Axis, mean_margin
from stro.studies.report.drawing import Series, add_legend, curves_figure, label_x, looks, panels, styled, wrapped
from stro.studies.report.statistics import Estimate
from stro.studies.report.summary import TESTED, TRUST_BINS, Cell, Summary

Style = dict[str, Any]
# With fewer seeds, Student's interval is so wide that the seeds themselves would shrink to a dot.
BOXED_SEEDS = 5
# A span may hold only a few trials, so shares of verdicts are averaged over about this many spans to each side.
SMOOTHING = 2.5


def _series(cell: Cell) -> Series:
    others = [run.curve for run in cell.runs if run.score is None and run.curve_returns]
    return Series([run.curve for run in cell.scored], others)


@styled()
def learning_figure(summary: Summary, axis: Axis = "steps") -> Figure | None:
    if not any(run.curve_returns for cell in summary.cells for run in cell.runs):
        return None
    envs = {env: {cell.variant: _series(cell) for cell in summary.of_env(env)} for env in summary.envs}
    return curves_figure(envs, looks(summary.variants), axis)


@styled()
def success_figure(summary: Summary) -> Figure | None:
    envs: dict[str, dict[str, Series]] = {}
    for cell in summary.cells:
        if curves := [run.success_curve for run in cell.scored if run.curve_success]:
            envs.setdefault(cell.env, {})[cell.variant] = Series(curves)
    return curves_figure(envs, looks(summary.variants), "steps", "Success rate") if envs else None


def _name_rows(panel: Axes, names: Sequence[str]) -> None:
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="y", visible=False)


def _dots(style: Style) -> Style:
    return {"color": style["color"], "marker": style["marker"], "linestyle": ""}


@styled()
def scores_figure(summary: Summary) -> Figure | None:
    """Every seed, with the mean, and its interval where there are enough seeds."""
    envs = {env: cells for env in summary.envs if (cells := [cell for cell in summary.of_env(env) if cell.scored])}
    if not envs:
        return None
    styles = looks(summary.variants)
    figure, axes = panels(list(envs), 0.8 + 0.36 * max(map(len, envs.values())))
    for panel, cells in zip(axes, envs.values(), strict=True):
        panel.use_sticky_edges = False
        for row, cell in enumerate(cells):
            scores, style = cell.scores, styles[cell.variant]
            offsets = np.linspace(-0.25, 0.25, len(scores) + 2)[1:-1]  # so that equal scores stay apart
            panel.plot(scores, row + offsets, **_dots(style), markerfacecolor="none", zorder=3)
            if len(scores) > 1:
                panel.plot([scores.mean()] * 2, [row - 0.3, row + 0.3], color="black", linewidth=1.2)
            if len(scores) >= BOXED_SEEDS:
                mean, margin = scores.mean(), float(mean_margin(scores))
                panel.barh(row, 2 * margin, 0.6, mean - margin, color=style["color"], alpha=0.18, linewidth=0)
        _name_rows(panel, [wrapped(cell.variant, 18) for cell in cells])
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        panel.set_xlabel("Final score")
    return figure


def _estimates_figure(rows: Sequence[tuple[str, Estimate, Style]], label: str) -> tuple[Figure, Axes]:
    names = [name for name, _, _ in rows]
    figure = Figure((5.2, 0.7 + sum(0.28 + 0.12 * name.count("\n") for name in names)), layout="constrained")
    panel = figure.add_subplot(xlabel=label, xlim=(-0.03, 1.03))
    for row, (_, estimate, style) in enumerate(rows):
        if estimate.low is not None:
            ends = np.array([estimate.low, estimate.high])
            panel.plot(ends, [row, row], color=style["color"], marker="|", markersize=7)
        panel.plot(estimate.value, row, **_dots(style), markersize=6)
    _name_rows(panel, names)
    return figure, panel


@styled()
def iqm_figure(summary: Summary) -> Figure | None:
    if len(pool(summary).envs) < 2:
        return None
    styles = looks(summary.variants)
    rows = [(wrapped(name), estimate, styles[name]) for name, estimate in interquartile_means(summary).items()]
    return _estimates_figure(rows, "Interquartile mean of normalised scores")[0] if rows else None


@styled()
def improvement_figure(summary: Summary) -> Figure | None:
    styles = looks(summary.variants)
    rows = [
        (f"{wrapped(x.variant)} > {wrapped(x.baseline)}", x.probability, styles[x.variant])
        for x in improvements(summary)
    ]
    if not rows or len(summary.envs) < 2:
        return None
    figure, panel = _estimates_figure(rows, "Probability of improvement")
    panel.axvline(0.5, color="#555555", linewidth=0.8, linestyle=":")
    return figure


@styled()
def profile_figure(summary: Summary) -> Figure | None:
    if len(pool(summary).envs) < 2 or not (found := profiles(summary)):
        return None
    styles, (figure, (panel,)) = looks(summary.variants), panels([""], 2.2)
    for name, (shares, low, high) in found.items():
        style: Style = styles[name] | {"markevery": 10}
        panel.plot(THRESHOLDS, shares, **style, drawstyle="steps-post")
        if low is not None and high is not None:
            panel.fill_between(THRESHOLDS, low, high, step="post", color=styles[name]["color"], alpha=0.16, linewidth=0)
    panel.set(xlabel="Normalised score τ", ylabel="Share of runs with a score above τ", ylim=(-0.03, 1.03))
    add_legend(figure, {name: styles[name] for name in found})
    return figure


def _draw_trust_region(row: Sequence[Axes], cell: Cell, style: Style) -> None:
    runs = [run for run in cell.scored if run.trust_region]
    spans = {key: np.array([getattr(run.trust_region, key) for run in runs], float) for key in ("radius", "ratio")}
    counts = {key: np.sum([getattr(run.trust_region, key) for run in runs], axis=0) for key in TESTED}
    steps, trials = (np.arange(TRUST_BINS) + 0.5) * runs[0].steps / TRUST_BINS, np.sum([*counts.values()], axis=0)
    style = style | {"markevery": 8, "linewidth": 1.1, "markersize": 3}
    for panel, values in zip(row, spans.values(), strict=False):
        known = np.isfinite(values).any(axis=0)
        x, values = steps[known], values[:, known]
        panel.plot(x, np.nanmedian(values, axis=0), **style)
        if len(runs) > 1 and x.size:
            low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
            panel.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)
    known = np.flatnonzero(trials)
    weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(len(known))] * 2) / SMOOTHING) ** 2)
    for panel, verdict in zip(row[2:], ("rejected", "forced"), strict=True):
        panel.plot(steps[known], weights @ counts[verdict][known] / (weights @ trials[known]), **style)


@styled()
def trust_region_figure(summary: Summary) -> Figure | None:
    """A row for each environment: the radius, the ratio, and the shares of trials that were rejected and forced."""
    cells = [cell for cell in summary.cells if any(run.trust_region for run in cell.scored)]
    if not cells:
        return None
    envs, styles = list(dict.fromkeys(cell.env for cell in cells)), looks(summary.variants)
    titles = ["Radius (KL)", "Ratio", "Trials rejected", "Trials forced"]
    figure, axes = panels(titles + [""] * 4 * (len(envs) - 1), 1.7 if len(envs) > 1 else 2.1, columns=4)
    for i, env in enumerate(envs):
        radius, ratio, rejected, forced = row = axes[4 * i : 4 * i + 4]
        for cell in (cell for cell in cells if cell.env == env):
            _draw_trust_region(row, cell, styles[cell.variant])
        radius.set(yscale="log", ylabel=wrapped(env, 22))
        low, high = radius.get_ylim()
        low, high = min(low, high / 3), max(high, low * 1.5)
        radius.set_ylim(low, high)
        radius.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        radius.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        radius.yaxis.set_minor_locator(NullLocator())
        ratio.axhline(0, color="#555555", linewidth=0.8, linestyle=":")
        top = max(rejected.dataLim.y1, forced.dataLim.y1, 0.1)
        for panel in (rejected, forced):
            panel.set_ylim(-0.04 * top, 1.08 * top)
            panel.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for panel in row:
            label_x(panel, "steps")
            panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
            if i < len(envs) - 1:
                panel.set_xlabel("")
    add_legend(figure, {cell.variant: styles[cell.variant] for cell in cells})
    return figure


FIGURES: dict[str, Callable[[Summary], Figure | None]] = {
    "curves_steps": learning_figure,
    "curves_seconds": partial(learning_figure, axis="seconds"),
    "curves_success": success_figure,
    "scores": scores_figure,
    "iqm": iqm_figure,
    "improvement": improvement_figure,
    "profiles": profile_figure,
    "trust_region": trust_region_figure,
}
