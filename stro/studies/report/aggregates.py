"""The statistics of a study across its environments."""

from functools import partial
from typing import NamedTuple

import numpy as np

from stro.studies.report.baselines import rivals
from stro.studies.report.statistics import (
    Estimate,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
    stratified_bootstrap,
)
from stro.studies.report.summary import Summary

THRESHOLDS = np.linspace(0, 1, 101)


class Pool(NamedTuple):
    """The normalised scores, by environment, of the variants that have some on each of `envs`."""

    envs: list[str]
    strata: dict[str, list[np.ndarray]]


class Improvement(NamedTuple):
    variant: str
    baseline: str
    envs: list[str]
    probability: Estimate


def _scores(summary: Summary) -> dict[str, dict[str, np.ndarray]]:
    scores: dict[str, dict[str, np.ndarray]] = {name: {} for name in summary.variants}
    for cell in summary.cells:
        if cell.scored:
            scores[cell.variant][cell.env] = cell.scores
    return scores


def score_range(summary: Summary, env: str) -> tuple[float, float]:
    """The returns that count as 0 and 1: the untrained policies' (or the worst score, if lower) and the best score."""
    runs = [run for cell in summary.of_env(env) for run in cell.scored]
    scores, starts = np.array([[run.score, run.first_return] for run in runs], float).T
    return float(min(starts.mean(), scores.min())), float(scores.max())


def pool(summary: Summary) -> Pool:
    """Means over different environments cannot be compared, so take the most that two variants share."""
    scores = _scores(summary)

    def covering(envs: list[str]) -> list[str]:
        return [name for name, own in scores.items() if envs and own.keys() >= set(envs)]

    envs = max(map(list, scores.values()), key=lambda envs: (len(covering(envs)) > 1, len(envs), len(covering(envs))))
    ranges = {env: score_range(summary, env) for env in envs}
    strata = {
        name: [(scores[name][env] - low) / (high - low or 1) for env, (low, high) in ranges.items()]
        for name in covering(envs)
    }
    return Pool(envs, strata)


def interquartile_means(summary: Summary) -> dict[str, Estimate]:
    return {name: stratified_bootstrap(interquartile_mean, strata) for name, strata in pool(summary).strata.items()}


def profiles(summary: Summary) -> dict[str, Estimate]:
    profile = partial(performance_profile, thresholds=THRESHOLDS)
    return {name: stratified_bootstrap(profile, strata) for name, strata in pool(summary).strata.items()}


def improvements(summary: Summary) -> list[Improvement]:
    """Each other variant against each rival, on the environments where both have scores."""
    scores, baselines, found = _scores(summary), summary.baselines, []
    theirs = {name: {env: cell.scores for env, cell in best.items()} for name, best in rivals(summary).items()}
    for name in (name for name in scores if name not in baselines):
        for baseline, against in theirs.items():
            if envs := [env for env in scores[name] if env in against]:
                strata = [side[env] for env in envs for side in (scores[name], against)]
                found.append(
                    Improvement(name, baseline, envs, stratified_bootstrap(probability_of_improvement, strata))
                )
    return found
