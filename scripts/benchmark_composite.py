"""Time `lasso` and `l1_logistic` beside skglm and liblinear, to the same relative error in the objective.

Each solver runs at the loosest of its own tolerances, in powers of ten, that reaches that error.
"""

import argparse
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from liblinear import liblinearutil
from libsvm import load_libsvm
from scipy import signal, sparse, stats
from skglm import Lasso, SparseLogisticRegression
from threadpoolctl import threadpool_limits

from stro.optim import l1_logistic, lasso

ACCURACY = 1e-9
TOLERANCES = 10.0 ** -np.arange(2, 13)
TIMING_SECONDS = 0.3  # a solver is repeated for about this long, and its best time counts
OUTPUT = Path(__file__).parents[1] / "docs/results/composite.json"
Fit = Callable[[float], np.ndarray]


class Case(NamedTuple):
    name: str
    solver: Any
    A: Any
    y: np.ndarray
    weight: float

    def objective(self, x: np.ndarray) -> float:
        z = self.A @ x
        losses = (z - self.y) ** 2 / 2 if self.solver is lasso else np.logaddexp(0, -self.y * z)
        return losses.mean() + self.weight * np.abs(x).sum()


def synthetic(name: str, A: Any, shares: dict[Any, list[float]], rng: np.random.Generator) -> Iterator[Case]:
    """A tenth of the features carry signal. Weights are shares of the least weight whose solution is zero."""
    rows, columns = A.shape
    clean = A @ (rng.standard_normal(columns) * (rng.random(columns) < 0.1))
    noisy = clean - clean.mean() + clean.std() / 3 * rng.standard_normal(rows)
    for solver, solver_shares in shares.items():
        y = noisy if solver is lasso else np.sign(noisy)
        largest = np.abs(y @ A).max() / rows / (1 if solver is lasso else 2)
        for share in solver_shares:
            yield Case(f"{name}, w = {share:g} w₀", solver, A, y, share * largest)


def cases(data: Path) -> Iterator[Case]:
    rng = np.random.default_rng(1)
    for rows, columns, rho in (100, 300, 0.9), (1000, 2000, 0.6), (1000, 5000, 0.9), (10000, 1000, 0.99):
        noise = rng.standard_normal((columns, rows))
        noise[1:] *= np.sqrt(1 - rho**2)
        A = np.asfortranarray(signal.lfilter([1], [1, -rho], noise, axis=0).T)  # correlation ρ^|i−j|
        shares = {lasso: [0.1, 0.01], l1_logistic: [0.03] if rho == 0.9 else []}
        yield from synthetic(f"correlated {rows}×{columns}, ρ = {rho}", A, shares, rng)

    rows, columns, per_row = 20000, 50000, 50
    places = np.repeat(np.arange(rows, dtype=np.int32), per_row), np.int32(columns * rng.random(rows * per_row) ** 3)
    A = sparse.csr_array((rng.random(rows * per_row), places), shape=(rows, columns))
    yield from synthetic(f"sparse {rows}×{columns}", A, {lasso: [0.01], l1_logistic: [0.01]}, rng)
    for name in "heart_scale", "a9a":
        A, y = load_libsvm(data / "libsvm" / name)
        yield from (Case(f"{name}, w = 0.001", solver, A, y, 0.001) for solver in (lasso, l1_logistic))


def contenders(case: Case) -> dict[str, Fit]:
    """Each solver as a function of its tolerance. Converting the data to a peer's layout is not timed."""
    _, solver, A, y, weight = case
    by_column = sparse.csc_matrix(A) if sparse.issparse(A) else A
    estimator = partial(Lasso if solver is lasso else SparseLogisticRegression, fit_intercept=False, max_iter=100)
    fits: dict[str, Fit] = {
        "newton": lambda tol: solver(A, y, weight, "newton", tol=tol).x,
        "trust_region": lambda tol: solver(A, y, weight, "trust_region", tol=tol).x,
        "skglm": lambda tol: estimator(alpha=weight, tol=tol * weight).fit(by_column, y).coef_.ravel(),
    }
    if solver is l1_logistic:
        problem = liblinearutil.problem(y, sparse.csr_matrix(A))
        options = f"-q -s 6 -c {1 / (weight * len(y))} -e "
        fits["liblinear"] = lambda tol: np.array(liblinearutil.train(problem, options + str(tol)).get_decfun()[0])
    return fits


def milliseconds(fit: Fit, case: Case, optimum: float) -> float:
    tol = next((tol for tol in TOLERANCES if case.objective(fit(tol)) <= optimum * (1 + ACCURACY)), None)
    if tol is None:
        raise RuntimeError(f"a solver never reached {ACCURACY} on {case.name}")
    times: list[float] = []
    while sum(times) < TIMING_SECONDS or len(times) < 2:
        start = time.process_time()
        fit(tol)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def measure(case: Case) -> dict[str, Any]:
    best = case.solver(case.A, case.y, case.weight, tol=ACCURACY / 100)
    if not best.converged:
        raise RuntimeError(f"no certified optimum for {case.name}")
    times = {name: milliseconds(fit, case, best.objective) for name, fit in contenders(case).items()}
    return {
        "call": case.solver.__name__,
        "problem": case.name,
        "nonzeros": int(np.count_nonzero(best.x)),
        "milliseconds": {name: round(value, 2) for name, value in times.items()},
        "speedup": round(min(times["skglm"], times.get("liblinear", np.inf)) / times["newton"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=os.environ.get("STRO_TEST_DATA"), help="holds libsvm/")
    if (data := parser.parse_args().data) is None:
        parser.error("name the data folder, or set STRO_TEST_DATA")
    warnings.filterwarnings("ignore", module="skglm|numba")
    with threadpool_limits(1):
        rows = sorted(map(measure, cases(data)), key=lambda row: row["call"], reverse=True)
    OUTPUT.write_text(json.dumps(rows, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    names = ["newton", "trust_region", "skglm", "liblinear"]
    print(f"| Call | Problem | Nonzeros | {' | '.join(names)} | Best peer ÷ newton |\n|---|---|{'--:|' * 6}")
    for row in rows:
        times = " | ".join(f"{row['milliseconds'][name]:.1f}" if name in row["milliseconds"] else "" for name in names)
        print(f"| `{row['call']}` | {row['problem']} | {row['nonzeros']} | {times} | {row['speedup']:.2f} |")
    ratios = [row["speedup"] for row in rows if row["call"] == "lasso" and row["problem"].startswith("correlated")]
    print(f"\nGeometric mean over the correlated lassos: {stats.gmean(ratios):.2f} times as fast as skglm.")


if __name__ == "__main__":
    main()
