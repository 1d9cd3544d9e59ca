"""Rollouts start small, and double once the gain of a step is lost in their noise."""

from dataclasses import dataclass, field

# Over this many trials. Each size then also ends on a multiple of the next.
WINDOW = 8
# σ is the spread over 8 segments, so a gain of this share of it is one standard error.
CLEAR_GAIN = 0.35
FULL_SIZE = 32  # doublings, which is more than any `n_steps` allows


@dataclass
class Growth:
    doublings: int = 0
    evidence: list[float] = field(default_factory=list)

    def hear(self, actual: float, sigma: float, limits: tuple[int, int]) -> None:
        """`limits` are the fewest and the most doublings."""
        self.evidence.append(min(max(actual / sigma, -1.0), 1.0) if sigma > 0 else 0.0)
        if len(self.evidence) == WINDOW:
            self.doublings += sum(self.evidence) < WINDOW * CLEAR_GAIN
            self.evidence = []
        self.doublings = min(max(self.doublings, limits[0]), limits[1])

    def steps(self, first: int, most: int) -> int:
        return min(first << self.doublings, most)
