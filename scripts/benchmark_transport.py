"""Time `transport` and `transport_images` beside POT's `emd`, and measure their memory, a process for each run.

python scripts/benchmark_transport.py FOLDER_OF_DOTMARK_FILES
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
from scipy import ndimage

RESULTS = Path(__file__).parents[1] / "docs" / "results" / "transport.json"
CASES = [
    *(("DOTmark", side) for side in (8, 16, 32, 64, 128)),
    *((kind, side) for kind in ("white noise", "smooth field") for side in (64, 128)),
    *((kind, size) for kind in ("random costs", "point clouds") for size in (100, 2000)),
]
MATRICES = {"random costs", "point clouds"}
LARGEST_FOR_POT = 64  # at 128, its cost matrix alone takes 2.1 GB
SEED = 7


def problem(kind, size, folder):
    """Masses u and v, and a function that gives some rows of the cost matrix."""
    rng = np.random.default_rng(SEED)
    if kind == "DOTmark":
        masses = [np.loadtxt(folder / f"data32_{number}.csv", delimiter=",") for number in (1001, 1002)]
        if size <= 32:
            masses = [image.reshape(size, 32 // size, size, -1).sum(axis=(1, 3)) for image in masses]
        else:
            masses = [ndimage.zoom(image, size / 32, order=1) for image in masses]
    elif kind == "smooth field":
        fields = ndimage.gaussian_filter(rng.normal(size=(2, size, size)), size / 16, axes=(1, 2))
        masses = np.exp(fields / fields.std())
    else:
        masses = rng.random((2, size) if kind in MATRICES else (2, size, size))
    u, v = (mass.ravel() / mass.sum() for mass in masses)

    if kind == "random costs":
        return u, v, lambda rows: np.random.default_rng(SEED + 1).random((size, size))[rows]
    if kind == "point clouds":
        sources, targets = rng.normal(size=(size, 2)), 3 * rng.random((size, 2))
    else:
        sources = targets = np.indices((size, size), dtype=float).reshape(2, -1).T

    def costs(rows):
        matrix = sources[rows] @ (-2 * targets.T)
        matrix += (sources[rows] ** 2).sum(axis=1)[:, None]
        matrix += (targets**2).sum(axis=1)
        return matrix

    return u, v, costs


def measure(solver, kind, size, folder):
    """Memory counts the cost matrix, where the solver needs one. Time does not count making it."""
    if solver == "pot":
        import ot
    else:
        from stro.optim import transport, transport_images
    u, v, costs = problem(kind, size, folder)
    before = psutil.Process().memory_info().rss
    matrix = costs(slice(None)) if solver == "pot" or kind in MATRICES else None

    def solve():
        if solver == "pot":
            plan, log = ot.emd(u, v, matrix, numItermax=10**10, log=True)
            return plan, log["v"]
        result = transport(u, v, matrix) if kind in MATRICES else transport_images(*np.reshape([u, v], (2, size, -1)))
        return result.x, result.dual[len(u) :]

    times, peaks = [], []
    while len(times) < 5 and sum(times) < 0.5:
        start = time.perf_counter()
        plan, q = solve()
        times.append(time.perf_counter() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))

    # The certificate, from the plan and q alone, against every arc.
    upper, lower = 0.0, v @ q
    for rows in np.array_split(np.arange(len(u)), len(u) // 500 + 1):
        block = costs(rows)
        upper += (plan[rows] * block).sum()
        lower += u[rows] @ (block - q).min(axis=1)
    marginals = abs(plan.sum(axis=1) - u).sum() + abs(plan.sum(axis=0) - v).sum()
    if plan.min() < 0 or marginals > 1e-12 or upper - lower > 1e-9 * upper:
        raise SystemExit(f"{solver} did not solve {kind} {size}: bounds {lower}, {upper}; marginal error {marginals}")
    return {
        "seconds": statistics.median(times),
        "added_mb": max(peaks[0] - before, 0) / 1e6,
        "peak_mb": peaks[0] / 1e6,
        "objective": upper,
        "gap": abs(upper - lower) / upper,
    }


def run(solver, case, folder, cap):
    """The measurements, or None if the process is still going after `cap` seconds."""
    # POT would load torch, which it does not need here, and be charged for it.
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "POT_BACKEND_DISABLE_PYTORCH": "1"}
    command = [sys.executable, __file__, folder, "--one", solver, str(case)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=cap, env=os.environ | settings)
    except subprocess.TimeoutExpired:
        return None
    return json.loads(done.stdout)


def cells(measured, cap):
    if measured is None:
        return f"over {cap:g} | "
    return f"{measured['seconds']:.2g} | {measured['added_mb']:.0f} ({measured['peak_mb']:.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(os.environ.get("STRO_TEST_DATA", ""), "dotmark"))
    parser.add_argument("--cap", type=float, default=60.0, help="seconds at which an unfinished solver is counted")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder, cap = arguments.folder, arguments.cap
    if arguments.one:
        print(json.dumps(measure(arguments.one[0], *CASES[int(arguments.one[1])], folder)))
        return

    print("| Problem | Size | stro, s | MB | Gap | POT, s | MB | Time, POT / stro | Memory, POT / stro |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    rows = []
    for case, (kind, size) in enumerate(CASES):
        ours, theirs = run("stro", case, folder, cap), None
        line = f"| {kind} | {size}×{size} | {cells(ours, cap)} | " + (f"{ours['gap']:.0e}" if ours else "")
        if kind in MATRICES or size <= LARGEST_FOR_POT:
            theirs = run("pot", case, folder, cap)
            speed = (theirs["seconds"] if theirs else cap) / (ours["seconds"] if ours else cap)
            line += f" | {cells(theirs, cap)} | {speed:.2g} | "
            if ours and theirs and ours["added_mb"] >= 5:  # less is mostly library code being paged in
                line += f"{theirs['added_mb'] / ours['added_mb']:.2g} ({theirs['peak_mb'] / ours['peak_mb']:.1f})"
        else:
            line += " | not run | | |"
        print(line + " |", flush=True)
        rows.append({"problem": kind, "size": size, "stro": ours, "pot": theirs})
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps({"pot": version("pot"), "cap": cap, "problems": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
