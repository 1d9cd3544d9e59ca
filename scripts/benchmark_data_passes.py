"""Count the passes over a9a that the stochastic methods, proximal SVRG and SAGA need for a relative error of 1e-6.

A pass is one gradient of every row. The evaluation that only checks the final point is charged to no method.
"""

import argparse
import json
import os
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from libsvm import OPTIMA, load_libsvm
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model._sag import sag_solver
from threadpoolctl import threadpool_limits

import stro.optim
from stro.optim.proximal import soft_threshold

ACCURACY, MOST_PASSES, SEEDS = 1e-6, 48, range(3)
SVRG_BATCH, SVRG_STEPS, SVRG_EPOCHS = 16, (0.25, 0.5, 1.0, 2.0), (0.25, 0.5)
OUTPUT = Path(__file__).parents[1] / "docs/results/composite_passes.json"


@dataclass
class Task:
    call: str
    A: sparse.csr_array
    y: np.ndarray
    weight: float
    optimum: float

    def solved_by(self, x: np.ndarray) -> bool:
        margins = self.y * (self.A @ x)
        losses = (1 - margins) ** 2 / 2 if self.call == "lasso" else np.logaddexp(0, -margins)
        return losses.mean() + self.weight * np.abs(x).sum() <= self.optimum * (1 + ACCURACY)

    def slopes(self, margins: np.ndarray) -> np.ndarray:
        return margins - 1 if self.call == "lasso" else -expit(-margins)


def fewest(is_enough: Callable[[int], bool]) -> int:
    """The least count that is enough, by bisection."""
    if (least := bisect_left(range(MOST_PASSES), True, lo=1, key=is_enough)) == MOST_PASSES:
        raise RuntimeError(f"{MOST_PASSES} iterations were too few")
    return least


def ours(task: Task, seed: int, **options: str) -> float:
    solve = partial(getattr(stro.optim, task.call), task.A, task.y, task.weight, seed=seed, **options)
    return solve(max_iter=fewest(lambda k: task.solved_by(solve(max_iter=k).x))).data_passes - 1


def saga(task: Task, seed: int) -> float:
    """scikit-learn's, with the step length that it chooses."""
    loss, targets = ("squared", task.y) if task.call == "lasso" else ("log", (task.y + 1) / 2)
    beta = task.weight * len(task.y)
    solve = partial(sag_solver, task.A, targets, loss=loss, alpha=0, beta=beta, tol=0, random_state=seed, is_saga=True)
    return fewest(lambda epochs: task.solved_by(solve(max_iter=epochs)[0]))


def svrg(task: Task, seed: int, step: float, epoch: float) -> float:
    """Proximal SVRG, sampling `epoch` times the data between full gradients."""
    signed = task.A.toarray() * task.y[:, None]
    rng, (rows, columns) = np.random.default_rng(seed), signed.shape
    step /= 4 if task.call == "lasso" else 1  # its curvature is four times the logistic loss's
    x, passes = np.zeros(columns), 0.0
    while not task.solved_by(x):
        if passes > MOST_PASSES or not np.abs(x).max() < 1e3:
            return np.inf
        anchor = task.slopes(signed @ x)
        gradient = anchor @ signed / rows
        for batch in rng.integers(rows, size=(int(epoch * rows / SVRG_BATCH), SVRG_BATCH)):
            sample = signed[batch]
            estimate = gradient + (task.slopes(sample @ x) - anchor[batch]) @ sample / SVRG_BATCH
            x = soft_threshold(x - step * estimate, step * task.weight)
        passes += 1 + 2 * epoch
    return passes


def tuned_svrg(task: Task, epochs: tuple[float, ...]) -> Callable[[Task, int], float]:
    """SVRG with the settings that do best on this very task."""
    step, epoch = min(product(SVRG_STEPS, epochs), key=lambda settings: svrg(task, len(SEEDS), *settings))
    return partial(svrg, step=step, epoch=epoch)


def measure(task: Task) -> dict[str, Any]:
    methods = {
        "stochastic_newton": partial(ours, method="stochastic_newton"),
        "extra_step, coordinate": partial(ours, method="extra_step", lbfgs="coordinate"),
        "extra_step, full": partial(ours, method="extra_step", lbfgs="full"),
        "SAGA": saga,
        "SVRG, epochs of 2N": tuned_svrg(task, (2.0,)),
        "SVRG, tuned epochs": tuned_svrg(task, SVRG_EPOCHS),
    }
    return {name: [round(method(task, seed), 2) for seed in SEEDS] for name, method in methods.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=os.environ.get("STRO_TEST_DATA"), help="holds libsvm/")
    if (data := parser.parse_args().data) is None:
        parser.error("name the data folder, or set STRO_TEST_DATA")
    warnings.simplefilter("ignore", ConvergenceWarning)
    A, y = load_libsvm(data / "libsvm/a9a")
    with threadpool_limits(1), np.errstate(all="ignore"):
        results = {
            f"{call}, w = {weight}": measure(Task(call, A, y, weight, optimum))
            for (name, call, weight), optimum in OPTIMA.items()
            if name == "a9a"
        }
    OUTPUT.write_text(json.dumps(results) + "\n")

    print(f"| Method | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for method in next(iter(results.values())):
        cells = (f"{np.median(r[method]):.1f} ({min(r[method]):.1f}–{max(r[method]):.1f})" for r in results.values())
        print(f"| {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
