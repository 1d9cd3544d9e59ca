"""An object in a process of its own.

Workers are plain subprocesses. Unlike multiprocessing's, they do not import the user's script again, so it needs
no main guard, and they load only what their object needs.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from stro.errors import SimulationError

# Workers inherit a socket, which Windows does not allow.
HAS_WORKERS = os.name == "posix"
# Waking a sleeping process takes about as long as a simulator's step, so each side polls for a moment first.
SPIN_SECONDS = 1e-3


def _dumps(method: str, message: Any) -> bytes:
    """Steps are frequent and hold plain data. Other calls may hold functions."""
    return (pickle.dumps if method == "step" else cloudpickle.dumps)(message, pickle.HIGHEST_PROTOCOL)


def _receive(connection: Connection) -> Any:
    deadline = time.perf_counter() + SPIN_SECONDS
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return pickle.loads(connection.recv_bytes())


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()  # an idle worker now closes its object and leaves
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=2)
    process.kill()
    process.communicate()


class Worker:
    """`send` starts a method of the object that `build` makes there, and `receive` waits for its result.

    The object needs a `close` method. `subject` names it in errors.
    """

    def __init__(self, build: Callable[[], Any], subject: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent, which saves before it stops the workers
            )
        self.connection = Connection(ours.detach())
        self.close = weakref.finalize(self, _stop, self.process, self.connection)
        self.connection.send_bytes(cloudpickle.dumps(build))
        self.subject, self._unanswered = subject, 0

    def send(self, method: str, *arguments: Any) -> None:
        # An exception in the parent can leave an answer behind, which must not be taken for this call's.
        while self._unanswered:
            with suppress(SimulationError):
                self.receive()
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self.connection.send_bytes(_dumps(method, (method, arguments)))
        self._unanswered += 1

    def has_answer(self) -> bool:
        return self.connection.poll()

    def receive(self) -> Any:
        try:
            failure, result = _receive(self.connection)
        except (EOFError, ConnectionError):
            self._unanswered = 0
            code = self.process.wait()
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise SimulationError(f"A worker process {cause}.") from None
        self._unanswered -= 1
        if failure == "attribute":
            raise AttributeError(result)
        if failure:
            raise SimulationError(f"{self.subject} failed in a worker process:\n{result}")
        return result


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent dies, even if this process is stuck in a step
    os._exit(1)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal every process; the parent still has to save
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    recipe, served = connection.recv_bytes(), None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = _receive(connection)
            try:
                if served is None:
                    served = pickle.loads(recipe)()
                answer = _dumps(method, (None, getattr(served, method)(*arguments)))
            except Exception as error:
                kind = "attribute" if method == "apply" and isinstance(error, AttributeError) else "error"
                answer = pickle.dumps((kind, traceback.format_exc()))
            connection.send_bytes(answer)
    if served is not None:
        served.close()
