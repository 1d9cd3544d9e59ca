"""Exact evaluation of a tabular policy: two linear systems in I − γ P_π."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, lgmres, splu

from .model import FiniteMDP

RESIDUAL = 1e-14  # relative, where a system is solved by iteration
CYCLE = 30  # Krylov vectors between restarts
SWEEPS = 8  # of value iteration behind each vector: they are cheaper than keeping it orthogonal


@dataclass(frozen=True)
class Evaluation:
    policy: np.ndarray  # π (S, A)
    values: np.ndarray  # V (S,)
    advantages: np.ndarray  # A = Q − V (S, A)
    visitation: np.ndarray  # ρ (S,), discounted and unnormalised
    value_error: float  # a bound on the numerical error of V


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
        values, visitation = self._guesses = self._solve(system, rewards)
        residual = abs(system @ values - rewards).max() + np.finfo(float).eps * abs(values).max()
        action_values = mdp.rewards + self._gamma * (mdp.transitions @ values).reshape(policy.shape)
        visitation = np.maximum(visitation, self._source)  # true before rounding, and it keeps ρ positive
        return Evaluation(policy, values, action_values - values[:, None], visitation, residual / (1 - self._gamma))

    def _solve(self, system: sparse.csr_array, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        solution = self._iterate_both(system, rewards)
        if solution is None and not self._factorised:
            self._cycles = _cycles_worth(_factorisation_flops(system), system)
            solution = self._iterate_both(system, rewards)
        if solution is not None:
            return solution
        factors = splu(system.T)
        self._cycles, self._factorised = _cycles_worth(factors.nnz**2 / len(rewards), system), True
        return factors.solve(rewards, trans="T"), factors.solve(self._source)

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
