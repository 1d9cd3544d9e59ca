"""Random tensors from a NumPy generator, so that one small state holds all of a run's randomness."""

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.network import Rows


def draw_rows(rng: np.random.Generator, total: int, size: int, device: torch.device) -> Rows:
    """`size` different rows, or all of them if there are no more than that."""
    if size >= total:
        return slice(None)
    return torch.from_numpy(rng.choice(total, size, replace=False, shuffle=False)).to(device)


def draw_noise(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)).to(like)
