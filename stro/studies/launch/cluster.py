"""Runs on a Ray cluster. Each works in a temporary folder on its node, which the caller keeps copying."""

import logging
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from stro.errors import InputError
from stro.runs.reporting import Notify
from stro.studies.launch.job import Job
from stro.studies.launch.slot import STOP_SECONDS, Slot
from stro.studies.launch.transfer import Files, RunSnapshots, unpack, user_modules

# A run fails when this many workers in a row are lost before it gets any further.
MAX_LOSSES = 3
CONNECT_SECONDS = 5.0


class RemoteRun:
    """The actor. If it dies, its slot's input closes and the run ends too."""

    def __init__(self, job: Job, files: Files, modules: Files) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="stro-"))
        job, work = replace(job, path=self.root / "run"), self.root / "work"
        work.mkdir()
        unpack(modules, work)
        unpack(files, job.path)
        self.snapshots, self.slot = RunSnapshots(job.path), Slot(work)
        self.snapshots.take()
        self.checkpointed, self.job = job.steps_done(), job
        self.outcome = ThreadPoolExecutor(1).submit(self.slot.run, job)

    def poll(self, stop: bool) -> tuple[Files, bool, str | None]:
        """The new files, if there is a new checkpoint; whether the run has ended; and why it failed, if it did."""
        if stop:
            self.slot.close()
        if wait([self.outcome], STOP_SECONDS if stop else 1.0).done:
            files = self.snapshots.take()
            self.slot.close()
            shutil.rmtree(self.root)
            return files, True, self.outcome.result()
        before, self.checkpointed = self.checkpointed, self.job.steps_done()
        return self.snapshots.take() if self.checkpointed > before else {}, False, None


class _Abandoned(Exception):
    pass


class ClusterPlace:
    """One run at a time, on whichever node has room."""

    def __init__(self, actor: Any, modules: Files, notify: Notify) -> None:
        self._actor, self._modules, self._notify = actor, modules, notify
        self._stopping = threading.Event()

    def _answer(self, call: Any, patient: bool) -> Any:
        """A run that is still waiting for a node has nothing to save, so a stop does not wait for it."""
        patience = 2 * STOP_SECONDS if patient else 0
        while patience >= 0:
            with suppress(GetTimeoutError):
                return ray.get(call, timeout=1)
            patience -= self._stopping.is_set()
        raise _Abandoned

    def _attempt(self, job: Job) -> str | None:
        options = job.config.options
        resources = {"num_cpus": options.cores, "num_gpus": int(options.device.startswith("cuda"))}
        actor = self._actor.options(**resources).remote(job, RunSnapshots(job.path).take(), self._modules)
        try:
            started = ended = False
            while not ended:
                files, ended, error = self._answer(actor.poll.remote(self._stopping.is_set()), started)
                unpack(files, job.path)
                started = True
            return error
        finally:
            ray.kill(actor)

    def run(self, job: Job) -> str | None:
        losses, furthest = 0, job.steps_done()
        with job.folder.locked():
            while not self._stopping.is_set():
                try:
                    return self._attempt(job)
                except _Abandoned:
                    break
                except RayError as error:
                    steps = job.steps_done()
                    losses, furthest = losses + 1 if steps <= furthest else 1, steps
                    if isinstance(error, RayTaskError) or losses >= MAX_LOSSES:
                        return self._give_up(job, error)
                    self._notify(f"The worker of {job.path} was lost. The run resumes elsewhere from step {steps:,}.")
        return "stopped"

    def _give_up(self, job: Job, error: RayError) -> str:
        with job.log.open("a", encoding="utf-8") as log:
            print(error, file=log)
        return f"Ray could not run it ({type(error).__name__})"

    def stop(self) -> None:
        self._stopping.set()

    close = stop


def _require_listening(address: str) -> None:
    """Ray would try for minutes. It also takes some words for orders: `local` starts a cluster."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except ValueError:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.") from None
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """A program that is connected already keeps its connection."""
    if ray.is_initialized():
        yield
        return
    _require_listening(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:  # such as another version of Ray or Python
        ray.shutdown()  # or the next attempt would find it half connected
        raise InputError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def cluster_places(
    address: str, examples: Iterable[Job], cores: int, jobs: int | None, notify: Notify
) -> Iterator[list[ClusterPlace]]:
    """As many as the cluster's CPUs hold now, or `jobs`: Ray queues the surplus, and an autoscaler sees it."""
    options = [job.config.options for job in examples]
    modules = user_modules({name for each in options for name in each.named_code()})
    gpu = any(each.device.startswith("cuda") for each in options)
    with _connected(address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(int(node.get("CPU", 0)) // cores for node in nodes if node.get("GPU") or not gpu)
        if not (jobs or room):
            raise InputError(
                f"No node at {address} has {cores} CPUs{' and a GPU' if gpu else ''}. "
                "Give --jobs N to wait for nodes that are yet to join."
            )
        actor = ray.remote(RemoteRun)
        yield [ClusterPlace(actor, modules, notify) for _ in range(jobs or room)]
