"""Fit Q here, or in a worker while the next rollout plays. Both give the same numbers.

A thread would gain nothing: the fit is thousands of small operations, and each waits for Python's lock.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from stro.trust_region.action_values import ActionValues
from stro.workers import HAS_WORKERS, Worker

# The arguments of `ActionValues.step`.
QBatch = tuple[np.ndarray, ...]
# A worker takes seconds to start, which a short run would not win back.
STEPS_BEFORE_WORKER = 400
# A worker is sent all its batches at once, so they must be few.
MAX_STEPS_SENT = 128


def _fit(q: ActionValues, batches: Iterable[QBatch]) -> None:
    for batch in batches:
        q.step(*map(torch.from_numpy, batch))


def _converted(state: Any, kind: type, convert: Any) -> Any:
    if isinstance(state, list):
        return [_converted(part, kind, convert) for part in state]
    if isinstance(state, dict):
        return {key: _converted(part, kind, convert) for key, part in state.items()}
    return convert(state) if isinstance(state, kind) else state


def _packed(q: ActionValues) -> dict[str, Any]:
    """Arrays pickle many times faster than tensors."""
    return _converted(q.state_dict(), torch.Tensor, torch.Tensor.numpy)


def _unpack(q: ActionValues, state: dict[str, Any]) -> None:
    q.load_state_dict(_converted(state, np.ndarray, torch.tensor))


class _Served:
    """It keeps nothing from one fit to the next, so the run can fit anywhere at any time."""

    def __init__(self, n_inputs: int) -> None:
        self.q = ActionValues(n_inputs, np.random.default_rng(0))

    def step(self, state: dict[str, Any], batches: list[QBatch]) -> dict[str, Any]:
        _unpack(self.q, state)
        _fit(self.q, batches)
        return _packed(self.q)

    def close(self) -> None:
        """There is nothing to release."""


class QFit:
    """`q.published` changes only in `finish`."""

    def __init__(self, q: ActionValues, second_core: bool) -> None:
        self.q, self.second_core = q, second_core and HAS_WORKERS
        self._worker: Worker | None = None
        self._starting = self._sent = False

    def begin(self, batches: Iterable[QBatch], steps: int) -> None:
        if steps <= MAX_STEPS_SENT and (worker := self._ready_worker()):
            worker.send("step", _packed(self.q), list(batches))
            self._sent = True
        else:
            _fit(self.q, batches)

    def _ready_worker(self) -> Worker | None:
        if self.second_core and not self._worker and self.q.steps >= STEPS_BEFORE_WORKER:
            self._worker, self._starting = Worker(partial(_Served, self.q.n_inputs), "Q's fit"), True
            self._worker.send("close")  # its answer says that the worker is up
        if self._worker and self._starting and self._worker.has_answer():
            self._worker.receive()
            self._starting = False
        return None if self._starting else self._worker

    def finish(self) -> None:
        if self._sent and self._worker:
            self._sent = False
            _unpack(self.q, self._worker.receive())
        self.q.publish()
