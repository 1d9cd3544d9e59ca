"""Learning curves: one run's, and the mean of several on a common axis."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from stro.runs.logs import Episodes
from stro.runs.reporting import SCORE_WINDOW

POINTS = 200
Axis = Literal["steps", "seconds"]


class Curve(NamedTuple):
    """The mean return of the last 100 episodes, from the end of the first episode on. Its last point is the score."""

    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


class Band(NamedTuple):
    x: np.ndarray
    values: np.ndarray  # (runs, len(x))


def even_steps(total: float) -> np.ndarray:
    return np.linspace(0, total, POINTS + 1)[1:]


def learning_curve(episodes: Episodes, steps: float = 0, seconds: float = 0) -> Curve:
    """At 200 even steps. The run is known to have lasted `steps` and `seconds`, or to its last episode if later."""
    known_steps, known_seconds = np.r_[0, episodes.steps], np.r_[0, episodes.seconds]
    if steps > known_steps[-1]:
        known_steps, known_seconds = np.r_[known_steps, steps], np.r_[known_seconds, seconds]
    grid = even_steps(known_steps[-1])
    ended = np.searchsorted(episodes.steps, grid, side="right")
    grid, ended = grid[ended > 0], ended[ended > 0]
    returns = np.array([episodes.returns[max(end - SCORE_WINDOW, 0) : end].mean() for end in ended])
    return Curve(grid, np.interp(grid, known_steps, np.maximum.accumulate(known_seconds)), returns)


def common_band(curves: Sequence[Curve], axis: Axis) -> Band:
    """The curves over the range that all of them cover, which may be empty. Nothing is extrapolated."""
    xs = [getattr(curve, axis) for curve in curves]
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    grid = np.linspace(start, end, POINTS if start < end else int(start == end))
    return Band(grid, np.array([np.interp(grid, x, curve.returns) for x, curve in zip(xs, curves, strict=True)]))


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """It ends at the mean score: a run that stopped before the others keeps its last value."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[steps >= max(curve.steps[0] for curve in curves)]
    parts = [[np.interp(steps, curve.steps, part) for part in (curve.seconds, curve.returns)] for curve in curves]
    return Curve(steps, *np.mean(parts, axis=0))


def first_reach(curve: Curve, target: float) -> tuple[float, float]:
    """The steps and seconds at which the curve first reaches `target`, or infinity for never."""
    reached = np.flatnonzero((curve.returns >= target) | np.isclose(curve.returns, target, rtol=1e-12, atol=0))
    if not reached.size:
        return np.inf, np.inf
    ends = slice(max(reached[0] - 1, 0), reached[0] + 1)
    steps, seconds = (float(np.interp(target, curve.returns[ends], x[ends])) for x in (curve.steps, curve.seconds))
    return steps, seconds


def mean_margin(values: np.ndarray) -> np.ndarray:
    """Half the width of Student's 95% interval for the mean over axis 0: t(0.975, n - 1) · s / √n, for n ≥ 2."""
    from scipy.special import stdtrit  # a single run's plot does without SciPy

    count = len(values)
    return stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(count)
