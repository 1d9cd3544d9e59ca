"""Running second moments of rows, and their damped inverses: the factors of K-FAC.

`absorb` moves the moment by `weight` towards rowsᵀ·rows / `total`. After `invert(shift)`, `solve(rows)` gives
rows·(moment + shift·I)⁻¹. The first `absorb` must have a weight of 1.
"""

import torch
from torch import Tensor

# A dense factor costs the square of its size for each row, and the cube to invert. It is kept while that is no more
# than a few passes through its own layer.
ALWAYS_DENSE, DENSE_OVER_OTHER_SIDE, NEVER_DENSE = 400, 8, 1600
RANK, SKETCH_ROWS = 48, 112


def _inverse_root(matrix: Tensor) -> Tensor:
    """R with RᵀR = matrix⁻¹. Unlike cholesky_inverse, this raises no error and so needs no trip from a GPU."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(matrix).L, identity, upper=False)


class DenseFactor:
    moment: Tensor
    inverse: Tensor

    def absorb(self, rows: Tensor, total: int, weight: float) -> None:
        fresh = (rows.T @ rows).div_(total)
        self.moment = fresh if weight == 1 else self.moment.lerp_(fresh, weight)

    def diagonal(self) -> Tensor:
        return self.moment.diagonal()

    def invert(self, shift: Tensor) -> None:
        shifted = self.moment.clone()
        # The second term keeps the factor positive definite in float32.
        shifted.diagonal().add_(shift + 1e-6 * self.moment.trace())
        root = _inverse_root(shifted)
        self.inverse = root.T @ root

    def solve(self, rows: Tensor) -> Tensor:
        return rows @ self.inverse


class LowRankFactor:
    """rootᵀ·root for the RANK largest directions, plus what they leave of the diagonal. Its cost is linear."""

    root: Tensor
    squares: Tensor
    # The inverse is diag(scale) − correctionᵀ·correction.
    scale: Tensor
    correction: Tensor

    def absorb(self, rows: Tensor, total: int, weight: float) -> None:
        squares = rows.square().sum(0).div_(total)
        some = rows[:: -(-len(rows) // SKETCH_ROWS) | 1]  # an odd stride meets every interleaved environment
        sketch = some * (weight * len(rows) / len(some) / total) ** 0.5
        if weight < 1:
            sketch, squares = torch.cat([self.root * (1 - weight) ** 0.5, sketch]), self.squares.lerp(squares, weight)
        gram = (sketch @ sketch.T).double().nan_to_num(0.0, 0.0, 0.0)  # eigh would raise; the solver notices later
        self.root, self.squares = torch.linalg.eigh(gram).eigenvectors[:, -RANK:].T.to(sketch) @ sketch, squares

    def diagonal(self) -> Tensor:
        return self.squares

    def invert(self, shift: Tensor) -> None:
        """By the Woodbury identity, whose subtraction needs more margin in float32 than a dense inverse."""
        rest = (self.squares - self.root.square().sum(0)).clamp(min=0)
        self.scale = (rest + shift + 1e-5 * self.squares.sum()).reciprocal()
        scaled = self.root * self.scale
        core = scaled.double() @ self.root.T.double()
        core.diagonal().add_(1)
        self.correction = (_inverse_root(core) @ scaled.double()).to(scaled)

    def solve(self, rows: Tensor) -> Tensor:
        return torch.addmm(rows * self.scale, rows @ self.correction.T, self.correction, alpha=-1)


def factor_for(size: int, other_side: int) -> DenseFactor | LowRankFactor:
    dense = size <= max(ALWAYS_DENSE, min(DENSE_OVER_OTHER_SIDE * other_side, NEVER_DENSE))
    return DenseFactor() if dense else LowRankFactor()
