"""One iteration of STRO. The numbers are those of the list in docs/algorithm.md."""

import math
from dataclasses import dataclass, replace

from stro.agent.collection.batch import Batch
from stro.agent.solver import Solver, Trial
from stro.agent.surrogates.protocol import Incumbent, Surrogate
from stro.agent.update import Update, Verdict
from stro.settings.schemas import StroSettings
from stro.trust_region.ratio import gain_ratio


@dataclass(frozen=True)
class Rejected:
    actual: float
    point: Incumbent  # what accepting it would have made the incumbent


@dataclass(frozen=True)
class State:
    mu: float
    incumbent: Incumbent
    trial: Trial
    best: Rejected | None = None  # of the present streak of rejections


def iterate(
    state: State, rollout: Batch, progress: float, surrogate: Surrogate, solver: Solver, settings: StroSettings
) -> tuple[State, Update]:
    """1. The trial has played `rollout`. Returns the next state, and the record of that trial."""
    incumbent, trial, best, mu = state.incumbent, state.trial, None, state.mu
    rule, record = settings.radius_rule, trial.record

    if trial.is_step:
        # 2. Ratio.
        seen = surrogate.seen_by(incumbent.weights, rollout)
        gain = surrogate.measure(seen, incumbent)
        actual, predicted = -math.inf if trial.broke else gain.actual, record.predicted * gain.steps
        ratio = gain_ratio(actual, predicted, gain.sigma * settings.use_sigma)
        record = replace(
            record, predicted=predicted, actual=actual, sigma=gain.sigma, ratio=ratio, estimator=gain.estimator
        )
        # 3. Verdict.
        tried = Incumbent(trial.weights, (rollout,))
        if rule.accepts(ratio) or (not settings.ratio_test and math.isfinite(ratio)):
            incumbent, record.verdict = tried, Verdict.ACCEPTED.value
        else:
            incumbent, record.verdict = replace(incumbent, batches=(*incumbent.batches, seen)), Verdict.REJECTED.value
            better = math.isfinite(actual) and (state.best is None or actual > state.best.actual)
            best = Rejected(actual, tried) if better else state.best
        # 4. Forced acceptance.
        if len(incumbent.batches) > settings.max_rejections:
            if settings.forced_acceptance and best:
                incumbent, best, record.verdict = best.point, None, Verdict.FORCED.value
            else:
                incumbent = replace(incumbent, batches=(incumbent.batches[0], *incumbent.batches[2:]))
        # 5. Adapt.
        mu = rule.next_mu(mu, ratio)
    else:
        # No step was on trial, so the incumbent itself has played.
        weights = solver.initialised(incumbent.weights, rollout)
        incumbent = Incumbent(
            weights, (rollout if weights is incumbent.weights else surrogate.seen_by(weights, rollout),)
        )

    # 6. Learn.
    start, drift = solver.restandardised(incumbent)
    surrogate.learn(rollout, start)
    # 7. Subproblem.
    model = surrogate.at(incumbent, progress)
    step, weights = solver.solve(model, start, lambda norm: rule.radius(mu, progress, norm))
    moved = surrogate.after(step, model, weights)
    planned = Update.of_step(step, mu=rule.annealed(mu, progress), samples=len(model), drift=drift)
    return State(mu, incumbent, Trial(moved if step.inner_steps else incumbent.weights, planned), best), record
