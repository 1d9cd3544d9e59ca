"""Scores across environments, after Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021).

A stratum holds one environment's scores along its last axis. Strata may differ in length, and each counts equally.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000
Strata = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """`low` and `high` are None where some stratum has a single seed, and so no spread to resample."""

    value: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


def interquartile_mean(strata: Strata) -> np.ndarray:
    """IQM = 2 ∫ Q(p) dp over [1/4, 3/4], where Q is the quantile function of the pooled scores."""
    scores = np.concatenate(strata, axis=-1)
    weights = np.concatenate([np.full(each.shape[-1], 1 / (len(strata) * each.shape[-1])) for each in strata])
    order = np.argsort(scores, axis=-1)
    inside = np.diff(np.cumsum(weights[order], axis=-1).clip(0.25, 0.75), prepend=0.25)
    return 2 * (inside * np.take_along_axis(scores, order, axis=-1)).sum(axis=-1)


def probability_of_improvement(strata: Strata) -> np.ndarray:
    """The mean over environments of P(X > Y) + P(X = Y) / 2. The strata alternate: X₁, Y₁, X₂, Y₂ and so on."""
    shares = []
    for x, y in zip(strata[::2], strata[1::2], strict=True):
        n, m = x.shape[-1], y.shape[-1]
        ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
        shares.append((ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m))
    return np.mean(shares, axis=0)


def performance_profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """F(τ), the mean over environments of the share of scores above τ. The thresholds make the first axis."""
    return np.mean([np.less.outer(thresholds, each).mean(axis=-1) for each in strata], axis=0)


def stratified_bootstrap(statistic: Callable[[Strata], np.ndarray], strata: Strata) -> Estimate:
    """With its 95% percentile interval, from resampling the seeds within each stratum. It repeats exactly."""
    if min(map(len, strata)) < 2:
        return Estimate(statistic(strata), None, None)
    result = stats.bootstrap(
        strata,
        lambda *resampled, axis: statistic(resampled),
        n_resamples=RESAMPLES,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(statistic(strata), *result.confidence_interval)
