"""STRO without sampling, for a known finite MDP (Zhao, Li and Wen, arXiv 1911.11640). The constants are ours."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stro.trust_region.ratio import RadiusRule, gain_ratio

from .evaluation import Evaluation, PolicyEvaluator
from .model import FiniteMDP, from_arrays, from_env

RULE = RadiusRule(accept_ratio=0.01, expand_ratio=0.1, expand=4.0, ease=1.0, shrink=0.25, mu_min=1e-100, mu_max=1e100)
FIRST_RADIUS = 0.1  # as a mean total variation
START_FLOOR = 1e-4  # of a uniform start


@dataclass(frozen=True)
class TabularStep:
    radius: float
    predicted: float
    actual: float
    ratio: float
    accepted: bool


@dataclass(frozen=True)
class TabularResult:
    policy: np.ndarray  # π[s, a]
    values: np.ndarray  # V[s] under that policy
    objective: float  # the expected discounted return from `start`
    objectives: np.ndarray  # the same at the start of each iteration; the last finds nothing to improve
    error_bound: float  # no policy is better by more than this, from any state
    converged: bool
    steps: list[TabularStep]


def solve_tabular(
    P: Any,
    R: ArrayLike | None = None,
    start: ArrayLike | None = None,
    gamma: float = 0.99,
    *,
    max_iterations: int = 10_000,
) -> TabularResult:
    """An optimal policy for transitions P[s, a, s'], rewards R[s, a] and the start distribution start[s].

    P may be sparse: of that shape, of shape (S·A, S) with rows s·A + a, or a list of one (S, S) matrix per action.
    It may also be a Gymnasium toy-text environment, which brings its own rewards and start distribution.
    """
    if not 0 <= gamma < 1:
        raise ValueError(f"gamma must be at least 0 and below 1, not {gamma}")
    if gamma > 1 - 1e-15:
        raise ValueError(f"gamma must be at most 1 - 1e-15, or rounding hides the discount; got {gamma}")
    if max_iterations < 1:
        raise ValueError(f"max_iterations must be at least 1, not {max_iterations}")
    if hasattr(P, "unwrapped") or hasattr(P, "P"):
        if R is not None:
            raise ValueError("an environment brings its own rewards: call solve_tabular(env, gamma=...)")
        mdp = from_env(getattr(P, "unwrapped", P), start)
    elif R is None or start is None:
        raise ValueError("pass P, R and start, or an environment such as gymnasium.make('FrozenLake-v1')")
    else:
        mdp = from_arrays(P, R, start)
    result = _ascend(mdp, float(gamma), max_iterations)
    if not result.converged:
        cause = (
            f"max_iterations={max_iterations}" if len(result.objectives) == max_iterations else "the limit of rounding"
        )
        message = f"stopped at {cause}, up to {result.error_bound:.3g} short of the optimum"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def solve_subproblem(
    policy: np.ndarray, gaps: np.ndarray, visitation: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """The π′ that maximises Σ_s ρ(s) Σ_a π′(a|s) A(s, a) subject to Σ_s ρ(s) TV(π, π′)(s) ≤ δ, and what it moves.

    `gaps` (S, A) is max_b A(s, b) − A(s, a). Moving probability from a to the best action costs ρ(s) of the radius
    per unit and earns ρ(s) times the gap: a fractional knapsack, filled from the largest gap down. The second array
    (S, A) is the probability taken from each action.
    """
    items = np.flatnonzero((gaps > 0) & (policy > 0))
    items = items[np.argsort(-gaps.ravel()[items])]
    whole = np.searchsorted(np.cumsum(costs := (visitation[:, None] * policy).ravel()[items]), radius, side="right")
    shares = np.zeros(policy.size)
    shares[items[:whole]] = 1.0
    if whole < len(items):
        shares[items[whole]] = np.clip((radius - costs[:whole].sum()) / costs[whole], 0, 1)
    moved = shares.reshape(policy.shape) * policy
    trial = policy - moved
    trial[np.arange(len(policy)), gaps.argmin(axis=1)] += moved.sum(axis=1)
    return trial / trial.sum(axis=1, keepdims=True), moved


def _gaps(evaluation: Evaluation) -> np.ndarray:
    """max_b A(s, b) − A(s, a), but 0 for ties, which rounding would otherwise reshuffle for ever."""
    advantages, noise = evaluation.advantages, evaluation.noise
    best = np.arange(len(advantages)), advantages.argmax(axis=1)
    gaps = advantages[best][:, None] - advantages
    return np.where(gaps > noise + noise[best][:, None], gaps, 0.0)


def _ascend(mdp: FiniteMDP, gamma: float, max_iterations: int) -> TabularResult:
    states, actions = mdp.rewards.shape
    # In units of the largest reward, norms neither overflow nor underflow.
    unit = abs(mdp.rewards).max() or 1.0
    # The method needs every state visited, or it could stop without having seen a better route. Each step raises
    # the value of every state, so the return from the true start never falls either.
    source = np.maximum(mdp.start, START_FLOOR / states)
    evaluate = PolicyEvaluator(replace(mdp, rewards=mdp.rewards / unit), gamma, source)
    incumbent = evaluate(np.full((states, actions), 1 / actions))
    objectives, steps, mu = [], [], 0.0
    while True:
        if not incumbent.is_refined and not _gaps(incumbent)[incumbent.policy > 0].any():
            incumbent = evaluate.refined(incumbent)
        policy, advantages, visitation = incumbent.policy, incumbent.advantages, incumbent.visitation
        objectives.append(float(unit * (mdp.start @ incumbent.values)))
        gaps = _gaps(incumbent)
        settled = not gaps[policy > 0].any()
        if settled or len(objectives) >= max_iterations:
            break

        gradient_norm = float(np.linalg.norm(visitation[:, None] * advantages))
        mu = mu or FIRST_RADIUS * visitation.sum() / gradient_norm
        radius = mu * gradient_norm
        trial_policy, moved = solve_subproblem(policy, gaps, visitation, radius)
        trial = evaluate(trial_policy)
        # By the performance-difference identity, which keeps its digits where η(π′) − η(π) would cancel.
        gains = unit * (moved * gaps).sum(axis=1)
        predicted, actual = float(visitation @ gains), float(trial.visitation @ gains)
        ratio = gain_ratio(actual, predicted)
        steps.append(TabularStep(radius, predicted, actual, ratio, RULE.accepts(ratio)))
        if RULE.accepts(ratio):
            incumbent = trial
        else:  # shrink from the radius that was used, or the same trial would come back
            mu = visitation @ moved.sum(axis=1) / gradient_norm
        mu = RULE.next_mu(mu, ratio)

    error_bound = float(unit * (max(advantages.max(), 0.0) / (1 - gamma) + incumbent.value_error))
    converged = bool(settled and incumbent.is_accurate)
    values = unit * incumbent.values
    return TabularResult(policy, values, objectives[-1], np.array(objectives), error_bound, converged, steps)
