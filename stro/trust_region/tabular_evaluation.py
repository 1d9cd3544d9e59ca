"""Exact evaluation of a tabular policy: two linear systems in I − γ P_π."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lgmres, splu

from .tabular_model import FiniteMDP

RESIDUAL = 1e-14  # relative, where a system is solved by iteration
CYCLE = 30  # Krylov vectors between restarts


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
    are quick. So Krylov goes first, for as long as the last LU took, and the LU takes over if that was not enough.
    """

    def __init__(self, mdp: FiniteMDP, gamma: float, source: np.ndarray) -> None:
        self._mdp, self._gamma, self._source = mdp, gamma, source
        self._cycles = len(source) // 200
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
        values = _iterate(system, rewards, self._guesses[0], self._cycles)
        visitation = None if values is None else _iterate(system.T, self._source, self._guesses[1], self._cycles)
        if values is not None and visitation is not None:
            return values, visitation
        factors = splu(system.T)
        states = len(rewards)
        self._cycles = int(factors.nnz**2 / states / (10 * CYCLE * (system.nnz + CYCLE * states)))  # by their flops
        return factors.solve(rewards, trans="T"), factors.solve(self._source)


def _iterate(system: sparse.sparray, right: np.ndarray, guess: np.ndarray, cycles: int) -> np.ndarray | None:
    """None if so many cycles of LGMRES do not converge."""
    directions: list = []
    for _ in range(cycles):
        # The residual that rounding allows depends on the solution's size, which only emerges on the way.
        target = RESIDUAL * (np.linalg.norm(right) + np.linalg.norm(guess))
        guess, unconverged = lgmres(
            system, right, guess, rtol=0, atol=target, maxiter=1, inner_m=CYCLE, outer_v=directions
        )
        if not unconverged:
            return guess
    return None
