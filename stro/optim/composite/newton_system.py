"""The linear system M·d = r of a Newton step, where M = H + shift·I and some entries of d are pinned in advance.

Both solvers raise LinAlgError on meeting curvature that is not positive.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgError, lapack
from scipy.sparse.linalg import LinearOperator, cg

from stro.optim.result import Array

Mask = NDArray[np.bool_]

MOST_CG_ITERATIONS = 500


class FactoredSystem:
    """One Cholesky factor M = L·Lᵀ serves every set of pins, provided that the set only grows.

    With E the pinned columns of I and Y = L⁻¹E:  d = L⁻ᵀ(L⁻¹r − Yν),  where  YᵀY·ν = YᵀL⁻¹r − Eᵀvalues.
    """

    def __init__(self, hessian: Array, shift: float, rhs: Array) -> None:
        matrix = hessian.copy()
        matrix.flat[:: rhs.size + 1] += shift
        self._factor, failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
        if failed:
            raise LinAlgError
        self._half_solution = self._divide(rhs)
        self._pins = np.empty(0, np.intp)
        self._half_pins = np.empty((0, rhs.size))  # Yᵀ

    def solve(self, pinned: Mask, values: Array) -> Array:
        if not pinned.any():
            return self._divide(self._half_solution, transposed=True)
        fresh = pinned.copy()
        fresh[self._pins] = False
        self._pins = np.concatenate([self._pins, np.flatnonzero(fresh)])
        units = np.zeros((np.count_nonzero(fresh), pinned.size))
        units[:, fresh] = np.eye(len(units))
        self._half_pins = half = np.concatenate([self._half_pins, self._divide(units.T).T])
        _, multipliers, failed = lapack.dposv(half @ half.T, half @ self._half_solution - values[self._pins])
        if failed:
            raise LinAlgError
        return np.where(pinned, values, self._divide(self._half_solution - multipliers @ half, transposed=True))

    def _divide(self, rhs: Array, transposed: bool = False) -> Array:
        return lapack.dtrtrs(self._factor, rhs, lower=True, trans=transposed)[0]


class IterativeSystem:
    """Conjugate gradients on the free entries, to the relative tolerance `rtol`, from the previous solution."""

    def __init__(self, hessian: LinearOperator, shift: float, rhs: Array, rtol: float) -> None:
        self.hessian, self.shift, self.rhs, self.rtol = hessian, shift, rhs, rtol
        self._solution = np.zeros_like(rhs)

    def solve(self, pinned: Mask, values: Array) -> Array:
        def product(v: Array) -> Array:
            result = (self.hessian.matvec(v) + self.shift * v) * ~pinned
            if not v @ result > 0:
                raise LinAlgError
            return result

        fixed = values * pinned
        rhs = (self.rhs - self.hessian.matvec(fixed) if fixed.any() else self.rhs) * ~pinned
        operator = LinearOperator(self.hessian.shape, product, dtype=float)
        self._solution = cg(operator, rhs, self._solution * ~pinned, rtol=self.rtol, maxiter=MOST_CG_ITERATIONS)[0]
        return self._solution + fixed
