"""Kill a run at random moments, resume it each time, and compare it with a run that was never stopped.

    python scripts/check_kills.py [--kills 50] [--env Hopper-v5]

Checkpoints are written after every rollout here, so that many kills land inside one. It needs POSIX.
"""

import argparse
import csv
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch._dynamo  # noqa: F401  (imported once here, not in every forked attempt)

from stro.runs.config import resolve_config
from stro.runs.folder import RunFolder
from stro.runs.train import resume, train

SIGNALS = [signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]


def attempt(folder: Path) -> None:
    with suppress(KeyboardInterrupt):
        resume(folder)


def rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--env", default="Hopper-v5")
    options, rng = parser.parse_args(), random.Random(0)
    # A strict ratio test makes streaks of rejections common.
    values = {"env": options.env, "steps": 3000 * options.kills, "cores": 1, "checkpoint_seconds": 0, "accept_ratio": 0}
    config = resolve_config(values)

    with tempfile.TemporaryDirectory() as root:
        whole, broken = RunFolder(Path(root, "whole")), RunFolder(Path(root, "broken"))
        seconds_each = train(config, whole.path).seconds / options.kills
        broken.write_config(config)
        sent, half_written = Counter[str](), 0
        while sent.total() < options.kills and broken.read_info().status != "done":
            process = multiprocessing.get_context("fork").Process(target=attempt, args=(broken.path,))
            process.start()
            time.sleep(rng.uniform(0, 2 * seconds_each + 0.1))
            os.kill(process.pid, number := rng.choice(SIGNALS))
            process.join()
            if process.exitcode not in (0, -number):
                sys.exit(f"An attempt failed with status {process.exitcode}.")
            sent[number.name] += 1
            half_written += any(broken.path.glob(".*.partial"))
        reached = broken.read_info().steps
        resume(broken.path)

        same = {name: rows(whole.path / name) == rows(broken.path / name) for name in ("episodes.csv", "updates.csv")}
        same["model.zip"] = whole.model.read_bytes() == broken.model.read_bytes()
        verdicts = Counter(row["verdict"] for row in rows(whole.updates))
    print(f"{sent.total()} kills over {reached:,} of {config.options.steps:,} steps: {dict(sent)}")
    print(f"{half_written} left a half-written file. Verdicts: {dict(verdicts)}")
    print(f"Equal to the unbroken run: {same}")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
