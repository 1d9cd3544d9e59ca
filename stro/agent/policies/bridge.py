"""Any SB3 policy in the terms of `stro.trust_region`: a family, and views of the actor and the critic.

The policy's own methods are what is run and differentiated. `shortcuts.py` does the same faster for stro's policies.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from stro.agent.policies.distributions import as_sb3_actions, candidates
from stro.agent.policies.networks import structure
from stro.agent.policies.tensors import Slots, Weights, as_tensors
from stro.agent.policies.views import ModuleView, View
from stro.errors import InputError
from stro.simulation.spaces import has_images
from stro.trust_region.blocks import blocks_of, recording
from stro.trust_region.families import Family
from stro.trust_region.module_network import parameters_behind
from stro.trust_region.network import Inputs, count, take

IMAGE_CHUNK = 128
CHECKED_ROWS = 128


def _some(observations: Inputs) -> Inputs:
    # An odd stride meets every interleaved environment.
    return take(observations, slice(None, None, count(observations) // CHECKED_ROWS | 1))


def close(one: Tensor, other: Tensor) -> bool:
    return one.numel() == other.numel() and torch.allclose(one.flatten(), other.flatten().to(one), 1e-3, 1e-3)


class Bridge:
    """Actor and critic are told apart by following gradients from `example`, a batch of real observations.

    If they share weights, the value is the last column of the actor's outputs, and there is no critic's view.
    """

    family: Family
    replaces_actions = False  # whether `forward` plays something else than what it draws
    own_cnn = False  # whether its images go through stro's own network

    def __init__(self, policy: ActorCriticPolicy, example: Inputs) -> None:
        policy.set_training_mode(False)  # dropout and batch statistics would blur the KL
        self.policy, self.device, self.slots = policy, policy.device, Slots(policy)
        self._example, self._made_for = _some(example), self._layout()
        self._describe()
        names = {parameter: name for name, parameter in policy.named_parameters()}
        linear = {module: name for name, module in policy.named_modules() if type(module) is nn.Linear}
        with torch.enable_grad():
            acting = [names[p] for p in parameters_behind(self.outputs(self._example), policy)]
            with recording([block for block in blocks_of(policy) if block.module in linear]) as calls:
                values = self.values(self._example)
            self.valuing = [names[p] for p in parameters_behind(values, policy)]
        if not acting:
            raise InputError("No trainable weight of the policy bears on its actions, so there is nothing to learn.")
        self.shared = not set(acting).isdisjoint(self.valuing)
        self._moved = list(dict.fromkeys(acting + self.valuing)) if self.shared else acting
        # Everything that a roll-back restores.
        self.acting = [name for name in self.slots.names if name in self._moved or name not in self.valuing]
        self._free_std = "log_std" in acting and len(self._moved) > 1 and self._log_std_is_plain()

        # The value's last layer, and how much of a change in its bias reaches the value.
        layers: list[Any] = [block.module for block, _, _ in calls]
        heads = [m for m in layers if m.out_features == 1 and all(names[p] in self.valuing for p in m.parameters())]
        self.value_head, self.bias_slope = linear[heads[-1]] if heads else None, 0.0
        if heads and heads[-1].bias is not None:
            (slope,) = torch.autograd.grad(values, heads[-1].bias, torch.ones_like(values))
            self.bias_slope = float(slope) / len(values)
        self._actor, self._critic = self.actor_view(), self.critic_view()

    def _layout(self) -> Any:
        return structure(self.policy), [id(p) for p in self.policy.parameters() if p.requires_grad], self.policy.device

    def is_current(self, policy: nn.Module) -> bool:
        """False once the program has replaced the policy, changed its layers, or frozen or thawed weights."""
        return policy is self.policy and self._layout() == self._made_for

    @torch.no_grad()
    def _describe(self) -> None:
        """Find the distribution that really acts, and the values that go with it."""
        policy, example = self.policy, self._example

        def left_by_forward(observations: Any) -> Any:
            policy(observations)
            return policy.action_dist

        def forward_values(observations: Any) -> Tensor:
            return policy(observations)[1]

        stock = ActorCriticPolicy.predict_values, MaskableActorCriticPolicy.predict_values
        own = getattr(policy.predict_values, "__func__", None) not in stock
        trust = own or close(forward_values(example), policy.predict_values(example))
        self._values: Callable[[Any], Tensor] = policy.predict_values if trust else forward_values
        # `forward` may replace the action that it drew, and then only `evaluate_actions` scores the one played.
        for score, source in product((self._drawn, self._evaluated), (policy.get_distribution, left_by_forward)):
            for family, read in candidates(source(example), policy.action_space):
                self._distribution, self.family, self.read = source, family, read
                if self._agrees(example, score):
                    self.replaces_actions = score != self._drawn
                    return
        raise InputError(
            f"{type(policy).__name__} acts by other probabilities than its get_distribution gives, so STRO cannot "
            "bound the KL of a step. Override get_distribution to return the distribution that forward samples."
        )

    def _drawn(self, observations: Any) -> tuple[Tensor, Tensor]:
        actions, _, log_probs = self.policy(observations)
        return actions.reshape(len(actions), -1).float(), log_probs

    def _evaluated(self, observations: Any) -> tuple[Tensor, Tensor]:
        actions = self._drawn(observations)[0]
        return actions, self.policy.evaluate_actions(observations, as_sb3_actions(actions, self.policy.action_space))[1]

    def _agrees(self, observations: Inputs, score: Callable[[Any], tuple[Tensor, Tensor]]) -> bool:
        actions, log_probs = score(observations)
        with suppress(RuntimeError, TypeError, IndexError):  # the family does not even fit the shapes
            return close(self.family.log_prob(self.outputs(observations), actions), log_probs)
        return False

    @torch.no_grad()
    def describes(self, observations: Inputs) -> bool:
        """Whether the family still matches the policy here. A mask, say, may not have shown in the example."""
        return any(self._agrees(_some(observations), score) for score in (self._drawn, self._evaluated))

    @torch.no_grad()
    def is_finite_at(self, observations: Any) -> bool:
        with suppress(ValueError):  # torch's distributions check their parameters
            return bool(self.outputs(self.tensors(observations)).isfinite().all())
        return False

    @torch.no_grad()
    def _log_std_is_plain(self) -> bool:
        """Whether `log_std` is the outputs' last part as it stands, and so can take a step of its own."""
        kept, before = self.slots.read(["log_std"]), self.outputs(self._example)
        if not self.family.n_normal or kept["log_std"].shape != (self.family.n_normal,):
            return False
        self.slots.write({"log_std": kept["log_std"] - 1})
        mean, log_std = self.family.split(before - self.outputs(self._example))
        self.slots.write(kept)
        return not mean.any() and close(log_std, torch.ones_like(log_std))

    def tensors(self, observations: Any) -> Any:
        return as_tensors(observations, self.device)

    def observed(self, inputs: Inputs) -> Inputs:
        """The observations in what the policy reads."""
        return inputs

    def outputs(self, observations: Inputs) -> Tensor:
        """The family's parameters, from the weights that the policy holds."""
        return self.read(self._distribution(observations))

    def values(self, observations: Inputs) -> Tensor:
        return self._values(observations).reshape(-1, 1)

    def joint(self, observations: Inputs) -> Tensor:
        return torch.cat([self.outputs(observations), self.values(observations)], 1)

    def _module_view(self, forward: Callable[[Inputs], Tensor], moved: list[str]) -> ModuleView:
        chunk = IMAGE_CHUNK if has_images(self.policy.observation_space) else 8192
        return ModuleView(self.slots, forward, moved, take(self._example, slice(2)), chunk)

    def actor_view(self) -> View:
        moved = [name for name in self._moved if not (self._free_std and name == "log_std")]
        view = self._module_view(self.joint if self.shared else self.outputs, moved)
        view.log_std = self.slots["log_std"] if self._free_std else None
        return view

    def critic_view(self) -> View | None:
        return None if self.shared else self._module_view(self.values, self.valuing)

    def outputs_under(self, weights: Weights, observations: Inputs) -> Tensor:
        return self._actor.outputs(weights, observations)

    def state_values(self, observations: Inputs) -> Tensor:
        """Shape (N,), from the weights that the policy holds."""
        return (self._critic or self._actor).network.outputs(observations)[:, -1]
