"""Keep a policy over discrete actions exploring. Each function takes a `Categorical` or a `Bernoulli`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stro.trust_region.families import Family

# A policy with this share of the greatest entropy has nothing to lose by a random walk.
UNIFORM = 0.9


@dataclass
class Walk:
    """A walk may begin with the first step, or after one that found no ascent. It lasts until rewards differ."""

    stalled: bool = True
    wandering: bool = False

    def update(self, entropy_share: float, informed: bool) -> None:
        self.wandering = (self.wandering or (self.stalled and entropy_share >= UNIFORM)) and not informed


def entropy_share(family: Family, outputs: Tensor, offsets: Tensor | None) -> float:
    """The mean entropy over that of the policy that is uniform over what the `offsets` allow."""
    most = float(family.entropy(torch.zeros_like(outputs[:1]) if offsets is None else offsets).mean())
    return float(family.entropy(outputs).mean()) / most if most > 0 else 1.0


def random_preference(family: Family, outputs: Tensor, actions: Tensor, leaning: Tensor) -> Tensor:
    """Advantages that favour the actions which a random `leaning` of the logits favours.

    Steps on them make a random walk of the logits. Each policy on the way leans somewhere for whole episodes, and so
    gets further than a uniform one, whose moves cancel.
    """
    return family.log_prob(outputs + leaning, actions) - family.log_prob(outputs, actions)
