"""Tell, from a run's own samples, whether quick rewards tempt its agent towards a fall.

What keeps such an agent up pays off long afterwards. The sampled advantages see that, but Q's short targets find the
quick rewards first, and the policy can settle on diving forwards.
"""

from dataclasses import dataclass

from stro.agent.collection.batch import Rollout

# Rewards that vary by less than this share of their mean pay for little but staying up.
LEAST_TEMPTATION = 0.25
# An end that pays or costs this many times a usual reward is one that Q learns of at once.
MARKED_END = 3.0


@dataclass
class Falls:
    """Sums over the steps at which the task itself ended, and over all the others."""

    ends: int = 0
    end_squares: float = 0.0
    others: int = 0
    other_sum: float = 0.0
    other_squares: float = 0.0

    def hear(self, rollout: Rollout) -> None:
        ends, rewards = rollout.ends, rollout.rewards.double()
        last, other = rewards[ends], rewards[~ends]
        self.ends, self.end_squares = self.ends + len(last), self.end_squares + float(last @ last)
        self.others, self.other_sum = self.others + len(other), self.other_sum + float(other.sum())
        self.other_squares += float(other @ other)

    def are_tempting(self) -> bool:
        """Whether going on pays, some steps pay much more than others, and an end costs only the pay that is lost."""
        if not (self.ends and self.other_sum > 0):
            return False
        mean, square = self.other_sum / self.others, self.other_squares / self.others
        varies = square - mean**2 > (LEAST_TEMPTATION * mean) ** 2
        return varies and self.end_squares / self.ends < MARKED_END**2 * square
