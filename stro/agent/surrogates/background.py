"""Work whose result is taken up at a fixed point of the run, so that one seed gives one result on any cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")


def begin(work: Callable[[], Result], threaded: bool) -> Callable[[], Result]:
    """A function to call once for the result. Without a thread, that call does the work."""
    if not threaded:
        return work
    thread = ThreadPoolExecutor(1, "stro critic", torch.init_num_threads)  # or its BLAS would take every core
    result = thread.submit(work).result
    thread.shutdown(wait=False)
    return result
