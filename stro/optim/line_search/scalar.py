"""The search itself: it minimises a noisy function of one number and knows nothing of models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from .criteria import decrease_probability, expected_improvement, wolfe_probability
from .posterior import Posterior

ACCEPT_PROBABILITY = 0.3
MAX_EVALUATIONS = 7
GROWTH = 1.3
RETREAT = 0.1
CLEARLY_WORSE = 5.0  # standard deviations of a value
HUGE = 1e100  # a scaled observation past this counts as not finite: its square must not overflow


class SearchStatus(StrEnum):
    WOLFE = "wolfe"  # the step probably meets the strong Wolfe conditions
    BOUNDARY = "boundary"  # the function still falls at the largest step allowed
    STATIONARY = "stationary"  # the lowest point seen is flat, with next to no noise
    UPHILL = "uphill"  # the direction seems to rise after all, so the step is tiny
    EXHAUSTED = "exhausted"  # no step passed; this is the lowest seen
    FAILED = "failed"  # the best step found was clearly worse than none, or no step gave finite numbers: it is 0


@dataclass(frozen=True)
class SearchResult:
    """`step` is 0 or exactly a step that was evaluated, not always the last; `value` and `slope` were seen there."""

    step: float
    value: float
    slope: float
    status: SearchStatus
    trials: tuple[float, ...]

    @property
    def evaluations(self) -> int:
        return len(self.trials)


@dataclass(frozen=True)
class StepMemory:
    """The initial step of the next search, and the running average of steps that keeps it from running away.

    The authors start each search at 1.3 times the last step. So do the first 30 searches here; later ones move
    only part of the way there, on a log scale, or single noisy batches would toss the step about for ever.
    """

    initial_step: float
    average: float
    searches: int = 0

    def after(self, result: SearchResult) -> "StepMemory":
        average = 0.95 * self.average + 0.05 * result.step
        target = GROWTH * result.step
        if result.status is SearchStatus.FAILED:
            target = max(RETREAT * min(result.trials), RETREAT**MAX_EVALUATIONS * result.trials[0])
        elif not 0.01 * average <= target <= 100 * average:
            target = average
        weight = min(max(30 / (self.searches + 1), 0.02), 1.0)
        step = self.initial_step ** (1 - weight) * target**weight
        return StepMemory(step, step if result.status is SearchStatus.FAILED else average, self.searches + 1)


def search(
    evaluate: Callable[[float], tuple[float, float]],
    *,
    value: float,
    slope: float,
    value_sd: float,
    slope_sd: float,
    initial_step: float,
    max_step: float = math.inf,
    peak_value_sd: float = 0.0,
) -> SearchResult:
    """Find a step in (0, max_step] that lowers f, from at most seven noisy calls of `evaluate(step) -> (f, f')`.

    `value` and `slope` < 0 are what was observed at step 0. `value_sd` and `slope_sd` are the standard deviations
    of one observation's noise (standard errors, for a batch mean), and may be 0. To maximise, negate f and f'.

    A step seen more than five deviations above `value` is never returned. Small batches often understate their
    noise, so pass the largest `value_sd` of earlier searches as `peak_value_sd`: the larger one sets that limit.
    """
    if not (math.isfinite(value) and -math.inf < slope < 0):
        raise ValueError(f"a search needs a finite value and a negative slope at step 0, not {value} and {slope}")
    if not (0 <= value_sd < math.inf and 0 <= slope_sd < math.inf):
        raise ValueError(f"value_sd and slope_sd must be finite and not negative, not {value_sd} and {slope_sd}")
    if not (0 < initial_step < math.inf and max_step > 0):
        raise ValueError(
            f"initial_step must be finite, and it and max_step positive, not {initial_step} and {max_step}"
        )

    # Scaled so that t = step / unit starts at 1, f(0) = 0 and f'(0) = −1.
    value, slope, initial_step, max_step = map(float, (value, slope, initial_step, max_step))
    unit = min(initial_step, max_step)
    observations = [(0.0, 0.0, -1.0)]
    seen = {0.0: (0.0, value, slope)}
    trials: list[float] = []
    t, reach, uphill = 1.0, 1.0, False
    posterior = None

    def result(t: float, status: SearchStatus) -> SearchResult:
        # Far from its unit scale the process smooths real rises away, so the raw value has the last word.
        if t == 0 or seen[t][1] > value + CLEARLY_WORSE * max(value_sd, peak_value_sd):
            t, status = 0.0, SearchStatus.FAILED
        return SearchResult(*seen[t], status, tuple(trials))

    while len(trials) < MAX_EVALUATIONS:
        step = max_step if t >= max_step / unit else min(t * unit, max_step)
        trials.append(step)
        new_value, new_slope = map(float, evaluate(step))
        y, dy = (new_value - value) / unit / -slope, new_slope / -slope
        if not (abs(y) < HUGE and abs(dy) < HUGE):
            if posterior is None:
                unit *= RETREAT
            else:
                below = max(knot for knot in posterior.knots if knot < t)
                t = below + RETREAT * (t - below)
                reach = t - below
            continue
        seen[t] = (step, new_value, new_slope)
        if uphill:
            return result(t, SearchStatus.UPHILL)

        observations.append((t, y, dy))
        value_var, slope_var = (min(float(sd) / -slope, HUGE) ** 2 for sd in (value_sd / unit, slope_sd))
        posterior = Posterior(observations, value_var, slope_var)
        if _passes(posterior, t):
            return result(t, SearchStatus.WOLFE)
        if len(trials) == MAX_EVALUATIONS:
            break
        minima = posterior.minima()
        uphill = posterior.slopes[0] > 0 and not (minima and minima[0] < posterior.knots[1])
        if settled := _settled(posterior, max_step / unit, uphill):
            return result(*settled)
        if uphill:
            t = 0.01 * posterior.knots[1]
            continue
        farther = min(posterior.knots[-1] + reach, max_step / unit)
        candidates = [*minima, farther] if farther > posterior.knots[-1] else minima
        if not candidates:
            break
        t = max(candidates, key=partial(_promise, posterior))
        if t == farther:
            reach *= 2

    lowest = min(zip(posterior.values[1:], posterior.knots[1:], strict=True))[1] if posterior else 0.0
    return result(lowest, SearchStatus.EXHAUSTED)


def _passes(posterior: Posterior, t: float) -> bool:
    return wolfe_probability(t, *posterior.joint(t)) > ACCEPT_PROBABILITY


def _settled(posterior: Posterior, t_max: float, uphill: bool) -> tuple[float, SearchStatus] | None:
    """A point already evaluated that ends the search, given all that is now known."""
    ranked = sorted(zip(posterior.values, posterior.knots, posterior.slopes, strict=True))
    _, lowest, slope = ranked[0]
    if lowest > 0 and abs(slope) < 1e-5 and posterior.joint(lowest)[1][3][3] < 1e-4:
        return lowest, SearchStatus.STATIONARY
    if uphill:
        return None
    for _, t, _ in ranked:
        if t > 0 and _passes(posterior, t):
            return t, SearchStatus.WOLFE
    # The curvature condition asks for a longer step, which the bound forbids.
    if lowest >= t_max and slope < 0 and decrease_probability(lowest, *posterior.joint(lowest)) > ACCEPT_PROBABILITY:
        return lowest, SearchStatus.BOUNDARY
    return None


def _promise(posterior: Posterior, t: float) -> float:
    mean, covariance = posterior.joint(t)
    improvement = expected_improvement(min(posterior.values), mean[2], covariance[2][2])
    return improvement * wolfe_probability(t, mean, covariance)
