"""Two solvers of the Newton system (J + μI)d = −F.

With op(D) = Q(K ∘ QᵀDQ)Qᵀ for the eigenvectors Q and gain K of `Spectrum`, it reduces to one positive definite
system with a row for each constraint (Li, Wen, Yang and Yuan, SIAM J. Sci. Comput., 2018):

    (μ/(2μ + 1)·AAᵀ + A·op·Aᵀ) ξ = A(op(F) − F/(2μ + 1))
    d = (I + op)(Aᵀξ − F)/(1 + μ)
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from stro.optim.result import Array
from stro.optim.semidefinite.blocks import Stack, join
from stro.optim.semidefinite.problem import Problem
from stro.optim.semidefinite.splitting import Spectrum

Direction = Callable[[list[Spectrum], Array, float], Array]  # (spectra, F, μ) to d

_BATCH_ENTRIES = 100_000  # rotated at a time, to stay in the processor's cache


def iterative_direction(problem: Problem, spectra: list[Spectrum], F: Array, mu: float) -> Array:
    """d by conjugate gradients, to an error of about 0.03·|F|. A product costs O(rn²) where X has rank r."""
    stacks, gains = problem.layout.stacks, [spectrum.gain(mu) for spectrum in spectra]
    factors = []
    for spectrum, gain in zip(spectra, gains, strict=True):
        first = int((spectrum.positive == 0).sum(axis=1).min())  # K vanishes where both indices come before it
        half = gain[:, first:].copy()
        half[:, :, first:] /= 2
        factors.append((spectrum.vectors, spectrum.vectors[:, :, first:].copy(), half))

    def half_op(v: Array) -> Array:
        """M with M + Mᵀ = op(v)."""
        pairs = zip(stacks, factors, strict=True)
        return join(R @ ((K * (R.mT @ stack.of(v) @ Q)) @ Q.mT) for stack, (Q, R, K) in pairs)

    def product(xi: Array) -> Array:
        return shift * (problem.gram @ xi) + 2 * (problem.A @ half_op(problem.At @ xi))

    m, shift = len(problem.b), mu / (2 * mu + 1)
    entry_gains = join(s.vectors**2 @ gain @ (s.vectors**2).mT for s, gain in zip(spectra, gains, strict=True))
    diagonal = shift + problem.A**2 @ entry_gains
    xi, _ = cg(
        LinearOperator((m, m), product, dtype=float),
        problem.A @ (2 * half_op(F) - F / (2 * mu + 1)),
        rtol=0.0,
        atol=0.03 * np.linalg.norm(F),
        maxiter=300,
        M=LinearOperator((m, m), lambda r: r / diagonal, dtype=float),
    )
    u = problem.At @ xi - F
    return _symmetrised(stacks, u + 2 * half_op(u)) / (1 + mu)


class _Batch(NamedTuple):
    """Blocks of constraint matrices, each cut down to the same number k of rows and columns that hold its nonzeros."""

    constraint: np.ndarray  # (count,)
    block: np.ndarray  # (count,)
    rows: np.ndarray  # (count, k)
    values: Array  # (count, k, k)


class DirectSolver:
    """d by factorising A·op·Aᵀ = BBᵀ, where row i of B is the upper triangle of √K ∘ QᵀA_iQ."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.gram = problem.gram.toarray() if sparse.issparse(problem.gram) else problem.gram
        entries = problem.rows.tocoo()
        self.batches, self.triangles, self.B = [], [], []
        for stack in problem.layout.stacks:
            i, j = np.nonzero(np.tri(stack.order, dtype=bool).T)
            self.batches.append(list(_batches(entries, stack)))
            self.triangles.append((i * stack.order + j, np.where(i == j, 1.0, 2.0)))
            self.B.append(np.zeros((len(problem.b), len(stack.of(problem.c)), len(i))))

    def direction(self, spectra: list[Spectrum], F: Array, mu: float) -> Array:
        problem, stacks = self.problem, self.problem.layout.stacks
        matrix, rhs = mu / (2 * mu + 1) * self.gram, problem.A @ F / -(2 * mu + 1)
        # K spans twenty orders of magnitude. Keeping every product with it in the eigenbasis, and computing them
        # all from the one B, stops rounding errors in its large entries from swamping its small ones.
        kept = []
        for k, (stack, spectrum) in enumerate(zip(stacks, spectra, strict=True)):
            Q, (upper, copies) = spectrum.vectors, self.triangles[k]
            root = np.sqrt(copies * _triangle(spectrum.gain(mu), upper))
            for batch in self.batches[k]:
                rows = Q[batch.block[:, None], batch.rows]
                rotated = _triangle(rows.mT @ (batch.values @ rows), upper)
                rotated *= root[batch.block] if len(root) > 1 else root
                self.B[k][batch.constraint, batch.block] = rotated
            B, f = self.B[k].reshape(len(rhs), -1), (root * _triangle(Q.mT @ stack.of(F) @ Q, upper)).ravel()
            matrix += B @ B.T
            rhs += B @ f
            kept.append((Q, upper, root, B, f))
        xi = _solve_semidefinite(matrix, rhs)

        parts = []
        for Q, upper, root, B, f in kept:
            rotated = np.zeros_like(Q)
            rotated.reshape(len(Q), -1)[:, upper] = root * (xi @ B - f).reshape(root.shape)
            parts.append(Q @ rotated @ Q.mT)
        return _symmetrised(stacks, problem.At @ xi - F + join(parts)) / (1 + mu)


def _solve_semidefinite(matrix: Array, rhs: Array) -> Array:
    """Cholesky, with the least relative shift of the diagonal that rounding errors make necessary."""
    for shift in 10.0 ** np.arange(-15, 1):
        _, solution, failed = lapack.dposv(matrix, rhs)
        if not failed:
            break
        matrix[np.diag_indices(len(rhs))] *= 1 + shift
    return solution


def _batches(entries: sparse.coo_array, stack: Stack) -> Iterator[_Batch]:
    n, (start, stop) = stack.order, (stack.span.start, stack.span.stop)
    inside = (entries.col >= start) & (entries.col < stop)
    position = entries.row[inside].astype(np.int64) * (stop - start) + entries.col[inside] - start
    pieces, piece = np.unique(position // n**2, return_inverse=True)
    constraint, block = np.divmod(pieces, (stop - start) // n**2)
    i, j, values = position // n % n, position % n, entries.data[inside]

    used = np.zeros((len(pieces), n), dtype=bool)
    used[piece, i] = used[piece, j] = True
    rows, place = np.argsort(~used, axis=1, kind="stable"), used.cumsum(axis=1) - 1
    widths = np.minimum(4 ** np.ceil(np.log2(used.sum(axis=1).clip(min=2)) / 2), n).astype(int)
    for width in np.unique(widths):
        members, own = np.flatnonzero(widths == width), widths[piece] == width
        dense = np.zeros((len(members), width, width))
        owner = piece[own]
        dense[np.searchsorted(members, owner), place[owner, i[own]], place[owner, j[own]]] = values[own]
        count = _BATCH_ENTRIES // n**2 + 1
        for first in range(0, len(members), count):
            some = members[first : first + count]
            yield _Batch(constraint[some], block[some], rows[some, :width], dense[first : first + count])


def _triangle(matrices: Array, upper: np.ndarray) -> Array:
    return matrices.reshape(len(matrices), -1).take(upper, axis=1)


def _symmetrised(stacks: list[Stack], v: Array) -> Array:
    return join(stack.of(v) + stack.of(v).mT for stack in stacks) / 2
