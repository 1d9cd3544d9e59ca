"""Keep a policy over discrete actions exploring. Each function takes a `Categorical` or a `Bernoulli`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.families import Family
from stro.trust_region.sampling import draw_noise

# A policy with this share of the greatest entropy has nothing to lose by a random walk.
UNIFORM = 0.9
# The walk turns back at logits of this size. Further out, it would all but drop some actions for good.
WALL = 0.4


@dataclass
class Walk:
    """A walk may begin with the first step, or after one that found no ascent. It lasts until a reward."""

    stalled: bool = True
    wandering: bool = False

    def update(self, entropy_share: float, rewards: Tensor) -> None:
        self.wandering = (self.wandering or (self.stalled and entropy_share >= UNIFORM)) and not rewards.any()


def entropy_share(family: Family, outputs: Tensor, offsets: Tensor | None) -> float:
    """The mean entropy over that of the policy that is uniform over what the `offsets` allow."""
    most = float(family.entropy(torch.zeros_like(outputs[:1]) if offsets is None else offsets).mean())
    return float(family.entropy(outputs).mean()) / most if most > 0 else 1.0


def random_preference(
    family: Family, outputs: Tensor, offsets: Tensor | None, actions: Tensor, rng: np.random.Generator
) -> Tensor:
    """Advantages that favour the same random actions in every state.

    Steps on them make a random walk of the logits. Each policy on the way leans somewhere for whole episodes, and so
    gets further than a uniform one, whose moves cancel.
    """
    leaning = outputs.clamp(-WALL, WALL) + draw_noise(rng, outputs[:1]) + (0 if offsets is None else offsets)
    return family.log_prob(leaning, actions) - family.log_prob(outputs, actions)
