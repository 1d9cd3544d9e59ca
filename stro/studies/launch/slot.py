"""Do runs one after another, each in a process of its own. This module loads without torch."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from stro.studies.launch.job import Job

ANSWER = "exit status "
# A run that was asked to stop is killed after this long, and keeps its last checkpoint.
STOP_SECONDS = 10.0
# A run that has more cores raises torch's count itself.
ONE_THREAD = {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL")}


def _cause(status: int, log: Path) -> str:
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log.exists() else []
    return lines[-1][:300] if lines and status == 1 else f"exited with status {status}"


class Slot:
    """Unlike multiprocessing, it does not import the user's script again, so that needs no main guard."""

    def __init__(self, working_folder: Path | None = None) -> None:
        self._working_folder = working_folder
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._stopped = threading.Lock(), False

    def _start(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "stro.studies.launch.runner"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._working_folder,
            env={**os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the study, which then stops each run once
        )

    def run(self, job: Job) -> str | None:
        """Train, resume or evaluate, whichever is left. Returns why that failed, if it did."""
        job.path.mkdir(parents=True, exist_ok=True)
        message = {"path": str(job.path), "config": job.config.flat(), "arguments": job.arguments()}
        with self._lock:
            if self._stopped:
                return "stopped"
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):  # its exit status tells why
                print(json.dumps(message | {"evaluate": job.evaluate}), file=process.stdin, flush=True)
        if answer := next((line for line in process.stdout if line.startswith(ANSWER)), None):
            status = int(answer.removeprefix(ANSWER))
        else:
            status = process.wait()
            with self._lock:
                self._process = None
                _close_pipes(process)
        return _cause(status, job.log) if status else None

    def stop(self) -> None:
        """Ask the run for a checkpoint, and take no more. Any thread may call this."""
        with self._lock, suppress(BrokenPipeError):
            self._stopped = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def close(self) -> None:
        self.stop()
        if not (process := self._process):
            return
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()
            process.wait()
        _close_pipes(process)


def _close_pipes(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        pass
