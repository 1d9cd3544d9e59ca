"""An `EnvGroup` in a process of its own.

Workers are plain subprocesses. Unlike multiprocessing's, they do not import the user's script again, so it needs
no main guard, and they load neither torch nor SB3.
"""

import io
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
import gymnasium as gym
from gymnasium.utils import EzPickle

from stro.errors import SimulationError
from stro.simulation.backends.gymnasium import EnvGroup
from stro.simulation.backends.protocol import Info

# Waking a sleeping process takes about as long as a simulator's step, so each side polls for a moment first.
SPIN_SECONDS = 1e-3


def _dumps(method: str, message: Any) -> bytes:
    """Steps are frequent and hold plain data. Other calls may hold functions."""
    return (pickle.dumps if method == "step" else cloudpickle.dumps)(message, pickle.HIGHEST_PROTOCOL)


class _StatePickler(cloudpickle.Pickler):
    """Gymnasium's EzPickle keeps only a constructor's arguments. This keeps the state that the object is in."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, EzPickle):
            return object.__new__, (type(item),), vars(item), None, None, _set_state
        return super().reducer_override(item)


def _set_state(item: Any, state: dict[str, Any]) -> None:
    vars(item).update(state)


class Share(EnvGroup):
    """The environments of one process."""

    def latest_reset_infos(self) -> list[Info]:
        return self.reset_infos

    def pickled(self) -> bytes:
        with io.BytesIO() as file:
            _StatePickler(file, pickle.HIGHEST_PROTOCOL).dump(self)
            return file.getvalue()

    def disown(self) -> None:
        """The environments live on in their pickles, so closing these must not end what they share, such as files."""
        self.envs = []


def _receive(connection: Connection) -> Any:
    deadline = time.perf_counter() + SPIN_SECONDS
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return pickle.loads(connection.recv_bytes())


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()  # an idle worker now closes its environments and leaves
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=2)
    process.kill()
    process.communicate()


class Worker:
    """`send` starts a method of the remote group, and `receive` waits for its result."""

    def __init__(self, make: Callable[[], gym.Env], n_envs: int) -> None:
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
        self.connection.send_bytes(cloudpickle.dumps((make, n_envs)))
        self._unanswered = 0

    def send(self, method: str, *arguments: Any) -> None:
        # An exception in the parent can leave an answer behind, which must not be taken for this call's.
        while self._unanswered:
            with suppress(SimulationError):
                self.receive()
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self.connection.send_bytes(_dumps(method, (method, arguments)))
        self._unanswered += 1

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
            raise SimulationError(f"An environment failed in a worker process:\n{result}")
        return result


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent dies, even if this process is stuck in a step
    os._exit(1)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal every process; the parent still has to save
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    recipe, group = connection.recv_bytes(), None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = _receive(connection)
            try:
                if group is None:
                    make, n_envs = pickle.loads(recipe)
                    group = Share([make() for _ in range(n_envs)])
                answer = _dumps(method, (None, getattr(group, method)(*arguments)))
            except Exception as error:
                kind = "attribute" if method == "apply" and isinstance(error, AttributeError) else "error"
                answer = pickle.dumps((kind, traceback.format_exc()))
            connection.send_bytes(answer)
    if group is not None:
        group.close()
