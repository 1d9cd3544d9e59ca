"""The lasso and l1-regularised logistic regression."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from stro.optim.composite.linear_model import LeastSquares, LinearModel, Logistic, Matrix
from stro.optim.composite.problem import Point, Problem
from stro.optim.composite.quasi_newton import Lbfgs
from stro.optim.composite.solve import MAX_ITER, TOLERANCE, Method, finite_array, iterates, real_array, solve
from stro.optim.result import Array, Result

MatrixLike: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix


def lasso(
    A: MatrixLike,
    y: ArrayLike,
    weight: float,
    method: Method = "newton",
    *,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITER,
    lbfgs: Lbfgs = "coordinate",
    seed: int = 0,
) -> Result[Array]:
    """Minimise |Ax − y|²/(2N) + weight·|x|₁, for a dense or sparse A of N rows. There is no intercept.

    The residual is the duality gap divided by the objective, so `tol` bounds the objective's relative error. With
    weight 0 it is the norm of the scaled gradient. `lbfgs` is the form of "extra_step", and `seed` fixes the
    batches of the stochastic methods.
    """
    matrix, targets, weight = _checked(A, y, weight)
    unit = float(np.abs(targets).mean()) or 1.0  # the methods then behave alike in any units of y
    model = LeastSquares(matrix, targets / unit, _column_scale(matrix, method))
    result = _fit(model, weight / unit, method, tol, max_iter, lbfgs, seed)
    return replace(result, x=result.x * unit, objective=result.objective * unit * unit)


def l1_logistic(
    A: MatrixLike,
    y: ArrayLike,
    weight: float,
    method: Method = "newton",
    *,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITER,
    lbfgs: Lbfgs = "coordinate",
    seed: int = 0,
) -> Result[Array]:
    """Minimise mean(log(1 + exp(−y·Ax))) + weight·|x|₁, for labels y of +1 and −1. The rest is as in `lasso`."""
    matrix, labels, weight = _checked(A, y, weight)
    if (others := labels[np.abs(labels) != 1]).size:
        raise ValueError(f"y must hold labels +1 and -1, but has {others[0]:g}; for labels 0 and 1, pass 2 * y - 1")
    return _fit(Logistic(matrix, labels, _column_scale(matrix, method)), weight, method, tol, max_iter, lbfgs, seed)


def _fit(
    model: LinearModel, weight: float, method: Method, tol: float, max_iter: int, lbfgs: Lbfgs, seed: int
) -> Result[Array]:
    def measure(point: Point) -> float:
        return model.relative_gap(point) if weight > 0 else point.stationarity

    problem = Problem(model, weight * model.scale)
    result = solve(problem, iterates(problem, np.zeros_like(model.scale), method, lbfgs, seed), measure, tol, max_iter)
    return replace(result, x=result.x * model.scale)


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


@np.errstate(over="ignore")
def _column_scale(matrix: Matrix, method: Method) -> Array:
    """1/RMS of each column, which makes the methods indifferent to the features' units. It also finds NaN in A.

    For "extra_step" the mean is over the nonzeros, as a magnified rare feature would swamp a small batch.
    """
    rows, columns = matrix.shape
    if isinstance(matrix, np.ndarray):
        squares = np.einsum("ij,ij->j", matrix, matrix)
    else:
        squares = np.bincount(matrix.indices, matrix.data**2, columns)
    if not np.isfinite(squares).all():
        column = np.flatnonzero(~np.isfinite(squares))[0]
        raise ValueError(f"column {column} of A contains NaN, infinity or a number too large to square")
    counts = (matrix != 0).sum(axis=0) if method == "extra_step" else rows
    return np.sqrt(np.divide(counts, squares, out=np.ones(columns), where=squares > 1e-290))
