"""What runs and studies share in reporting to their callers. This module loads without torch."""

import math
from collections.abc import Callable

# A score is the mean return of this many last episodes.
SCORE_WINDOW = 100

UNTRAINED = "The policy is untrained: the run ended before any update was made and kept."

Notify = Callable[[str], None]


def decimals(*numbers: float) -> int:
    """Enough to show four digits of the largest, and at least one."""
    largest = max(map(abs, numbers))
    return min(max(3 - math.floor(math.log10(largest)), 1), 12) if 0 < largest < math.inf else 1


def shown(number: float) -> str:
    return f"{number:.{decimals(number)}f}"


def silent(_: object) -> None:
    pass
