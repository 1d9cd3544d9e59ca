"""Choose the actions of one rollout with one of stro's policies, and keep its outputs."""

import math
from typing import Any

import numpy as np
import torch

from stro.agent.policies.shortcuts import ACTIVATIONS, OwnBridge, PlainBridge
from stro.agent.policies.views import encoder
from stro.trust_region.families import Gaussian


class Player:
    """Runs the policy's layers in torch. The rollout's noise is drawn at once."""

    def __init__(self, bridge: OwnBridge, rng: np.random.Generator, n_steps: int, n_envs: int) -> None:
        self.bridge, self.family = bridge, bridge.family
        self.noise = self.family.draw_noise(rng, (n_steps, n_envs))
        self.outputs = np.empty((n_steps, n_envs, self.family.width + bridge.shared), np.float32)
        self.follow_edits()

    def follow_edits(self) -> None:
        """Take up whatever a callback has done to the policy's weights."""

    def act(self, step: int, observations: Any) -> np.ndarray:
        actions = self._act(step, observations)
        if not math.isfinite(self.outputs[step].sum()):
            raise FloatingPointError("The policy's outputs are not finite.")
        return actions

    @torch.no_grad()
    def _act(self, step: int, observations: Any) -> np.ndarray:
        bridge = self.bridge
        latent, outputs = bridge.act(bridge.tensors(observations), with_value=bridge.shared)
        self.outputs[step] = outputs.cpu().numpy()
        if bridge.sde:
            return self.outputs[step, :, : self.family.n_actions] + bridge.sde.get_noise(latent).cpu().numpy()
        return self.family.sample(self.outputs[step], self.noise[step])


class NumpyPlayer(Player):
    """Reads a plain MLP's weights where they lie, in NumPy, whose calls cost a fraction of torch's on a small batch."""

    bridge: PlainBridge
    _read_from: list[tuple[int, int]] | None = None

    def follow_edits(self) -> None:
        bridge, policy = self.bridge, self.bridge.policy
        tensors = [bridge.slots[name] for name in bridge.acting]
        if self._read_from == (places := [(tensor.data_ptr(), tensor._version) for tensor in tensors]):
            return
        self._read_from = places
        weights = {name: tensor.detach() for name, tensor in zip(bridge.acting, tensors, strict=True)}
        self.encode = encoder(policy.observation_space, policy.normalizer.keys, weights)  # type: ignore[union-attr,arg-type]
        self.activate = ACTIVATIONS[policy.activation_fn].apply
        *self.hidden, self.last = [
            (weights[f"{name}.weight"].numpy().T, weights[f"{name}.bias"].numpy()[None])
            for name in bridge.layers("policy_net", "action_net")
        ]
        names = ("action_scale.shift", "action_scale.scale", "log_std") if isinstance(self.family, Gaussian) else ()
        self.gaussian = [weights[name].numpy()[None] for name in names]

    def _act(self, step: int, observations: Any) -> np.ndarray:
        x, outputs = self.encode(observations), self.outputs[step]
        for weight, bias in self.hidden:
            x = x.dot(weight)
            x += bias
            self.activate(x)
        x = x.dot(self.last[0])
        if not self.gaussian:
            return self.family.sample(np.add(x, self.last[1], out=outputs), self.noise[step])
        shift, scale, log_std = self.gaussian
        mean = (x + self.last[1]) * scale + shift
        outputs[:, : mean.shape[1]], outputs[:, mean.shape[1] :] = mean, log_std
        return mean + np.exp(log_std) * self.noise[step]


def make_player(bridge: OwnBridge, rng: np.random.Generator, n_steps: int, n_envs: int) -> Player:
    in_numpy = isinstance(bridge, PlainBridge) and bridge.device.type == "cpu"
    return (NumpyPlayer if in_numpy else Player)(bridge, rng, n_steps, n_envs)
