"""The record of one iteration. docs/algorithm.md explains each field."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from stro.trust_region.subproblem import Step


class Verdict(StrEnum):
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    FORCED = "forced"  # rejected, and the best trial of the streak is accepted
    SKIPPED = "skipped"  # the subproblem found no step, so the incumbent played this rollout
    INITIAL = "initial"  # no trial had been made yet
    UNTESTED = "untested"  # `learn` ended after one rollout, and kept its step


@dataclass
class Update:
    """A trial: what was predicted when it was made, and what its rollout then showed."""

    radius: float = 0.0
    kl: float = 0.0
    predicted: float = 0.0
    actual: float = 0.0
    sigma: float = 0.0
    ratio: float = 0.0
    verdict: str = Verdict.INITIAL.value
    estimator: str = "none"
    mu: float = 0.0
    gradient_norm: float = 0.0
    samples: int = 0
    inner_steps: int = 0
    backtracks: int = 0
    cg_iterations: int = 0
    stop: str = "none"
    drift: float = 0.0
    value_move: float = 0.0
    entropy: float = 0.0
    explained_variance: float = 0.0

    @classmethod
    def of_step(cls, step: Step, **more: Any) -> Self:
        verdict = Verdict.UNTESTED if step.inner_steps else Verdict.SKIPPED
        found = {name: value for name, value in vars(step).items() if name != "gain"}
        return cls(**found, predicted=step.gain, verdict=verdict.value, **more)

    def log(self, logger: Any) -> None:
        for key, value in vars(self).items():
            logger.record(f"train/{key}", value, exclude="tensorboard" if isinstance(value, str) else None)
        logger.record("train/accepted", float(self.verdict == Verdict.ACCEPTED))
