"""What runs and studies share in reporting to their callers. This module loads without torch."""

from collections.abc import Callable

# A score is the mean return of this many last episodes.
SCORE_WINDOW = 100

Notify = Callable[[str], None]


def silent(_: object) -> None:
    pass
