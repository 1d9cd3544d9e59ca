"""What runs and studies share in reporting to their callers. This module loads without torch."""

from collections.abc import Callable

# A score is the mean return of this many last episodes.
SCORE_WINDOW = 100

UNTRAINED = "The policy is untrained: the run ended before any update was made and kept."

Notify = Callable[[str], None]


def silent(_: object) -> None:
    pass
