"""Any torch distribution that has a KL divergence, as a `Family` of its own parameters."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution, kl_divergence

from stro.trust_region.families import Family

# Each says what another argument of the same distribution says.
REDUNDANT = {"probs", "covariance_matrix", "precision_matrix"}


def _inner(distribution: Distribution) -> Distribution | None:
    """What a wrapper wraps. Fixed wrappers change neither the KL nor the Fisher matrix."""
    wraps = isinstance(distribution, Independent) or type(distribution) is TransformedDistribution
    return distribution.base_dist if wraps else None  # type: ignore[attr-defined]


def base_of(distribution: Distribution) -> Distribution:
    return base_of(inner) if (inner := _inner(distribution)) else distribution


def _arguments(distribution: Distribution) -> dict[str, Tensor]:
    base = base_of(distribution)
    return {name: getattr(base, name) for name in base.arg_constraints if name not in REDUNDANT}


def parameters_of(parts: Sequence[Distribution]) -> Tensor:
    """The outputs of a `TorchFamily`. A logit of −∞ becomes finite, so that 0·∞ cannot arise."""
    tensors = [tensor for part in parts for tensor in _arguments(part).values()]
    return torch.cat([tensor.reshape(len(tensor), -1).float().clamp(min=-1e30) for tensor in tensors], 1)


def _per_row(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.reshape(len(part), -1).sum(1) for part in values]).sum(0)


class TorchFamily(Family):
    """Independent parts like the `examples`, which are batches. `log_prob_of(parts, actions)` scores actions."""

    def __init__(
        self, examples: Sequence[Distribution], n_actions: int, log_prob_of: Callable[[list[Any], Tensor], Tensor]
    ) -> None:
        self.examples, self.n_actions, self.log_prob_of = examples, n_actions, log_prob_of
        self._shapes = [{name: value.shape[1:] for name, value in _arguments(part).items()} for part in examples]
        self._sizes = [shape.numel() for shapes in self._shapes for shape in shapes.values()]
        self.width = sum(self._sizes)

    def _bases(self, outputs: Tensor) -> list[Distribution]:
        columns, bases = iter(outputs[:, : self.width].split(self._sizes, 1)), []
        for example, shapes in zip(self.examples, self._shapes, strict=True):
            # A subclass may have any constructor, so take torch's own class behind it.
            kind = next(k for k in type(base_of(example)).__mro__ if k.__module__.startswith("torch.distributions"))
            arguments = {name: next(columns).reshape(len(outputs), *shape) for name, shape in shapes.items()}
            bases.append(kind(**arguments, validate_args=False))
        return bases

    def _wrapped(self, base: Distribution, example: Any) -> Distribution:
        if not (inner := _inner(example)):
            return base
        if isinstance(example, Independent):
            return Independent(self._wrapped(base, inner), example.reinterpreted_batch_ndims, validate_args=False)
        return TransformedDistribution(self._wrapped(base, inner), example.transforms, validate_args=False)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return self.log_prob_of(list(map(self._wrapped, self._bases(outputs), self.examples)), actions)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return _per_row(list(map(kl_divergence, self._bases(old), self._bases(new))))

    def entropy(self, outputs: Tensor) -> Tensor:
        """Before any transform, and 0 where torch has no formula."""
        entropies = [outputs.new_zeros(len(outputs))]
        for base in self._bases(outputs):
            with suppress(NotImplementedError):
                entropies.append(base.entropy())
        return _per_row(entropies)

    @torch.enable_grad()
    def fisher_root(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """The score of a fresh sample, whose covariance is the Fisher matrix. `noise` only seeds the draw."""
        outputs = outputs[:, : self.width].detach().requires_grad_()
        with torch.random.fork_rng(devices=[outputs.device] if outputs.is_cuda else []):
            torch.manual_seed(hash(float(noise[0, 0])) % 2**32)
            total = _per_row([base.log_prob(base.sample()) for base in self._bases(outputs)]).sum()
        return torch.autograd.grad(total, outputs)[0]
