"""Exact evaluation of a tabular policy: two linear systems in I − γ P_π."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, lgmres, splu

from .model import FiniteMDP

Solve = Callable[[np.ndarray], np.ndarray]  # r ↦ (I − γ P_π)⁻¹ r

RESIDUAL = 1e-14  # relative, where a system is solved by iteration
CYCLE = 30  # Krylov vectors between restarts
SWEEPS = 8  # of value iteration behind each vector: they are cheaper than keeping it orthogonal
MOST_REFINEMENTS = 40
EPSILON = np.finfo(float).eps


@dataclass(frozen=True)
class Evaluation:
    policy: np.ndarray  # π (S, A)
    values: np.ndarray  # V (S,)
    advantages: np.ndarray  # A = Q − V (S, A)
    visitation: np.ndarray  # ρ (S,), discounted and unnormalised
    value_error: float  # a bound on the numerical error of V
    noise: np.ndarray  # (S, A): differences in A below this cannot be told from ties
    solve: Solve
    is_refined: bool = False
    is_accurate: bool = False  # refinement reached the rounding of single steps


class PolicyEvaluator:
    """Solves (I − γ P_π) V = r_π and (I − γ P_π)ᵀ ρ = `source`.

    A sparse LU is quick on grids and chains, where Krylov methods crawl; on well-mixed graphs it fills in and they
    are quick. So Krylov goes first, for about as long as an LU would take, and then the LU takes over.
    """

    def __init__(self, mdp: FiniteMDP, gamma: float, source: np.ndarray) -> None:
        self._mdp, self._gamma, self._source = mdp, gamma, source
        self._cycles = len(source) // 1000
        self._factorised = False
        self._guesses = (np.zeros_like(source), source)

    def __call__(self, policy: np.ndarray) -> Evaluation:
        mdp, (states, actions) = self._mdp, policy.shape
        pairs = np.flatnonzero(policy)
        choice = sparse.csr_array((policy.ravel()[pairs], (pairs // actions, pairs)), shape=(states, policy.size))
        system = sparse.eye_array(states, format="csr") - self._gamma * (choice @ mdp.transitions)
        rewards = (policy * mdp.rewards).sum(axis=1)
        values, visitation, solve = self._solve(system, rewards)
        self._guesses = values, visitation
        error = (abs(system @ values - rewards).max() + EPSILON * abs(values).max()) / (1 - self._gamma)
        action_values = mdp.rewards + self._gamma * (mdp.transitions @ values).reshape(policy.shape)
        visitation = np.maximum(visitation, self._source)  # true before rounding, and it keeps ρ positive
        noise = np.broadcast_to(2 * error, policy.shape)
        return Evaluation(policy, values, action_values - values[:, None], visitation, error, noise, solve)

    def refined(self, rough: Evaluation) -> Evaluation:
        """The advantages to the rounding of each state's own terms, by iterative refinement.

        V grows as 1/(1 − γ), and its error as the square of that, while A stays the size of one reward. So A is summed
        from differences of V, and corrections to V are kept apart from it, where their digits survive.
        """
        mdp, policy, correction = self._mdp, rough.policy, np.zeros_like(rough.values)
        base, terms = self._change(rough.values)
        base, terms = base + mdp.rewards, terms + abs(mdp.rewards)
        advantages, last = base, np.inf
        for _ in range(MOST_REFINEMENTS):
            step = rough.solve((policy * advantages).sum(axis=1))
            correction += step
            change, more_terms = self._change(correction)
            advantages, moved = base + change, abs(base + change - advantages)
            scale = terms + more_terms
            if (moved <= 1e-13 * scale).all() or not abs(step).max() < last / 2:
                break
            last = abs(step).max()
        values = rough.values + correction
        noise, slips = 2 * moved + 8 * EPSILON * scale, EPSILON * (policy * scale).sum(axis=1)
        rounding = EPSILON * abs(values).max() + slips.max() / (1 - self._gamma)
        gaps = advantages.max(axis=1, keepdims=True) - advantages
        if ((policy > 0) & (gaps > noise) & (gaps < 10 * rounding)).any():
            noise += self._drift(rough.solve, slips)
        error = float(abs(step).max() + rounding)
        accurate = abs(step).max() <= 1e-9 * abs(values).max() + 10 * rounding
        return replace(
            rough,
            values=values,
            advantages=advantages,
            value_error=error,
            noise=noise,
            is_refined=True,
            is_accurate=accurate,
        )

    def _drift(self, solve: Solve, slips: np.ndarray) -> np.ndarray:
        """How far errors of these sizes in each state's equation move the advantages, by random trials.

        Between states that never meet they add up over the whole horizon. Elsewhere they mostly cancel.
        """
        trials = slips * np.random.default_rng(0).standard_normal((4, len(slips)))
        return 4 * np.max([abs(self._change(solve(trial))[0]) for trial in trials], axis=0)

    def _change(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """γ·E V(s′) − V(s) for each state and action, and the total size of the terms that it is summed from."""
        mdp, matrix = self._mdp, self._mdp.transitions
        pairs = np.repeat(np.arange(mdp.rewards.size), np.diff(matrix.indptr))
        moves = self._gamma * matrix.data * (values[matrix.indices] - values[pairs // mdp.rewards.shape[1]])
        loss = (1 - self._gamma + self._gamma * mdp.ending) * values[:, None]
        total, size = (np.bincount(pairs, each, loss.size).reshape(loss.shape) for each in (moves, abs(moves)))
        return total - loss, size + abs(loss)

    def _solve(self, system: sparse.csr_array, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray, Solve]:
        solution = self._iterate_both(system, rewards)
        if solution is None and not self._factorised:
            self._cycles = _cycles_worth(_factorisation_flops(system), system)
            solution = self._iterate_both(system, rewards)
        if solution is not None:
            return *solution, partial(self._solve_again, system)
        factors = splu(system.T)
        self._cycles, self._factorised = _cycles_worth(factors.nnz**2 / len(rewards), system), True
        solve = partial(factors.solve, trans="T")
        return solve(rewards), factors.solve(self._source), solve

    def _solve_again(self, system: sparse.csr_array, right: np.ndarray) -> np.ndarray:
        solution = _iterate(system, right, np.zeros_like(right), 3 * self._cycles)
        return splu(system.T).solve(right, trans="T") if solution is None else solution

    def _iterate_both(self, system: sparse.csr_array, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        values = _iterate(system, rewards, self._guesses[0], self._cycles)
        visitation = None if values is None else _iterate(system.T, self._source, self._guesses[1], self._cycles)
        return None if values is None or visitation is None else (values, visitation)


def _cycles_worth(flops: float, system: sparse.csr_array) -> int:
    return int(flops / (10 * CYCLE * (SWEEPS * system.nnz + CYCLE * system.shape[0])))


def _factorisation_flops(system: sparse.csr_array) -> float:
    """A rough estimate: the cost of banded elimination within each set of states that can reach one another."""
    _, component = connected_components(system, connection="strong")
    rows, columns = system.nonzero()
    inside = component[rows] == component[columns]
    rows, columns = rows[inside], columns[inside]
    links = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=system.shape)
    position = np.argsort(reverse_cuthill_mckee(links))
    widths = np.zeros(len(position))
    np.maximum.at(widths, np.maximum(position[rows], position[columns]), abs(position[rows] - position[columns]))
    return float(widths @ widths)


def _iterate(system: sparse.sparray, right: np.ndarray, guess: np.ndarray, cycles: int) -> np.ndarray | None:
    """None if so many cycles of LGMRES do not converge."""

    def sweep(residual: np.ndarray) -> np.ndarray:
        x = residual.copy()
        for _ in range(SWEEPS - 1):
            x += residual - system @ x
        return x

    options = {"M": LinearOperator(system.shape, sweep, dtype=float), "inner_m": CYCLE, "outer_v": []}
    for _ in range(cycles):
        # The residual that rounding allows depends on the solution's size, which only emerges on the way.
        target = RESIDUAL * (np.linalg.norm(right) + np.linalg.norm(guess))
        guess, _ = lgmres(system, right, guess, rtol=0, atol=target, maxiter=1, **options)
        if np.linalg.norm(system @ guess - right) <= target:
            return guess
    return None
