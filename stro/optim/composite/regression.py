"""The lasso and l1-regularised logistic regression."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from stro.optim.composite.design import Design, centred
from stro.optim.composite.linear_model import LeastSquares, LinearModel, Logistic, Matrix
from stro.optim.composite.problem import Point, Problem
from stro.optim.composite.quasi_newton import Lbfgs
from stro.optim.composite.solve import MAX_ITER, TOLERANCE, Method, finite_array, iterates, joined, real_array, solve
from stro.optim.newton import check_stopping_rule
from stro.optim.result import Array, Result

MatrixLike: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix

BEFORE_WHITENING = 30  # iterations: enough for well-conditioned data, on which an SVD would cost more than they do


@dataclass(frozen=True, eq=False)
class Fit(Result[Array]):
    """A regression's result. It predicts A·x + intercept."""

    intercept: float = 0.0


def lasso(
    A: MatrixLike,
    y: ArrayLike,
    weight: float,
    method: Method = "newton",
    *,
    intercept: bool = False,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITER,
    lbfgs: Lbfgs = "coordinate",
    seed: int = 0,
) -> Fit:
    """Minimise |Ax + c − y|²/(2N) + weight·|x|₁, for a dense or sparse A of N rows. c is 0 unless `intercept` is set.

    `tol` bounds the duality gap divided by the objective, and so the objective's relative error.
    `lbfgs` is the form of "extra_step", and `seed` fixes the batches of the stochastic methods.
    """
    matrix, targets, weight = _checked(A, y, weight)
    targets, level = centred(targets) if intercept else (targets, 0.0)
    unit = float(np.abs(targets).mean()) or 1.0  # the methods then behave alike in any units of y
    fit = _fit(LeastSquares, matrix, targets / unit, weight / unit, intercept, method, tol, max_iter, lbfgs, seed)
    return replace(
        fit, x=fit.x * unit, intercept=float(fit.intercept * unit + level), objective=fit.objective * unit * unit
    )


def l1_logistic(
    A: MatrixLike,
    y: ArrayLike,
    weight: float,
    method: Method = "newton",
    *,
    intercept: bool = False,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITER,
    lbfgs: Lbfgs = "coordinate",
    seed: int = 0,
) -> Fit:
    """Minimise mean(log(1 + exp(−y·(Ax + c)))) + weight·|x|₁, for labels y of ±1. The rest is as in `lasso`."""
    matrix, labels, weight = _checked(A, y, weight)
    if (others := labels[np.abs(labels) != 1]).size:
        raise ValueError(f"y must hold labels +1 and -1, but has {others[0]:g}; for labels 0 and 1, pass 2 * y - 1")
    if intercept and np.ptp(labels) == 0:
        raise ValueError(f"every label is {labels[0]:+g}, so the best intercept is infinite")
    return _fit(Logistic, matrix, labels, weight, intercept, method, tol, max_iter, lbfgs, seed)


def _fit(
    loss: type[LinearModel],
    matrix: Matrix,
    targets: Array,
    weight: float,
    intercept: bool,
    method: Method,
    tol: float,
    max_iter: int,
    lbfgs: Lbfgs,
    seed: int,
) -> Fit:
    design = Design(matrix, weight, intercept, small_batches=method == "extra_step")

    def leg(start: Array, limit: int) -> Result[Array]:
        model = loss(design.matrix, targets, design.scale)
        problem = Problem(model, design.weights)
        return solve(problem, iterates(problem, start, method, lbfgs, seed), partial(_residual, model, tol), tol, limit)

    check_stopping_rule(tol, max_iter)
    result = leg(np.zeros_like(design.scale), min(max_iter, BEFORE_WHITENING) if design.can_whiten else max_iter)
    if design.can_whiten and not result.converged and result.iterations < max_iter:
        result = joined([result, leg(design.whiten(result.x), max_iter - result.iterations)])
    x, constant = design.coefficients(result.x)
    return Fit(**vars(replace(result, x=x)), intercept=constant)


def _residual(model: LinearModel, tol: float, point: Point) -> float:
    """The larger of the relative gap and the unpenalised columns' gradient, of which the gap sees only the square."""
    slope = float(np.linalg.norm(point.gradient[point.weights == 0]))
    if slope > tol and not point.weights.any():  # the gap would then cost more than a step
        return slope
    return max(model.relative_gap(point), slope)


def _checked(A: MatrixLike, y: ArrayLike, weight: float) -> tuple[Matrix, Array, float]:
    if sparse.issparse(A):
        matrix = sparse.csr_array(A)
        matrix.data = real_array("A", matrix.data)
    else:
        matrix = real_array("A", A)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"A must be a matrix with at least one row and one column; got shape {matrix.shape}")
    targets = finite_array("y", y)
    if targets.shape != matrix.shape[:1]:
        raise ValueError(f"y must have shape ({matrix.shape[0]},), one entry per row of A; got {targets.shape}")
    if finite_array("weight", weight).ndim or weight < 0:
        raise ValueError(f"weight must be one number, at least 0; got {weight}")
    return matrix, targets, float(weight)
