"""The "extra_step" method: stochastic quasi-Newton steps on variance-reduced gradients."""

from collections.abc import Callable, Iterator

import numpy as np

from stro.optim.composite.problem import ROUNDING, Point, Problem, Smooth
from stro.optim.composite.quasi_newton import QuasiNewton
from stro.optim.result import Array

STEPS, AVERAGED = 24, 12  # per anchor
FIRST_BATCH = 160
FIRST_ANCHOR_SHARE, ANCHOR_GROWTH = 0.1, 3.0
LONGEST_REACH = 1e6


def reduce_variance(problem: Problem, batch: Smooth, anchor: Point) -> Callable[[Array], tuple[float, Array]]:
    """x ↦ the value and gradient of fₛ(x) + (∇f(a) − ∇fₛ(a))ᵀ(x − a), for the batch s and the anchor a."""
    on_batch = anchor if batch is problem.smooth else problem.at(anchor.x, batch)
    correction = anchor.gradient - on_batch.gradient

    def estimate(x: Array) -> tuple[float, Array]:
        point = on_batch if x is anchor.x else problem.at(x, batch)
        return point.value + float(correction @ (x - anchor.x)), point.gradient + correction

    return estimate


def extra_step(problem: Problem, x: Array, rng: np.random.Generator, coordinate: bool) -> Iterator[Point]:
    """One iteration is a round of steps from one anchor. A round that raises ψ is undone, and the batch doubles."""
    n_samples = problem.smooth.n_samples
    size, anchor_size = FIRST_BATCH, max(FIRST_ANCHOR_SHARE * n_samples, STEPS * FIRST_BATCH / 2)
    stepper = QuasiNewton(coordinate, LONGEST_REACH, ROUNDING)
    anchor_batch = problem.draw(anchor_size, rng)
    anchor = problem.at(x, anchor_batch)
    while True:
        yield anchor
        path = [anchor.x]
        for _ in range(STEPS):
            batch = problem.draw(size, rng)
            path.append(stepper.step(path[-1], reduce_variance(problem, batch, anchor), problem.weights))
            del path[:-AVERAGED]
        x = path[-1] if batch is problem.smooth else np.mean(path, axis=0) * (path[-1] != 0)

        trial = problem.at(x, anchor_batch)
        if trial.improves_on(anchor):
            anchor = trial
        else:
            size = min(2 * size, n_samples)
            stepper.restart()
        if anchor.sampled:
            anchor_size = max(ANCHOR_GROWTH * anchor_size, size)
            anchor_batch = problem.draw(anchor_size, rng)
            anchor = problem.at(anchor.x, anchor_batch)
