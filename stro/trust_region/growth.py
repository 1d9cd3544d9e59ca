"""Rollouts start small, and double once the gain of a step is lost in their noise."""

from dataclasses import dataclass, field

# Over this many trials. Each size then also ends on a multiple of the next.
WINDOW = 8
# σ is the spread over 8 segments, so a gain of this share of it is one standard error.
CLEAR_GAIN = 0.35


@dataclass
class Growth:
    doublings: int = 0
    evidence: list[float] = field(default_factory=list)

    def hear(self, actual: float, sigma: float) -> None:
        self.evidence.append(min(max(actual / sigma, -1.0), 1.0) if sigma > 0 else 0.0)
        if len(self.evidence) == WINDOW:
            self.doublings += sum(self.evidence) < WINDOW * CLEAR_GAIN
            self.evidence = []

    def steps(self, first: int, most: int) -> int:
        return min(first << min(self.doublings, 32), most)
