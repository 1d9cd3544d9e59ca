"""Kronecker-factored curvature (Martens and Grosse, 2015; Grosse and Martens, 2016, for convolutions).

A layer's Fisher block is taken to be G ⊗ A, where A is the second moment of its inputs (with a 1 for the bias)
and G that of the score's gradient in its outputs. Parameters outside such layers get a diagonal.
"""

from typing import Any

import torch
from torch import Tensor

from stro.trust_region.factors import DenseFactor, LowRankFactor, factor_for
from stro.trust_region.network import Inputs, Network, Operator, count

# Inverting costs the cube of a factor's size. Larger ones are inverted only as often as their content turns over.
CHEAP_FACTOR = 160
WARM_UP = 10


class Kfac:
    """A running estimate of a network's Fisher matrix. `memory` is the weight of the past in each refresh."""

    def __init__(self, network: Network, damping: float, memory: float) -> None:
        self.network, self.damping, self.memory = network, damping, memory
        self.inverse_interval = round(1 / (1 - memory))
        self.reset()

    def reset(self) -> None:
        self.refreshes = 0
        # A and G of each layer.
        self.factors = [(factor_for(i, o), factor_for(o, i)) for o, i in self.network.shapes]
        self.diagonals: list[Tensor] = []

    def is_due(self, update: int, interval: int) -> bool:
        """Curvature changes fast at first, and slowly later."""
        return self.refreshes < WARM_UP or update % interval == 0

    def refresh(self, inputs: Inputs, score: Operator) -> None:
        """`score(outputs)` gives, for each row, a zero-mean vector whose covariance is the outputs' Fisher matrix."""
        (layers, loose), n = self.network.signals(inputs, score), count(inputs)
        weight = max(1 - self.memory, 1 / (self.refreshes + 1))
        all_due = self.is_due(self.refreshes, self.inverse_interval)
        for (a, g), (seen, signals), shape in zip(self.factors, layers, self.network.shapes, strict=True):
            # A is a mean over samples and positions, and G a mean over samples of the sum over positions.
            a.absorb(seen, len(seen), weight)
            g.absorb(signals, n, weight)
            if all_due or max(shape) <= CHEAP_FACTOR:
                self._invert(a, g)
        # Scores are independent with zero mean, so the square of their sum estimates the sum of their squares.
        fresh = [signal.flatten().square() / n for signal in loose]
        self.diagonals = [old.lerp(new, weight) for old, new in zip(self.diagonals or fresh, fresh, strict=True)]
        self.refreshes += 1

    def _invert(self, a: DenseFactor | LowRankFactor, g: DenseFactor | LowRankFactor) -> None:
        """The inverses' Kronecker product approximates (G ⊗ A + damping·I)⁻¹. The damping is shared by trace."""
        balance = ((a.diagonal().mean() + 1e-12) / (g.diagonal().mean() + 1e-12)).sqrt()
        a.invert(self.damping**0.5 * balance)
        g.invert(self.damping**0.5 / balance)

    def solve(self, gradient: Tensor) -> Tensor:
        """Approximately (F + damping·I)⁻¹·gradient."""
        matrices, vectors = self.network.blocks(gradient)
        pieces = [a.solve(g.solve(m.T).T).reshape(-1) for (a, g), m in zip(self.factors, matrices, strict=True)]
        for diagonal, vector in zip(self.diagonals, vectors, strict=True):
            # Each entry rests on few samples, so the mean stands in for those that happen to be small.
            pieces.append(vector / (diagonal + diagonal.mean() + self.damping))
        return torch.cat(pieces)

    def state_dict(self) -> dict[str, Any]:
        factors = [vars(factor) for pair in self.factors for factor in pair]
        return {"refreshes": self.refreshes, "factors": factors, "diagonals": self.diagonals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.refreshes, self.diagonals = state["refreshes"], state["diagonals"]
        for factor, saved in zip((f for pair in self.factors for f in pair), state["factors"], strict=False):
            vars(factor).update(saved)
