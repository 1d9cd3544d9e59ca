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
# Added to the logit of a choice that is ruled out. Its probability is then exactly 0, and 0·∞ cannot arise.
RULED_OUT = -1e9


class Family(ABC):
    width: int
    n_actions: int
    # Normal entries of the action. Their means are the first columns, and their log standard deviations the last.
    n_normal = 0
    # The number of options of each discrete entry, where its logits are known. A mask has a column for each option.
    sizes: Sequence[int] = ()

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the log standard deviations."""
        return outputs[:, : self.n_normal], outputs[:, self.width - self.n_normal : self.width]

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

    def offsets(self, masks: np.ndarray) -> np.ndarray:
        """What to add to the outputs so that only the options that are true in `masks` can be chosen."""
        offsets = np.zeros((len(masks), self.width), np.float32)
        offsets[:, self.n_normal : self.width - self.n_normal][~masks] = RULED_OUT
        return offsets

    @abstractmethod
    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """The randomness that `sample` needs, for a whole rollout at once."""

    @abstractmethod
    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Actions of shape (N, n_actions)."""


class Gaussian(SamplingFamily):
    """Independent normals: the means, then the log standard deviations."""

    def __init__(self, n_actions: int) -> None:
        self.n_actions, self.n_normal, self.width = n_actions, n_actions, 2 * n_actions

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
        self.sizes, self.n_actions, self.width = sizes, len(sizes), sum(sizes)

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
        self.sizes, self.n_actions, self.width = [2] * n_actions, n_actions, n_actions

    def offsets(self, masks: np.ndarray) -> np.ndarray:
        return RULED_OUT * (masks[:, ::2].astype(np.float32) - masks[:, 1::2])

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


class Mixed(SamplingFamily):
    """Normals and choices, all independent: the means, the logits, then the log standard deviations.

    An action holds the continuous entries, then the choices.
    """

    def __init__(self, n_normal: int, sizes: Sequence[int]) -> None:
        self.normal, self.choices, self.n_normal, self.sizes = Gaussian(n_normal), Categorical(sizes), n_normal, sizes
        self.n_actions, self.width = n_normal + len(sizes), 2 * n_normal + sum(sizes)
        self._logits = slice(n_normal, self.width - n_normal)

    def _normal(self, outputs: Tensor) -> Tensor:
        return torch.cat(self.split(outputs), 1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        continuous = self.normal.log_prob(self._normal(outputs), actions[:, : self.n_normal])
        return continuous + self.choices.log_prob(outputs[:, self._logits], actions[:, self.n_normal :])

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        continuous = self.normal.kl(self._normal(old), self._normal(new))
        return continuous + self.choices.kl(old[:, self._logits], new[:, self._logits])

    def entropy(self, outputs: Tensor) -> Tensor:
        return self.normal.entropy(self._normal(outputs)) + self.choices.entropy(outputs[:, self._logits])

    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        for_mean, for_std = self.normal.split(self.normal.fisher_root(self._normal(outputs), self._normal(noise)))
        for_logits = self.choices.fisher_root(outputs[:, self._logits], noise[:, self._logits])
        return torch.cat([for_mean, for_logits, for_std], 1)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return np.concatenate([part.draw_noise(rng, shape) for part in (self.normal, self.choices)], -1)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        n = self.n_normal
        continuous = outputs[:, :n] + np.exp(outputs[:, self.width - n : self.width]) * noise[:, :n]
        choices = self.choices.sample(outputs[:, self._logits], noise[:, n:])
        return np.concatenate([continuous, choices], 1, dtype=np.float32)
