"""The `Family` that describes the distributions of a policy written for SB3."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, distributions

from stro.errors import InputError
from stro.trust_region.families import Bernoulli, Categorical, Family, Gaussian, SamplingFamily
from stro.trust_region.torch_family import TorchFamily, base_of, parameters_of


def family_for(space: spaces.Space) -> SamplingFamily:
    """The family of SB3's default distribution."""
    if isinstance(space, spaces.Discrete):
        return Categorical([int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return Categorical(space.nvec.tolist())
    return (Bernoulli if isinstance(space, spaces.MultiBinary) else Gaussian)(spaces.flatdim(space))


def as_sb3_actions(actions: Tensor, space: spaces.Space) -> Tensor:
    """From rows of floats to what PPO passes to `log_prob`."""
    return actions.long().flatten() if isinstance(space, spaces.Discrete) else actions


def _parts(distribution: Any) -> list[distributions.Distribution]:
    """The torch distributions inside one of SB3's."""
    inner = getattr(distribution, "distribution", distribution)
    parts = list(inner) if isinstance(inner, list | tuple) else [inner]
    if not all(isinstance(part, distributions.Distribution) for part in parts):
        raise InputError(
            f"STRO bounds each step by a KL divergence, and {type(distribution).__name__} has none: it keeps no "
            "torch distribution, or list of them, in its `distribution` attribute."
        )
    return parts


def _mean_and_log_std(distribution: Any) -> Tensor:
    normal: Any = base_of(_parts(distribution)[0])
    return torch.cat([normal.loc.flatten(1), normal.scale.log().flatten(1)], 1)


def _parameters(distribution: Any) -> Tensor:
    return parameters_of(_parts(distribution))


def candidates(distribution: Any, space: spaces.Space) -> Iterator[tuple[Family, Callable[[Any], Tensor]]]:
    """Families that may describe `distribution`, the quickest first, each with the reader of its outputs."""
    parts, usual = _parts(distribution), family_for(space)
    for part in parts:
        try:
            distributions.kl_divergence(part, part)
        except NotImplementedError:
            raise InputError(
                f"STRO bounds each step by a KL divergence, and torch has none for {type(part).__name__}. "
                "Give it one with torch.distributions.register_kl, or choose another distribution."
            ) from None
    if all(type(base_of(part)).__name__ == type(usual).__name__.replace("Gaussian", "Normal") for part in parts):
        yield usual, _mean_and_log_std if isinstance(usual, Gaussian) else _parameters
    scorer = copy.copy(distribution)

    def log_prob_of(parts: list[Any], actions: Tensor) -> Tensor:
        """By the policy's own `log_prob`, which may squash or rescale the actions."""
        if isinstance(scorer, distributions.Distribution):
            return parts[0].log_prob(as_sb3_actions(actions, space)).reshape(len(actions), -1).sum(1)
        scorer.distribution = parts if isinstance(scorer.distribution, list | tuple) else parts[0]
        return scorer.log_prob(as_sb3_actions(actions, space)).flatten()

    yield TorchFamily(parts, usual.n_actions, log_prob_of), _parameters
