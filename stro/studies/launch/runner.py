"""The process behind a `Slot`. It imports torch once, then forks for each run, so every run starts from a clean state.

It reads one job a line from standard input, and answers with the run's exit status. When that input closes, because
the study stops or its process has died, the run saves a checkpoint and ends.
"""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import sb3_contrib  # noqa: F401  (loaded here once, not in each TRPO run)
import torch

from stro.files import write_text
from stro.runs.config import stored_config
from stro.runs.evaluate import evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.train import resume, train
from stro.studies.folder import EVALUATION, LOG, FinalEvaluation
from stro.studies.launch.slot import ANSWER

# Elsewhere forking is missing or unsafe, so the process does one run and ends.
FORKS = sys.platform == "linux"


def _stop_when_input_closes(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _work(folder: RunFolder, job: dict[str, Any]) -> None:
    config = stored_config(job["config"])
    info = resume(folder.path, notify=print) if folder.is_run else train(config, folder.path)
    print(f"Trained for {info.steps:,} steps in {info.seconds:.1f} s.")
    if job["evaluate"]:
        options, model = config.options, open_run(folder.path)[1]
        result = evaluate(model, config.spec, options.eval_episodes, options.seed, True, options.eval_max_steps)
        final = FinalEvaluation(steps=info.steps, returns=result.returns, capped=sum(result.capped))
        write_text(folder.path / EVALUATION, final.model_dump_json() + "\n")


def _run(job: dict[str, Any]) -> int:
    folder, sys.argv = RunFolder(job["path"]), job["arguments"]
    threading.Thread(target=_stop_when_input_closes, args=[os.dup(0)], daemon=True).start()
    with (folder.path / LOG).open("ab") as log, Path(os.devnull).open() as nothing:
        for source, target in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source.fileno(), target)
    try:
        _work(folder, job)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve() -> None:
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports as much again as torch did
    gc.freeze()  # or each run's collector would copy the pages that it shares
    for line in sys.stdin:
        if not (FORKS and (child := os.fork())):
            os._exit(_run(json.loads(line)))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(BrokenPipeError):  # the study's process has died
            print(f"\n{ANSWER}{status}")
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    serve()
