"""A finite MDP in one checked form, from arrays, sparse matrices or a toy-text environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

SUM_TOLERANCE = 1e-5  # wide enough for probabilities held in float32


@dataclass(frozen=True)
class FiniteMDP:
    """Row s·A + a of `transitions` (S·A, S) is P[s, a]. With `ending` it sums to 1, but for rounding."""

    transitions: sparse.csr_array
    rewards: np.ndarray  # (S, A)
    start: np.ndarray  # (S,)
    ending: np.ndarray  # (S, A), the chance that the episode ends


def from_arrays(transitions: Any, rewards: ArrayLike, start: ArrayLike) -> FiniteMDP:
    rewards = _rewards(rewards)
    states, actions = rewards.shape
    matrix = _distributions(_stacked(transitions, states, actions), actions)
    return FiniteMDP(matrix, rewards, _start(start, states), np.zeros_like(rewards))


def from_env(env: Any, start: ArrayLike | None) -> FiniteMDP:
    """Reads `P[s][a]`, a list of (probability, next state, reward, terminated), and `initial_state_distrib`."""
    name, table = type(env).__name__, getattr(env, "P", None)
    if table is None:
        raise ValueError(f"{name} has no transition table `P`, as FrozenLake, Taxi and CliffWalking do")
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's table `P` leaves out the fickle passenger, so the answer would be for another task")
    if start is None and (start := getattr(env, "initial_state_distrib", None)) is None:
        raise ValueError(f"{name} has no `initial_state_distrib`: pass start")
    states, actions = len(table), len(table[0])
    if any(len(table[s]) != actions for s in range(states)):
        raise ValueError(f"every state of {name} must have the same number of actions")
    outcomes = [(s * actions + a, *outcome) for s in range(states) for a in range(actions) for outcome in table[s][a]]
    row, probability, successor, reward, terminated = map(np.array, zip(*outcomes, strict=True))
    if successor.min() < 0 or successor.max() >= states:
        raise ValueError(f"the table `P` of {name} leads to a state outside 0 to {states - 1}")
    # Nothing is earned after the end, whatever the table lists for the state reached: it gets a column of its own.
    column = np.where(terminated, states, successor)
    with_end = sparse.csr_array((probability, (row, column)), shape=(states * actions, states + 1), dtype=float)
    rewards = np.bincount(row, probability * reward, states * actions).reshape(states, actions)
    with_end = _distributions(with_end, actions)
    ending = with_end[:, states:].toarray().reshape(states, actions)
    return FiniteMDP(with_end[:, :states], _rewards(rewards), _start(start, states), ending)


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _rewards(rewards: ArrayLike) -> np.ndarray:
    rewards = _numbers("R", rewards.toarray() if sparse.issparse(rewards) else rewards)  # type: ignore[union-attr]
    if rewards.ndim != 2 or rewards.size == 0:
        raise ValueError(f"R must have shape (states, actions), not {rewards.shape}")
    if not np.isfinite(rewards).all():
        s, a = np.argwhere(~np.isfinite(rewards))[0]
        raise ValueError(f"R[{s}, {a}] is {rewards[s, a]}, but rewards must be finite")
    return rewards


def _start(start: ArrayLike, states: int) -> np.ndarray:
    start = _numbers("start", start)
    if start.shape != (states,):
        raise ValueError(f"start must hold one probability per state, shape ({states},), not {start.shape}")
    if not (start >= 0).all():
        s = np.argmin(start >= 0)
        raise ValueError(f"start[{s}] is {start[s]}, which is not a probability")
    if abs(start.sum() - 1) > SUM_TOLERANCE:
        raise ValueError(f"start sums to {start.sum():.7g}, not 1")
    return start / start.sum()


def _stacked(transitions: Any, states: int, actions: int) -> sparse.csr_array:
    """P in any accepted form as a new (S·A, S) matrix."""
    flat, because = (states * actions, states), f"as R has {states} states and {actions} actions"
    if isinstance(transitions, list | tuple) and transitions and all(map(sparse.issparse, transitions)):
        if len(transitions) != actions or any(matrix.shape != (states, states) for matrix in transitions):
            raise ValueError(f"a list P must hold one sparse ({states}, {states}) matrix per action, {because}")
        return sparse.csr_array(sparse.hstack(transitions).reshape(flat), dtype=float)
    shapes: list[tuple[int, ...]] = [(states, actions, states)]
    if sparse.issparse(transitions):
        shapes.append(flat)
    else:
        transitions = _numbers("P", transitions)
    if transitions.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"P[s, a, s'] must have shape {expected}, {because}, not {transitions.shape}")
    return sparse.csr_array(transitions.reshape(flat), dtype=float, copy=True)


def _distributions(matrix: sparse.csr_array, actions: int) -> sparse.csr_array:
    """Checks that each row is a distribution, and removes the rounding from its sum."""
    if not (matrix.data >= 0).all():
        entry = np.argmin(matrix.data >= 0)
        s, a = divmod(np.searchsorted(matrix.indptr, entry, side="right") - 1, actions)
        raise ValueError(f"P[{s}, {a}, {matrix.indices[entry]}] is {matrix.data[entry]}, which is not a probability")
    sums = matrix.sum(axis=1)
    if abs(sums[worst := np.argmax(abs(sums - 1))] - 1) > SUM_TOLERANCE:
        s, a = divmod(worst, actions)
        hint = "; give a terminal state a loop to itself with reward 0" if sums[worst] == 0 else ""
        raise ValueError(f"P[{s}, {a}] sums to {sums[worst]:.7g}, not 1{hint}")
    matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
    return matrix
