"""An SB3 policy in the terms of `stro.trust_region`: a family, and networks for the actor and the critic."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_obs_shape, preprocess_obs
from torch import Tensor

from stro.agent.layers import NUMPY_ACTIVATIONS, Normalizer, Rescale, SmallCnn, small_cnns
from stro.agent.policies import PLAIN_EXTRACTORS, POLICIES
from stro.agent.resources import prefers_bfloat16
from stro.simulation.spaces import has_images, is_image
from stro.trust_region.families import Bernoulli, Categorical, Family, Gaussian
from stro.trust_region.network import Inputs, Network, parameters_behind

IMAGE_CHUNK = 128


def family_for(space: spaces.Space) -> Family:
    if isinstance(space, spaces.Discrete):
        return Categorical([int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return Categorical(space.nvec.tolist())
    return (Bernoulli if isinstance(space, spaces.MultiBinary) else Gaussian)(spaces.flatdim(space))


class Heads:
    """If actor and critic share weights, `critic` is None and the value is the last column of the actor's outputs."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy, self.device, self.space = policy, policy.device, policy.observation_space
        self.family = family_for(policy.action_space)
        self.normalizer: Normalizer = policy.normalizer  # type: ignore[assignment]
        self.value_scale: Rescale = policy.value_scale  # type: ignore[assignment]
        self.sde = policy.action_dist if isinstance(policy.action_dist, StateDependentNoiseDistribution) else None
        self.log_std = policy.log_std if isinstance(self.family, Gaussian) and not self.sde else None
        self._made_for = self._layout()
        self.own_cnn = type(policy.features_extractor) is SmallCnn and is_image(self.space) and policy.normalize_images
        self._half = self.own_cnn and prefers_bfloat16(self.device)
        if self.own_cnn:
            policy.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        policy.set_training_mode(False)
        example = self.tensors(self._blank_observations())
        with torch.enable_grad():
            acting = parameters_behind(self._policy_outputs(example), policy)
            valuing = parameters_behind(self.values(example), policy)
        self.shared = not set(acting).isdisjoint(valuing)
        moved = list(dict.fromkeys(acting + valuing)) if self.shared else acting
        chunk = IMAGE_CHUNK if has_images(self.space) else 8192
        forward = self._joint_outputs if self.shared else self._policy_outputs
        self.actor = Network(forward, policy, [p for p in moved if p is not self.log_std], example, chunk)
        self.critic = None if self.shared else Network(self._unit_values, policy, valuing, example, chunk)
        # Everything that a roll-back restores.
        self.behaviour: list[Tensor] = [*moved, *self.normalizer.buffers()]
        self.behaviour += [buffer for cnn in small_cnns(policy) for buffer in cnn.buffers()]

    @property
    def is_plain_mlp(self) -> bool:
        """Whether the actor is stro's own stack of linear layers, with nothing learnt before it and no gSDE."""
        policy = self.policy
        own = type(policy) in POLICIES.values() and type(policy.features_extractor) in PLAIN_EXTRACTORS
        flat = not has_images(self.space) and not any(True for _ in policy.features_extractor.parameters())
        return own and flat and not self.sde and policy.activation_fn in NUMPY_ACTIVATIONS

    @property
    def value_bias(self) -> Tensor | None:
        """The bias of the value's head, unless it has none or that is frozen."""
        bias = getattr(self.policy.value_net, "bias", None)
        return bias if bias is not None and bias.requires_grad else None

    def _layout(self) -> list[tuple[int, bool]]:
        return [(id(p), p.requires_grad) for p in self.policy.parameters()]

    def is_current(self) -> bool:
        return self._layout() == self._made_for

    def _blank_observations(self) -> Any:
        shapes = get_obs_shape(self.space)
        if isinstance(shapes, dict):
            return {key: np.zeros((2, *shape), self.space[key].dtype) for key, shape in shapes.items()}  # type: ignore[index]
        return np.zeros((2, *shapes), self.space.dtype)

    def tensors(self, observations: Any) -> Any:
        """A batch of observations on the policy's device. Images stay bytes."""
        if isinstance(observations, dict):
            return {key: self.tensors(value) for key, value in observations.items()}
        tensor = torch.from_numpy(np.ascontiguousarray(observations))
        tensor = tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)
        return tensor.contiguous(memory_format=torch.channels_last) if self.own_cnn else tensor

    def _features(self, observations: Any, extractor: Any) -> Tensor:
        if self._half:
            return extractor.forward_bytes(observations)  # the heads, which set the KL, stay in float32
        return extractor(preprocess_obs(observations, self.space, self.policy.normalize_images))

    def latent(self, observations: Inputs) -> Tensor:
        return self.policy.mlp_extractor.forward_actor(self._features(observations, self.policy.pi_features_extractor))

    def from_latent(self, latent: Tensor) -> Tensor:
        outputs = self.policy.action_net(latent)
        if self.sde:
            variance = latent.square() @ self.sde.get_std(self.policy.log_std).square() + self.sde.epsilon
            return torch.cat([outputs, 0.5 * variance.log()], 1)
        return outputs if self.log_std is None else torch.cat([outputs, self.log_std.expand_as(outputs)], 1)

    def _policy_outputs(self, observations: Inputs) -> Tensor:
        return self.from_latent(self.latent(observations))

    def values(self, observations: Inputs) -> Tensor:
        features = self._features(observations, self.policy.vf_features_extractor)
        return self.policy.value_net(self.policy.mlp_extractor.forward_critic(features))

    def _unit_values(self, observations: Inputs) -> Tensor:
        return self.values(observations) / self.value_scale.scale

    def joint(self, observations: Inputs) -> tuple[Tensor, Tensor]:
        """The actor's latent, and the outputs with the value as their last column."""
        features = self._features(observations, self.policy.features_extractor)
        latent, for_value = self.policy.mlp_extractor(features)
        return latent, torch.cat([self.from_latent(latent), self.policy.value_net(for_value)], 1)

    def _joint_outputs(self, observations: Inputs) -> Tensor:
        return self.joint(observations)[1]

    def state_values(self, observations: Inputs) -> Tensor:
        """Shape (N,), in the rewards' units, without gradients."""
        if self.critic is None:
            return self.actor.outputs(observations)[:, -1]
        return self.critic.outputs(observations)[:, 0] * self.value_scale.scale

    def snapshot(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self.behaviour]

    @torch.no_grad()
    def restore(self, snapshot: list[Tensor]) -> None:
        torch._foreach_copy_(self.behaviour, snapshot)

    def matches(self, snapshot: list[Tensor]) -> bool:
        return all(
            torch.equal(now, then) or torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)
            for now, then in zip(self.behaviour, snapshot, strict=True)
        )
