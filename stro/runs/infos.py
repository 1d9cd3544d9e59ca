"""The numbers in an episode's last `info`. This module loads without torch."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

PREFIX, SUCCESS = "info/", "is_success"
# An environment that keeps inventing keys must not widen the logs without end.
MAX_KEYS = 200
NOT_THE_ENVS = {"episode", "terminal_observation", "TimeLimit.truncated"}
# These would split a header's cell or line in some program.
SEPARATORS = re.compile(r'[\x00-\x1f,;"]')

Numbers = dict[str, int | float]


def numbers_in(info: Mapping[Any, Any]) -> Numbers:
    """Finite ones, with truth values as 0 and 1. The keys of nested mappings are joined with a slash."""
    numbers: Numbers = {}
    for key, value in info.items():
        if key in NOT_THE_ENVS:
            continue
        name = SEPARATORS.sub("_", str(key)).strip()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, Mapping):
            numbers |= {f"{name}/{inner}": number for inner, number in numbers_in(value).items()}
        elif isinstance(value, int):
            numbers[name] = int(value)
        elif isinstance(value, float) and math.isfinite(value):
            numbers[name] = value
    return numbers


def means(episodes: Sequence[Numbers]) -> dict[str, float]:
    """Of each key, over the episodes that have it. An episode that does not report success counts as a failure."""
    keys = list(dict.fromkeys(key for numbers in episodes for key in numbers))[:MAX_KEYS]
    return {key: fmean(numbers.get(key, 0) for numbers in episodes if key in numbers or key == SUCCESS) for key in keys}
