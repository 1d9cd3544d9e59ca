"""Catch bad data where it leaves the environment, long before it shows in the weights."""

from typing import Any

import numpy as np

from stro.errors import SimulationError


def require_finite(what: str, values: Any, steps_before: int, first_env: int = 0) -> None:
    """`values` are arrays of shape (steps, envs, ...), or a dict of them, that follow `steps_before` steps in all."""
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(f"{what} {key!r}", part, steps_before, first_env)
    elif values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        first = tuple(np.argwhere(~finite)[0])
        step = steps_before + (first[0] + 1) * values.shape[1]
        env = first_env + first[1]
        raise SimulationError(f"Environment {env} returned {values[first]} in its {what} at step {step}.")
