"""The ratio test, and the radius rule that it drives."""

import math
from dataclasses import dataclass


def gain_ratio(actual: float, predicted: float, sigma: float = 0.0) -> float:
    """r = actual / (σ + predicted), with all three in the same units.

    Always finite or -inf: a non-finite input gives -inf, so it fails every test, and a step that promised
    nothing and met no noise gives 0.
    """
    if not math.isfinite(actual + predicted + sigma):
        return -math.inf
    scale = sigma + predicted
    return actual / scale if scale > 0 else 0.0


@dataclass(frozen=True)
class RadiusRule:
    """The radius δ, the verdict on a ratio, and the three-way update of μ."""

    accept_ratio: float  # β0
    expand_ratio: float  # β1
    expand: float  # γ1
    ease: float  # γ2
    shrink: float  # γ3
    mu_min: float
    mu_max: float
    anneal: float = 0.0
    fixed_radius: float | None = None

    def annealed(self, mu: float, progress: float) -> float:
        return mu * (1 - self.anneal * progress)

    def radius(self, mu: float, progress: float, gradient_norm: float) -> float:
        """δ = μ·(1 − anneal·progress)·‖∇L‖."""
        return self.fixed_radius or self.annealed(mu, progress) * gradient_norm

    def accepts(self, ratio: float) -> bool:
        return ratio >= self.accept_ratio

    def next_mu(self, mu: float, ratio: float) -> float:
        factor = self.expand if ratio >= self.expand_ratio else self.ease if self.accepts(ratio) else self.shrink
        return min(max(mu * factor, self.mu_min), self.mu_max)
