"""What the figures share: style, panels, legends and learning curves. pyplot and its global state are not used."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from stro.errors import InputError
from stro.files import replacing
from stro.studies.report.curves import Axis, Curve, common_band

# Okabe and Ito's colours. Each series also has its own marker and dashes, so that none depends on colour.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
MARKERS = "os^DvPX*"
DASHES = ("-", (0, (5, 1.5)), (0, (4, 1.2, 1, 1.2)), (0, (1.5, 1.2)), (0, (8, 1.5)))
FORMATS = (".png", ".pdf", ".svg")
AXIS_LABELS = {"steps": "Environment steps", "seconds": "Learning time (s)"}
EVALUATION_DOTS: dict[str, Any] = {"linestyle": "", "marker": "o", "markerfacecolor": "white", "markersize": 4.5}
STYLE = {
    "text.parse_math": False,  # a name with $ signs stays text
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.handlelength": 3.2,
    "figure.constrained_layout.hspace": 0.06,
    "figure.constrained_layout.wspace": 0.04,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 170,
}


class Series(NamedTuple):
    """`pooled` runs make the mean and its band. Each of `loose` is only a thin line, and of `evaluations` dots."""

    pooled: Sequence[Curve]
    loose: Sequence[Curve] = ()
    evaluations: Sequence[Curve] = ()


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]):
        yield


def looks(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The keywords of `plot` for each name."""
    return {
        name: {
            "color": COLOURS[i % len(COLOURS)],
            "marker": MARKERS[i % len(MARKERS)],
            "linestyle": DASHES[i % len(DASHES)],
            "markevery": (0.04 + 0.05 * (i % 4), 0.2),
        }
        for i, name in enumerate(names)
    }


def wrapped(name: str, width: int = 30) -> str:
    return textwrap.fill(name, width, max_lines=3, placeholder="…")


def panels(titles: Sequence[str], height: float = 2.5, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = 2 if len(titles) == 4 and columns == 3 else min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    size = (5.2, height * 1.3) if len(titles) == 1 else (min(3.4 * columns, 9.6), height * rows)
    figure = Figure(size, layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(titles))]
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(wrapped(title))
    return figure, axes


def add_legend(figure: Figure, styles: Mapping[str, dict[str, Any]], title: str | None = None) -> None:
    """Below the panels, in a strip of its own."""
    if not styles:
        return
    labels = [wrapped(label, 44) for label in styles]
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.75 + 0.07 * longest))))
    columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))  # rows of even length
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.19 * (lines + bool(title)))
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, title=title)


def label_x(panel: Axes, axis: Axis) -> None:
    panel.set_xlabel(AXIS_LABELS[axis])
    panel.set_xlim(left=0)
    panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if axis == "steps":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def say_empty(panel: Axes, text: str) -> None:
    panel.text(0.5, 0.5, text, ha="center", va="center", transform=panel.transAxes, color="#555555")
    panel.set(xticks=[], yticks=[])


def _draw_series(panel: Axes, series: Series, axis: Axis, style: dict[str, Any]) -> None:
    thin = {"color": style["color"], "linewidth": 0.6, "alpha": 0.7}
    for curve in series.loose:
        panel.plot(getattr(curve, axis), curve.returns, **thin)
    for curve in series.evaluations:
        panel.plot(getattr(curve, axis), curve.returns, color=style["color"], **EVALUATION_DOTS, zorder=4)
    if not series.pooled:
        return
    x, values = common_band(series.pooled, axis)
    mean = values.mean(axis=0)
    if len(x) == 1:
        style = style | {"markevery": None}
    panel.plot(x, mean, **style, zorder=3)
    if len(values) > 1:
        panel.fill_between(x, values.min(axis=0), values.max(axis=0), color=style["color"], alpha=0.16, linewidth=0)
    for curve in series.pooled:
        own = getattr(curve, axis)
        if (beyond := own > (x[-1] if len(x) else 0)).any():
            panel.plot(own[beyond], curve.returns[beyond], **thin)


def _span(counts: Sequence[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)}–{max(counts)}"


def curves_figure(
    envs: Mapping[str, Mapping[str, Series]], styles: Mapping[str, dict[str, Any]], axis: Axis, quantity: str = "Return"
) -> Figure:
    """A panel for each environment. The legend's n is the number of runs in a mean, and a band is their range."""
    figure, axes = panels(list(envs))
    counts: dict[str, list[int]] = {}
    for panel, named in zip(axes, envs.values(), strict=True):
        drawn = [curve.returns for series in named.values() for curve in chain(*series)]
        if not drawn:
            say_empty(panel, "No episode has ended")
            continue
        for name, series in named.items():
            _draw_series(panel, series, axis, styles[name])
            counts.setdefault(name, []).append(len(series.pooled))
        low, high = np.concatenate(drawn).min(), np.concatenate(drawn).max()
        pad = 0.08 * (high - low) or 0.08 * abs(high) or 1
        panel.set(ylim=(low - pad, high + pad), ylabel=wrapped(f"{quantity} (last 100 episodes)", 34))
        label_x(panel, axis)
    legend = {f"{name} (n = {_span(counts[name])})": styles[name] for name in styles if name in counts}
    if any(series.evaluations for named in envs.values() for series in named.values()):
        legend["Evaluation, without noise"] = EVALUATION_DOTS | {"color": "#555555"}
    banded = any(max(each) > 1 for each in counts.values())
    add_legend(figure, legend, "Mean of n seeds, and their range" if banded else None)
    return figure


def figure_path(out: str | os.PathLike[str]) -> Path:
    path = Path(out)
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise InputError(f"Cannot draw to {path}. Name a file that ends in {', '.join(FORMATS)}.")
    return path


def save_figure(figure: Figure, *files: str | os.PathLike[str]) -> None:
    """Each file's suffix chooses its format."""
    with styled():
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)  # or each file would lay it out again
        for path in map(figure_path, files):
            with replacing(path) as file:
                figure.savefig(file, format=path.suffix[1:].lower())
