"""The Douglas-Rachford residual of an SDP, and its smoothed form."""

from typing import NamedTuple

import numpy as np

from stro.optim.proximal import project_psd
from stro.optim.result import Array
from stro.optim.semidefinite.blocks import join
from stro.optim.semidefinite.problem import Problem


class Spectrum(NamedTuple):
    """One stack of Z = X − tS: eigenvectors (blocks, n, n) and eigenvalues (blocks, n), in Z's ascending order."""

    vectors: Array
    positive: Array  # of X
    negative: Array  # of tS

    def matrix(self, eigenvalues: Array) -> Array:
        return (self.vectors * eigenvalues[:, None]) @ self.vectors.mT

    def gain(self, mu: float) -> Array:
        """K = Ω/(1 + μ − Ω), of shape (blocks, n, n), where dX = Q(Ω ∘ QᵀdZQ)Qᵀ."""
        x, s = (values[:, :, None] + values[:, None] for values in (self.positive, self.negative))
        return x / (s + mu * (x + s) + np.finfo(float).tiny)


class Split(NamedTuple):
    """Z, the primal and dual variables that it stands for, and F(Z)."""

    z: Array
    residual: Array
    x: Array
    y: Array
    s: Array
    step: float
    spectra: list[Spectrum]


def split(problem: Problem, z: Array, step: float, smoothing: float = 0.0) -> Split:
    """With t = step and τ = smoothing:

        X = (Z + √(Z² + 4τ²))/2,   S = (X − Z)/t,   so both are in the cone and X·tS = τ²I
        y = (AAᵀ)⁻¹(b − A(2X − Z − tC))/t
        F = t(C − Aᵀy − S),        so AF = AX − b

    At τ = 0, X is the projection of Z on the cone, and F = 0 exactly at a solution.
    """
    parts, spectra = zip(*(_decompose(stack.of(z), smoothing) for stack in problem.layout.stacks), strict=True)
    x = join(parts)
    s = (x - z) / step
    y = problem.solve_gram((problem.b - problem.A @ x) / step + problem.A @ (problem.c - s))
    return Split(z, step * (problem.c - problem.At @ y - s), x, y, s, step, list(spectra))


def _decompose(z: Array, smoothing: float) -> tuple[Array, Spectrum]:
    if not smoothing:
        x, values, vectors = project_psd(z)
        return x, Spectrum(vectors, values.clip(min=0), (-values).clip(min=0))
    values, vectors = np.linalg.eigh(z)
    larger = (np.hypot(values, 2 * smoothing) + abs(values)) / 2
    smaller = smoothing**2 / larger  # not a difference, which would cancel
    spectrum = Spectrum(vectors, np.where(values > 0, larger, smaller), np.where(values > 0, smaller, larger))
    return spectrum.matrix(spectrum.positive), spectrum
