"""Proximal operators: prox(u) minimises φ(x) + |x − u|²/2."""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from stro.optim.result import Array

if TYPE_CHECKING:
    import torch

Vector = TypeVar("Vector", Array, "torch.Tensor")


def soft_threshold(u: Vector, threshold: "float | Vector") -> Vector:
    """sign(u)·max(|u| − threshold, 0), entry by entry: the operator of φ = threshold·|x|₁. Its zeros are exact."""
    return u - u.clip(-threshold, threshold)  # type: ignore[arg-type]


def project_nonnegative(u: Array) -> Array:
    """max(u, 0), entry by entry."""
    return np.maximum(u, 0.0)


class PsdProjection(NamedTuple):
    """A projection, with the eigendecomposition of the projected matrix, which its Jacobian needs."""

    matrix: Array
    eigenvalues: Array
    eigenvectors: Array


def project_psd(z: Array) -> PsdProjection:
    """Q·diag(max(s, 0))·Qᵀ for symmetric z = Q·diag(s)·Qᵀ of shape (..., n, n), with s ascending."""
    eigenvalues, eigenvectors = np.linalg.eigh(z)
    rank = int((eigenvalues > 0).sum(axis=-1).max())
    kept = slice(z.shape[-1] - rank, None)
    factor = eigenvectors[..., kept] * np.sqrt(project_nonnegative(eigenvalues[..., None, kept]))
    return PsdProjection(factor @ factor.swapaxes(-1, -2), eigenvalues, eigenvectors)
