"""Time `sdp` beside SCS on SDPLIB, to the same accuracy, which is checked here from the answers alone.

python scripts/benchmark_sdp.py FOLDER_OF_DAT_S_FILES
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import scs
from scipy import sparse
from threadpoolctl import threadpool_limits

from stro.optim import read_sdpa, sdp

TOLERANCE = 1e-6
RESULTS = Path(__file__).parents[1] / "docs" / "results" / "sdp.json"
# SDPLIB 1.2 (Borchers, Optim. Methods Softw. 11, 1999), to the digits of its table.
OPTIMA = {
    "truss1": -8.999996,
    "truss4": -9.009996,
    "hinf1": 2.0326,
    "control1": 17.78463,
    "qap5": -436.0,
    "theta1": 23.0,
    "theta2": 32.87917,
    "theta3": 42.16698,
    "mcp100": 226.1574,
    "mcp250-1": 317.2643,
    "gpp100": -44.9435,
    "arch0": 0.566517,
}


class Packed:
    """The problem as SCS takes it: diagonal blocks first, then triangles with off-diagonals times √2."""

    def __init__(self, problem):
        self.order = sorted(range(len(problem.C)), key=lambda k: problem.C[k].ndim)
        self.shapes = [problem.C[k].shape for k in self.order]
        self.c, self.b = self.pack(problem.C), problem.b
        self.A = sparse.vstack([sparse.csr_array(self.pack(blocks)[None]) for blocks in problem.constraints])
        self.cone = {
            "l": sum(s[0] for s in self.shapes if len(s) == 1),
            "s": [s[0] for s in self.shapes if len(s) == 2],
        }

    def pack(self, blocks):
        dense = [blocks[k].toarray() if sparse.issparse(blocks[k]) else blocks[k] for k in self.order]
        return np.concatenate([M if M.ndim == 1 else (M * weights(len(M)))[np.triu_indices(len(M))] for M in dense])

    def distance_from_cone(self, vector):
        eigenvalues, rest = [vector[: self.cone["l"]]], vector[self.cone["l"] :]
        for n in self.cone["s"]:
            M = np.zeros((n, n))
            M[np.triu_indices(n)], rest = np.split(rest, [n * (n + 1) // 2])
            eigenvalues.append(np.linalg.eigvalsh(M / weights(n), UPLO="U"))
        return np.linalg.norm(np.concatenate(eigenvalues).clip(max=0))

    def error(self, x, y):
        """The largest relative violation of Ax = b, X ⪰ 0, C − Aᵀy ⪰ 0 and ⟨C, X⟩ = bᵀy."""
        if not np.isfinite(x.sum() + y.sum()):
            return np.inf
        primal, dual = self.c @ x, self.b @ y
        return max(
            np.linalg.norm(self.A @ x - self.b) / (1 + np.linalg.norm(self.b)),
            self.distance_from_cone(x) / (1 + np.linalg.norm(self.b)),
            self.distance_from_cone(self.c - self.A.T @ y) / (1 + np.linalg.norm(self.c)),
            abs(primal - dual) / (1 + abs(primal) + abs(dual)),
        )


def weights(n):
    return np.where(np.eye(n, dtype=bool), 1.0, np.sqrt(2))


def timed(solve):
    """The answer and the median time of five runs, or of as many as start within half a second."""
    times = []
    while len(times) < 5 and sum(times) < 0.5:
        start = time.perf_counter()
        answer = solve()
        times.append(time.perf_counter() - start)
    return answer, statistics.median(times)


def run_stro(problem, packed):
    result, seconds = timed(lambda: sdp(*problem, tol=TOLERANCE))
    error = packed.error(packed.pack(result.x), result.dual)
    return {"seconds": seconds, "error": error, "iterations": result.iterations, "objective": -result.objective}


def run_scs(packed, cap):
    """SCS's tolerance is not ours. It is tightened until the answer passes, and only the last run is timed."""
    data = {"A": sparse.csc_array(packed.A.T), "b": packed.c, "c": -packed.b}
    for eps in TOLERANCE * 10.0 ** np.arange(0.5, -4, -0.5):
        settings = {"eps_abs": eps, "eps_rel": eps, "time_limit_secs": cap, "max_iters": 10**9, "verbose": False}
        answer, seconds = timed(lambda settings=settings: scs.solve(data, packed.cone, **settings))
        error = packed.error(answer["y"], answer["x"])
        if error <= TOLERANCE or seconds >= cap:
            break
    return {"seconds": seconds, "error": error, "iterations": answer["info"]["iter"], "eps": eps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(os.environ.get("STRO_TEST_DATA", ""), "sdplib"))
    parser.add_argument("--cap", type=float, default=5.0, help="seconds at which an unfinished solver is counted")
    arguments = parser.parse_args()

    print("| Problem | m | n | stro, s | Error | Objective against the table | SCS, s | Error | SCS / stro |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    rows = {}
    for name, optimum in OPTIMA.items():
        problem = read_sdpa(arguments.folder / f"{name}.dat-s")
        packed = Packed(problem)
        ours, theirs = run_stro(problem, packed), run_scs(packed, arguments.cap)
        cells = []
        for run in (ours, theirs):
            run["solved"] = bool(run["error"] <= TOLERANCE and run["seconds"] < arguments.cap)
            run["counted"] = run["seconds"] if run["solved"] else arguments.cap
            cells.append((f"{run['seconds']:.2g}" if run["solved"] else "unsolved") + f" | {run['error']:.0e}")
        rows[name] = {"stro": ours, "scs": theirs, "ratio": theirs["counted"] / ours["counted"]}
        print(
            f"| {name} | {len(problem.b)} | {sum(shape[0] for shape in packed.shapes)} | {cells[0]} "
            f"| {abs(ours['objective'] / optimum - 1):.0e} | {cells[1]} | {rows[name]['ratio']:.3g} |",
            flush=True,
        )

    both = [row["ratio"] for row in rows.values() if row["stro"]["solved"] and row["scs"]["solved"]]
    solved = {solver: sum(row[solver]["solved"] for row in rows.values()) for solver in ("stro", "scs")}
    print(f"\nSolved: stro {solved['stro']}, SCS {solved['scs']}. Geometric mean of SCS / stro: ", end="")
    print(f"**{statistics.geometric_mean(row['ratio'] for row in rows.values()):.2f}** over all {len(rows)}, ", end="")
    print(f"and {statistics.geometric_mean(both):.2f} over the {len(both)} that both solve.")
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps({"scs": scs.__version__, "cap": arguments.cap, "problems": rows}, indent=1) + "\n")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
