"""Keep a policy over discrete actions exploring. Each function takes a `Categorical` or a `Bernoulli`."""

import numpy as np
import torch
from torch import Tensor

from stro.trust_region.families import Family
from stro.trust_region.sampling import draw_noise


def entropy_share(family: Family, outputs: Tensor) -> float:
    """The mean entropy over that of the uniform policy."""
    most = float(family.entropy(torch.zeros_like(outputs[:1])))
    return float(family.entropy(outputs).mean()) / most if most > 0 else 1.0


def random_preference(family: Family, outputs: Tensor, actions: Tensor, rng: np.random.Generator) -> Tensor:
    """Advantages that favour the same random actions in every state.

    Steps on them make a random walk of the logits. Each policy on the way leans somewhere for whole episodes, and so
    gets further than a uniform one, whose moves cancel.
    """
    leaning = outputs + draw_noise(rng, outputs[:1])
    return family.log_prob(leaning, actions) - family.log_prob(outputs, actions)
