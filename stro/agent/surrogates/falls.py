"""Tell, from a run's own samples, whether its agent is paid for as long as it stays up.

What keeps such an agent up pays off long afterwards. The sampled advantages see that, but Q's short targets find the
quick rewards first, and the policy can settle on diving forwards.
"""

from dataclasses import dataclass

from stro.agent.collection.batch import Rollout


@dataclass
class Falls:
    """Counts and summed rewards: of the steps at which the task itself ended, and of all the others."""

    ends: int = 0
    paid_at_ends: float = 0.0
    others: int = 0
    paid_otherwise: float = 0.0

    def hear(self, rollout: Rollout) -> None:
        ends, rewards = rollout.ends, rollout.rewards.double()
        self.ends, self.others = self.ends + int(ends.sum()), self.others + int((~ends).sum())
        self.paid_at_ends += float(rewards[ends].sum())
        self.paid_otherwise += float(rewards[~ends].sum())

    def are_costly(self, gamma: float) -> bool:
        """Whether going on earns something, and over the discount's horizon more than an end does."""
        if not (self.ends and self.paid_otherwise > 0):
            return False
        return self.paid_otherwise / self.others > (1 - gamma) * self.paid_at_ends / self.ends
