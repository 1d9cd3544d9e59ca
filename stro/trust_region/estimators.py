"""Advantages, and the two estimators of a trial's actual gain. Arrays have shape (steps, envs)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SEGMENTS = 8


class Gain(NamedTuple):
    actual: float
    sigma: float
    # The factor that brings a gain per step into the units of `actual`.
    steps: float = 1.0
    estimator: str = "paired"


def advantages(errors: Tensor, done: Tensor, decay: float, weights: Tensor | None = None) -> Tensor:
    """GAE with cut traces: A_t = error_t + decay·(1 − done_t)·min(1, weight_{t+1})·A_{t+1}.

    `errors` are TD errors, decay = γλ, and `weights` are π/behaviour. Solved by doubling, in log₂(steps) passes.
    """
    total, carry = errors.clone(), decay * ~done
    if weights is not None:
        carry[:-1] *= weights[1:].clamp(max=1)
    reach = 1
    while reach < len(total):
        total[:-reach] += carry[:-reach] * total[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return total


def paired_gain(weights: Tensor, advantage: Tensor) -> Gain:
    """The trial's gain per step over the incumbent, from the trial's own rollout.

    By the performance-difference identity it is the mean of (1 − π_k/π̃)·A_k, with weights = π_k/π̃. Both factors
    are centred. σ is the standard deviation of that mean over segments: whole envs where there are enough,
    slices of time otherwise.
    """
    terms = ((weights.mean() - weights) * (advantage - advantage.mean())).T.flatten().cpu().numpy().astype(float)
    means = [segment.mean() for segment in np.array_split(terms, min(SEGMENTS, len(terms)))]
    return Gain(float(terms.mean()), float(np.std(means, ddof=1)) if len(means) > 1 else 0.0)


def whole_episodes(rewards: Tensor, done: Tensor, starts: Tensor) -> np.ndarray:
    """(return, length) of each episode that both starts and ends in a rollout. `starts` marks the first step's."""
    found = []
    for reward, ends, fresh in zip(rewards.T.double().cpu(), done.T.cpu(), starts.tolist(), strict=True):
        pieces = torch.tensor_split(reward, ends.nonzero()[:, 0] + 1)[0 if fresh else 1 : -1]
        found += [(float(piece.sum()), len(piece)) for piece in pieces]
    return np.array(found).reshape(-1, 2)


def episode_gain(incumbent: np.ndarray, trial: np.ndarray) -> Gain:
    """The difference in mean return between two sets of `whole_episodes`, with σ their pooled deviation."""
    deviations = np.concatenate([side[:, 0] - side[:, 0].mean() for side in (incumbent, trial)])
    sigma = np.sqrt(deviations @ deviations / max(len(deviations) - 2, 1))
    return Gain(
        float(trial[:, 0].mean() - incumbent[:, 0].mean()), float(sigma), float(incumbent[:, 1].mean()), "episodes"
    )
