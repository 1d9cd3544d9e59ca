"""Run jobs side by side, here or on a Ray cluster. This module loads without torch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import LifoQueue
from typing import Protocol

from stro.errors import InputError
from stro.runs.extras import require_extra
from stro.runs.reporting import Notify
from stro.studies.launch.job import Job
from stro.studies.launch.slot import Slot


class Place(Protocol):
    """Where one run at a time happens."""

    def run(self, job: Job) -> str | None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


class Launcher:
    """Jobs start in the order of `submit`. Each one's result is why it failed, or None."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places, self._threads = places, ThreadPoolExecutor(len(places))
        self._free: LifoQueue[Place] = LifoQueue()  # the place that was used last has its imports ready
        for place in places:
            self._free.put(place)

    def submit(self, job: Job) -> Future[str | None]:
        return self._threads.submit(self._run, job)

    def _run(self, job: Job) -> str | None:
        place = self._free.get()
        try:
            return place.run(job)
        except (OSError, InputError) as error:
            return str(error)
        finally:
            self._free.put(place)

    def close(self) -> None:
        """Runs that are under way stop at a checkpoint."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for place in self.places:
            place.stop()
        for place in self.places:
            place.close()
        self._threads.shutdown()


def _local_places(cores: int, jobs: int | None, notify: Notify) -> list[Place]:
    from stro.simulation.cores import available_cores

    if cores > (available := available_cores()):
        raise InputError(f"A run asks for {cores} cores, and this machine has {available}. Lower cores.")
    room = available // cores
    if jobs and jobs > room:
        notify(f"Running {room} at a time, not {jobs}: there are {available} cores, and a run takes {cores}.")
    return [Slot() for _ in range(min(jobs or room, room))]


@contextmanager
def launching(examples: Sequence[Job], jobs: int | None, ray: str | None, notify: Notify) -> Iterator[Launcher]:
    """A launcher for jobs that need no more cores, and no other environments, than `examples` do."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}, and should be at least 1.")
    cores = max(job.config.options.cores or 1 for job in examples)
    with ExitStack() as stack:
        places: Sequence[Place]
        if ray is None:
            places = _local_places(cores, jobs, notify)
        else:
            require_extra("ray", "ray")
            from stro.studies.launch.cluster import cluster_places

            places = stack.enter_context(cluster_places(ray, examples, cores, jobs, notify))
        launcher = Launcher(places)
        stack.callback(launcher.close)
        yield launcher
