"""The result that every solver returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Solution = TypeVar("Solution")


class Status(StrEnum):
    """Why a solver stopped. Only CONVERGED means that the tolerance was met."""

    CONVERGED = "converged"
    ITERATION_LIMIT = "iteration limit"
    STALLED = "stalled"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"


@dataclass(frozen=True, eq=False)
class Result(Generic[Solution]):
    """Where a solver stopped, and why.

    `residual` is the measure of optimality that the solver compares with its tolerance, and `history` holds its
    values along the way. `dual` holds the dual variables, where the solver has them. `data_passes` is the work of a
    solver that samples a data set, in units of one gradient over all of it.
    """

    x: Solution = field(repr=False)
    objective: float
    status: Status
    iterations: int
    residual: float
    dual: Array | None = field(default=None, repr=False)
    history: tuple[float, ...] = field(default=(), repr=False)
    data_passes: float | None = field(default=None, repr=False)

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED
