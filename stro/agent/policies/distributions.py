"""The `Family` that describes the distributions of a policy written for SB3."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import Tensor, distributions, nn

from stro.errors import InputError
from stro.simulation.spaces import MixedBox, choice_sizes
from stro.trust_region.families import RULED_OUT, Bernoulli, Categorical, Family, Gaussian, Mixed, SamplingFamily
from stro.trust_region.torch_family import TorchFamily, base_of, parameters_of

USUAL_KINDS = (distributions.Normal, distributions.Categorical, distributions.Bernoulli)


class MixedDistribution(DiagGaussianDistribution):
    """Normals and choices, for a `MixedBox`. To SB3's policy it is a Gaussian whose mean also holds the logits."""

    distribution: Any

    def __init__(self, space: MixedBox) -> None:
        super().__init__(spaces.flatdim(space.continuous))
        self.sizes = space.sizes

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        log_std = super().proba_distribution_net(latent_dim, log_std_init)[1]
        return nn.Linear(latent_dim, self.action_dim + sum(self.sizes)), log_std

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Self:
        mean, *logits = mean_actions.split([self.action_dim, *self.sizes], 1)
        choices = [distributions.Categorical(logits=part) for part in logits]
        self.distribution = [distributions.Normal(mean, log_std.exp().expand_as(mean)), *choices]
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        (normal, *choices), chosen = self.distribution, actions[:, self.action_dim :].long().T
        scores = (choice.log_prob(index) for choice, index in zip(choices, chosen, strict=True))
        return sum(scores, normal.log_prob(actions[:, : self.action_dim]).sum(1))

    def entropy(self) -> Tensor:
        normal, *choices = self.distribution
        return sum((choice.entropy() for choice in choices), normal.entropy().sum(1))

    def sample(self) -> Tensor:
        return choose(self, None, deterministic=False)

    def mode(self) -> Tensor:
        return choose(self, None, deterministic=True)


def family_for(space: spaces.Space) -> SamplingFamily:
    """The family of the default distribution."""
    if isinstance(space, MixedBox):
        return Mixed(spaces.flatdim(space.continuous), space.sizes)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Categorical(choice_sizes(space))
    return (Bernoulli if isinstance(space, spaces.MultiBinary) else Gaussian)(spaces.flatdim(space))


def choose(distribution: Any, masks: Tensor | None, deterministic: bool) -> Tensor:
    """Rows of actions from one of SB3's distributions, among those that `masks` allow."""
    actions, used = [], 0
    for part in _parts(distribution):
        if isinstance(part, distributions.Normal):
            actions.append(part.loc if deterministic else part.sample())
            continue
        logits = part.logits  # type: ignore[attr-defined]
        bits = isinstance(part, distributions.Bernoulli)
        logits = torch.stack([torch.zeros_like(logits), logits], 2) if bits else logits[:, None]
        if masks is not None:
            size = logits.shape[1] * logits.shape[2]
            logits = torch.where(masks[:, used : used + size].reshape(-1, *logits.shape[1:]), logits, RULED_OUT)
            used += size
        chosen = logits.argmax(2) if deterministic else distributions.Categorical(logits=logits).sample()
        actions.append(chosen.float())
    return torch.cat(actions, 1)


def as_sb3_actions(actions: Tensor, space: spaces.Space) -> Tensor:
    """From rows of floats to what PPO passes to `log_prob`."""
    return actions.long().flatten() if isinstance(space, spaces.Discrete) else actions


def _parts(distribution: Any) -> list[distributions.Distribution]:
    """The torch distributions inside one of SB3's."""
    inner = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", distribution)
    parts = list(inner) if isinstance(inner, list | tuple) else [inner]
    if not all(isinstance(part, distributions.Distribution) for part in parts):
        raise InputError(
            f"STRO bounds each step by a KL divergence, and {type(distribution).__name__} has none: it keeps no "
            "torch distribution, or list of them, in its `distribution` attribute."
        )
    return parts


def _usual_outputs(distribution: Any) -> Tensor:
    """Means, logits, then log standard deviations."""
    first, *rest = _parts(distribution)
    if not isinstance(normal := base_of(first), distributions.Normal):
        return parameters_of([first, *rest])
    logits = [parameters_of(rest)] if rest else []
    return torch.cat([normal.loc.flatten(1), *logits, normal.scale.log().flatten(1)], 1)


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
    kinds = {kind for part in parts for kind in USUAL_KINDS if isinstance(base_of(part), kind)}
    if isinstance(space, MixedBox) and not isinstance(distribution, MixedDistribution):
        raise InputError("SB3's policies cannot take actions with discrete and continuous parts. Subclass stro's.")
    if kinds == {distributions.Categorical} and usual.sizes:  # sb3-contrib makes a choice of each bit
        yield Categorical(usual.sizes), _usual_outputs
    elif kinds:
        yield usual, _usual_outputs
    scorer = copy.copy(distribution)

    def log_prob_of(parts: list[Any], actions: Tensor) -> Tensor:
        """By the policy's own `log_prob`, which may squash or rescale the actions."""
        if isinstance(scorer, distributions.Distribution):
            return parts[0].log_prob(as_sb3_actions(actions, space)).reshape(len(actions), -1).sum(1)
        scorer.distribution = parts if isinstance(scorer.distribution, list | tuple) else parts[0]
        return scorer.log_prob(as_sb3_actions(actions, space)).flatten()

    yield TorchFamily(parts, usual.n_actions, log_prob_of), _parameters
