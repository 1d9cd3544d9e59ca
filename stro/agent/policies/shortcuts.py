"""Quicker bridges for stro's own policies, as long as they are as they were built. Tests hold them to `forward`."""

from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from stro.agent.policies.bridge import Bridge
from stro.agent.policies.distributions import family_for
from stro.agent.policies.layers import QuickTanh, SmallCnn
from stro.agent.policies.networks import PLAIN_EXTRACTORS, POLICIES, has_memory, structure
from stro.agent.policies.recurrent import RecurrentBridge
from stro.agent.policies.tensors import as_tensors
from stro.agent.policies.views import MlpView, View
from stro.agent.resources import prefers_bfloat16
from stro.simulation.spaces import has_images, is_image
from stro.trust_region.families import SamplingFamily
from stro.trust_region.mlp import relu, tanh
from stro.trust_region.network import Inputs

ACTIVATIONS = {QuickTanh: tanh, nn.ReLU: relu}


class OwnBridge(Bridge):
    """Calls the layers without building SB3's distributions, and runs stro's CNN in bfloat16 where that pays."""

    family: SamplingFamily

    def _describe(self) -> None:
        policy = self.policy
        self.family = family_for(policy.action_space)
        self.sde = policy.action_dist if isinstance(policy.action_dist, StateDependentNoiseDistribution) else None
        own_cnn = type(policy.features_extractor) is SmallCnn and is_image(policy.observation_space)
        self.own_cnn = own_cnn and policy.normalize_images
        self._half = self.own_cnn and prefers_bfloat16(self.device)
        if self.own_cnn:
            policy.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def describes(self, observations: Inputs) -> bool:
        return True

    def tensors(self, observations: Any) -> Any:
        found = super().tensors(observations)
        return found.contiguous(memory_format=torch.channels_last) if self.own_cnn else found

    def _features(self, observations: Any, extractor: Any) -> Tensor:
        if self._half:
            return extractor.forward_bytes(observations)  # the heads, which set the KL, stay in float32
        return extractor(preprocess_obs(observations, self.policy.observation_space, self.policy.normalize_images))

    def act(self, observations: Inputs, with_value: bool) -> tuple[Tensor, Tensor]:
        """The actor's last hidden layer, and its outputs. A value from the same features may be their last column."""
        policy = self.policy
        features = self._features(observations, policy.pi_features_extractor)
        latent = policy.mlp_extractor.forward_actor(features)
        columns = [policy.action_net(latent)]
        if self.sde:
            columns.append(0.5 * (latent.square() @ self.sde.get_std(policy.log_std).square() + self.sde.epsilon).log())
        elif self.family.n_normal:
            columns.append(policy.log_std.expand(len(latent), -1))
        if with_value:
            columns.append(policy.value_net(policy.mlp_extractor.forward_critic(features)))
        return latent, torch.cat(columns, 1)

    def outputs(self, observations: Inputs) -> Tensor:
        return self.act(observations, with_value=False)[1]

    def joint(self, observations: Inputs) -> Tensor:
        return self.act(observations, with_value=True)[1]

    def values(self, observations: Inputs) -> Tensor:
        features = self._features(observations, self.policy.vf_features_extractor)
        return self.policy.value_net(self.policy.mlp_extractor.forward_critic(features))


class PlainBridge(OwnBridge):
    """For a stack of linear layers with nothing learnt before it. On the CPU it runs in NumPy, on copies."""

    def layers(self, stack: str, last: str) -> list[str]:
        hidden = range(0, len(self.policy.mlp_extractor.get_submodule(stack)), 2)  # type: ignore[arg-type]
        return [*(f"mlp_extractor.{stack}.{i}" for i in hidden), last]

    def _copies(self, names: list[str]) -> bool:
        return self.device.type == "cpu" and all(
            self.slots[f"{n}.{p}"].requires_grad for n in names for p in ("weight", "bias")
        )

    def actor_view(self) -> View:
        if not self._copies(names := self.layers("policy_net", "action_net")):
            return super().actor_view()
        return MlpView(self.policy, names, ACTIVATIONS[self.policy.activation_fn], self.family.n_normal)

    def critic_view(self) -> View | None:
        if not self._copies(names := self.layers("value_net", "value_net")):
            return super().critic_view()
        return MlpView(self.policy, names, relu if self.policy.relu_critic else ACTIVATIONS[self.policy.activation_fn])

    def state_values(self, observations: Inputs) -> Tensor:
        if not isinstance(self._critic, MlpView):
            return super().state_values(observations)
        return self._critic.outputs({name: self.slots[name].detach() for name in self.slots.names}, observations)[:, 0]


def bridge_for(policy: Any, observations: Any) -> Bridge:
    """`observations` are a batch that the policy has met."""
    example = as_tensors(observations, policy.device)
    if has_memory(policy):
        return RecurrentBridge(policy, example)
    if type(policy) not in POLICIES.values() or structure(policy) != policy.built_as or policy.squash_output:
        return Bridge(policy, example)
    flat = type(policy.features_extractor) in PLAIN_EXTRACTORS and not has_images(policy.observation_space)
    plain = flat and not policy.use_sde and policy.activation_fn in ACTIVATIONS
    return (PlainBridge if plain and not [*policy.features_extractor.parameters()] else OwnBridge)(policy, example)
