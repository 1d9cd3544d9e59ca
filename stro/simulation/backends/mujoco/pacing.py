"""Use several cores only while that is quicker than one."""

from collections.abc import Callable
from time import perf_counter, thread_time

# The share of the time that may go on finding out whether the other cores are free again.
PROBING = 0.005
# Past gains that may be spent on stalls before the other cores are given up, in seconds.
MAX_CREDIT = 0.005
# Two steps in this many run alone, to follow what a step costs. The first only warms the cache.
PERIOD = 256


class Pacer:
    """A parallel step ends when its last thread does, and a busy machine can hold a thread back for many steps' time.

    `credit` is the time that parallel steps have saved. Steps run alone while it is negative.
    """

    def __init__(self) -> None:
        self.credit = self.cost_alone = 0.0
        self.steps = 0

    def run(self, step: Callable[[bool], None]) -> None:
        """Call `step`, with whether it is to be parallel."""
        self.steps += 1
        if self.credit < 0 or self.steps % PERIOD in (1, 2):
            began = thread_time()
            step(False)
            self.cost_alone = thread_time() - began
            self.credit += PROBING * self.cost_alone
        else:
            began = perf_counter()
            step(True)
            self.credit = min(self.credit + self.cost_alone - (perf_counter() - began), MAX_CREDIT)
