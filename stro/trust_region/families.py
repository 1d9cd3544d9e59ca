"""Action distributions as pure functions of a network's outputs.

Outputs have shape (N, K), and a family reads only its first `width` columns. Log-probability, entropy and KL
are summed over action dimensions, which gives one figure per row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Family(ABC):
    width: int
    n_actions: int

    @abstractmethod
    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Actions have shape (N, n_actions)."""

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old ‖ new)."""

    @abstractmethod
    def entropy(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """R·noise for each row, where R Rᵀ is the Fisher matrix in the outputs. Noise has shape (N, width)."""


class SamplingFamily(Family):
    """One that can also choose actions in NumPy, as a rollout's short cut does at every step."""

    @abstractmethod
    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """The randomness that `sample` needs, for a whole rollout at once."""

    @abstractmethod
    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Actions of shape (N, n_actions)."""


class Gaussian(SamplingFamily):
    """Independent normals: the means, then the log standard deviations."""

    def __init__(self, n_actions: int) -> None:
        self.n_actions, self.width = n_actions, 2 * n_actions

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.n_actions], outputs[:, self.n_actions : self.width]

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = self.split(outputs)
        z = (actions - mean) / log_std.exp()
        return -torch.addcmul(log_std, z, z, value=0.5).sum(1) - self.n_actions * HALF_LOG_TWO_PI

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = self.split(old), self.split(new)
        narrowing, shift = old_log_std - log_std, (old_mean - mean) / log_std.exp()
        return (0.5 * torch.addcmul(torch.expm1(2 * narrowing), shift, shift) - narrowing).sum(1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return self.split(outputs)[1].sum(1) + self.n_actions * (0.5 + HALF_LOG_TWO_PI)

    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        for_mean, for_std = self.split(noise)
        return torch.cat([for_mean / self.split(outputs)[1].exp(), math.sqrt(2) * for_std], 1)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self.n_actions), dtype=np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return outputs[:, : self.n_actions] + np.exp(outputs[:, self.n_actions : self.width]) * noise


class Categorical(SamplingFamily):
    """Independent choices among `sizes[i]` options each: their logits side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self.n_actions, self.width = len(sizes), sum(sizes)

    def _log_probs(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs[:, part].log_softmax(1) for part in self.parts], 1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        columns = actions.long() + torch.tensor([part.start for part in self.parts], device=actions.device)
        return self._log_probs(outputs).gather(1, columns).sum(1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        log_p = self._log_probs(old)
        return (log_p.exp() * (log_p - self._log_probs(new))).sum(1)

    def entropy(self, outputs: Tensor) -> Tensor:
        log_p = self._log_probs(outputs)
        return -(log_p.exp() * log_p).sum(1)

    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        p = self._log_probs(outputs).exp()
        scaled = p.sqrt() * noise
        return torch.cat([scaled[:, i] - p[:, i] * scaled[:, i].sum(1, keepdim=True) for i in self.parts], 1)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.width)).astype(np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        scores = outputs[:, : self.width] + noise
        actions = np.empty((len(outputs), self.n_actions), np.int64)
        for column, part in enumerate(self.parts):
            actions[:, column] = scores[:, part].argmax(1)
        return actions


class Bernoulli(SamplingFamily):
    """Independent bits: one logit each."""

    def __init__(self, n_actions: int) -> None:
        self.n_actions = self.width = n_actions

    def _cross_entropy(self, ones: Tensor, outputs: Tensor) -> Tensor:
        logits = outputs[:, : self.width]
        return -(ones * logsigmoid(logits) + (1 - ones) * logsigmoid(-logits)).sum(1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return -self._cross_entropy(actions, outputs)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return self._cross_entropy(old[:, : self.width].sigmoid(), new) - self.entropy(old)

    def entropy(self, outputs: Tensor) -> Tensor:
        return self._cross_entropy(outputs[:, : self.width].sigmoid(), outputs)

    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        logits = outputs[:, : self.width]
        return (logits.sigmoid() * (-logits).sigmoid()).sqrt() * noise

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.logistic(size=(*shape, self.width)).astype(np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return (outputs[:, : self.width] + noise > 0).astype(np.float32)
