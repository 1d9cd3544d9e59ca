"""Turn Ctrl-C and SIGTERM into a stop at the next point where a checkpoint is exact."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

# A run that reaches no such point in this time, or gets a second signal, stops at once and keeps its last checkpoint.
GRACE_SECONDS = 5.0


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_status = 128 + signal_number


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.signal_number is not None:
            raise Interrupted(self.signal_number)
        self.signal_number = number
        self._timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
        self._timer.daemon = True
        self._timer.start()

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
