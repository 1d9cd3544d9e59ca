"""Time the report of a study of 100 runs of 1M steps, and of one of 1,000, from synthetic run folders.

    python scripts/benchmark_report.py [--runs 100 1000] [--keep DIR]

The runs have the size of real ones: 2,500 episodes, and for STRO 976 updates. Their numbers mean nothing.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from stro.runs.config import RunConfig, stored_config
from stro.runs.folder import RunFolder, RunInfo
from stro.studies.folder import Entry, Manifest, StudyFolder
from stro.studies.study import with_seed

RESULT = Path(__file__).parents[1] / "docs/results/report_speed.json"
STEPS, EPISODES, ROLLOUT = 1_000_000, 2500, 1024
ENVS = {"Hopper-v5": 3400, "Walker2d-v5": 4500, "HalfCheetah-v5": 6000, "Ant-v5": 4000, "Swimmer-v5": 350}
# The algorithm, the share of the best return that it gets to, and its seconds.
VARIANTS = {"STRO": ("stro", 1.0, 60), "no ratio test": ("stro", 0.85, 58), "PPO": ("ppo", 0.7, 300)}
VARIANTS["TRPO"] = ("trpo", 0.8, 200)


def write_run(folder: RunFolder, config: RunConfig, top: float, seconds: float, rng: np.random.Generator) -> None:
    top, seconds = top * rng.normal(1, 0.1), round(seconds * rng.normal(1, 0.03), 3)
    folder.write_config(config)
    folder.write_info(RunInfo(status="done", steps=STEPS, seconds=seconds, versions={"stro": "synthetic"}))
    steps = np.sort(rng.integers(1, STEPS, EPISODES))
    returns = top * (1 - np.exp(-((steps / rng.normal(3e5, 4e4)) ** 2))) * rng.normal(1, 0.2, EPISODES)
    rows = np.c_[steps, returns, np.diff(steps, prepend=0), steps / STEPS * seconds]
    np.savetxt(folder.episodes, rows, "%.10g", ",", header="step,return,length,seconds", comments="")
    if config.options.algo == "stro":
        lines = ["step,radius,kl,predicted,actual,sigma,ratio,verdict" + ",other" * 12]
        for step in range(ROLLOUT, STEPS, ROLLOUT):
            radius, ratio = 0.05 * (1 - 0.9 * step / STEPS) * rng.lognormal(0, 0.3), rng.normal(0.5 - step / 3e6, 0.4)
            verdict = "accepted" if ratio > -0.1 else "rejected" if ratio > -0.6 else "forced"
            lines.append(f"{step},{radius:.10g},0.01,0.1,0.1,0.1,{ratio:.10g},{verdict}" + ",0.1234567891" * 12)
        folder.updates.write_text("\n".join(lines) + "\n")


def write_study(path: Path, runs: int) -> None:
    study, rng, entries = StudyFolder(path), np.random.default_rng(0), []
    for env, best in ENVS.items():
        for name, (algo, share, seconds) in VARIANTS.items():
            config = stored_config({"env": env, "algo": algo})
            for seed in range(runs // (len(ENVS) * len(VARIANTS))):
                entries.append(Entry(env=env, variant=name, seed=seed))
                write_run(study.run(entries[-1]), with_seed(config, seed), best * share, seconds, rng)
    study.write_manifest(Manifest(runs=entries))


def measure(path: Path, runs: int) -> dict[str, float]:
    write_study(path, runs)
    began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "stro", "compare", "--report-only", "--out", str(path)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {
        "runs": runs,
        "seconds": round(time.perf_counter() - began, 1),
        "cpu_seconds": round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, 1),
        "report_megabytes": round((path / "report.html").stat().st_size / 1e6, 1),
        "summary_kilobytes_a_run": round((path / "summary.json").stat().st_size / 1e3 / runs, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, nargs="+", default=[100, 1000], help="multiples of 20")
    parser.add_argument("--keep", type=Path, help="leave the studies in this folder, to look at their reports")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure((arguments.keep or Path(scratch)) / str(runs), runs) for runs in arguments.runs]
    RESULT.parent.mkdir(parents=True, exist_ok=True)
    RESULT.write_text(json.dumps(results, indent=1) + "\n")
    print("| Runs | Seconds | CPU seconds | report.html (MB) | summary.json (kB a run) |\n" + "| ---: " * 5 + "|")
    for result in results:
        print(f"| {' | '.join(f'{value:,}' for value in result.values())} |")


if __name__ == "__main__":
    main()
