"""The probabilistic line search as a step rule for a network."""

from collections.abc import Callable

from torch import Tensor

from stro.optim.line_search import search

# Slopes are forward differences over this share of the initial step.
DIFFERENCE = 0.02


def probabilistic_step(
    draw: Callable[[], Callable[[float], Tensor]], slope: float, initial_step: float, max_step: float = float("inf")
) -> float:
    """A step that probably meets the Wolfe conditions, or 0. `slope` < 0 is the loss's at step 0.

    Each call of `draw` takes a new minibatch, and returns its per-sample losses as a function of the step.
    """
    gap = DIFFERENCE * initial_step

    def observe(step: float) -> tuple[Tensor, Tensor]:
        losses = draw()
        here = losses(step)
        return here, (losses(step + gap) - here) / gap

    def evaluate(step: float) -> tuple[float, float]:
        values, slopes = observe(step)
        return float(values.mean()), float(slopes.mean())

    values, slopes = observe(0.0)
    if not (values + slopes).isfinite().all():
        return 0.0
    value_sd, slope_sd = (float(x.std(correction=0)) / len(x) ** 0.5 for x in (values, slopes))
    return search(
        evaluate,
        value=float(values.mean()),
        slope=slope,
        value_sd=value_sd,
        slope_sd=slope_sd,
        initial_step=initial_step,
        max_step=max_step,
    ).step
