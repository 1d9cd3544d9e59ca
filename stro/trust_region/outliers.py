"""Keep one wild number from deciding a statistic or a step."""

from collections import deque

import torch
from torch import Tensor

# A reading is wild this many times the usual range outside it. The usual range leaves out this share at each end.
WILD_READING, TAIL = 3.0, 0.01
# A reward is wild at this many times the size of every other in so many rollouts. It then counts as a smaller multiple.
WILD_REWARD, ROLLOUTS, TAMED_REWARD = 2000.0, 100, 10.0


def tamed(values: Tensor) -> Tensor:
    """Rows of readings, with each column's wild ones moved in."""
    if len(values) < 8:
        return values
    rank = max(2, round(TAIL * len(values)))
    low, high = (values.topk(rank, 0, largest).values[-1] for largest in (False, True))
    return values.clamp(low - WILD_READING * (high - low), high + WILD_READING * (high - low))


class RewardLimit:
    """A large reward counts in full from its second time on, and so does any where all the others are 0."""

    def __init__(self) -> None:
        self.largest: deque[float] = deque(maxlen=2 * ROLLOUTS)  # two sizes from each rollout

    def __call__(self, rewards: Tensor) -> Tensor:
        """`rewards` itself, if none is wild."""
        self.largest.extend(sizes := torch.topk(rewards.abs().flatten(), 2).values.tolist())
        usual = sorted(self.largest)[-2]
        wild = sizes[0] > WILD_REWARD * usual > 0
        return rewards.clamp(-TAMED_REWARD * usual, TAMED_REWARD * usual) if wild else rewards
