"""Choose the actions of one rollout, and keep the policy's outputs."""

import math
from typing import Any

import numpy as np
import torch

from stro.agent.policies.bridge import Bridge
from stro.agent.policies.recurrent import RecurrentBridge
from stro.agent.policies.shortcuts import ACTIVATIONS, OwnBridge, PlainBridge
from stro.agent.policies.views import encoder
from stro.errors import InputError
from stro.trust_region.families import SamplingFamily


class Player:
    """Runs the policy in torch. The rollout's noise is drawn at once. With `masked`, it keeps each step's `offsets`."""

    def __init__(self, bridge: Bridge, rng: np.random.Generator, n_steps: int, n_envs: int, masked: bool) -> None:
        self.bridge = bridge
        self.family: Any = bridge.family
        if isinstance(self.family, SamplingFamily):
            self.noise = self.family.draw_noise(rng, (n_steps, n_envs))
        if masked and (bridge.replaces_actions or not isinstance(self.family, SamplingFamily)):
            raise InputError(f"{type(bridge.policy).__name__} draws its actions in its own way, so it takes no masks.")
        self.outputs = np.empty((n_steps, n_envs, self.family.width + bridge.shared), np.float32)
        self.offsets = np.zeros_like(self.outputs) if masked else None
        self.follow_edits()

    def follow_edits(self) -> None:
        """Take up whatever a callback has done to the policy's weights."""

    def act(self, step: int, inputs: Any, masks: np.ndarray | None) -> np.ndarray:
        outputs = self.outputs[step]
        actions = self._fill(outputs, inputs)
        if not math.isfinite(outputs.sum()):
            raise FloatingPointError("The policy's outputs are not finite.")
        if masks is not None and self.offsets is not None:
            self.offsets[step, :, : self.family.width] = self.family.offsets(masks)
            outputs += self.offsets[step]
        elif actions is not None:
            return actions
        return self.family.sample(outputs, self.noise[step])

    @torch.no_grad()
    def _fill(self, outputs: np.ndarray, inputs: Any) -> np.ndarray | None:
        """Compute the outputs. Returns actions too, if the policy has its own way to draw them."""
        bridge, tensors = self.bridge, self.bridge.tensors(inputs)
        if not (isinstance(bridge, OwnBridge) and bridge.sde):
            outputs[:] = (bridge.joint if bridge.shared else bridge.outputs)(tensors).cpu().numpy()
            return None
        latent, found = bridge.act(tensors, with_value=bridge.shared)
        outputs[:] = found.cpu().numpy()
        return outputs[:, : self.family.n_actions] + bridge.sde.get_noise(latent).cpu().numpy()


class RecurrentPlayer(Player):
    """`next_memory` is what the policy has in mind after the last step."""

    bridge: RecurrentBridge

    @torch.no_grad()
    def _fill(self, outputs: np.ndarray, inputs: Any) -> np.ndarray:
        bridge, tensors = self.bridge, self.bridge.tensors(inputs)
        actions, distribution, _, memory = bridge.step(tensors)
        self.next_memory = memory.cpu().numpy()
        outputs[:, : self.family.width] = bridge.read(distribution).cpu().numpy()
        if bridge.shared:
            outputs[:, -1:] = bridge.values(tensors).cpu().numpy()
        return actions.cpu().numpy()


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
        self.activate = ACTIVATIONS[policy.activation_fn]
        *self.hidden, self.last = [
            (weights[f"{name}.weight"].numpy().T, weights[f"{name}.bias"].numpy()[None])
            for name in bridge.layers("policy_net", "action_net")
        ]
        names = ("action_scale.shift", "action_scale.scale", "log_std") if self.family.n_normal else ()
        self.gaussian = [weights[name].numpy()[None] for name in names]

    def _fill(self, outputs: np.ndarray, inputs: Any) -> None:
        x = self.encode(inputs)
        for weight, bias in self.hidden:
            x = x.dot(weight)
            x += bias
            self.activate(x)
        x = x.dot(self.last[0])
        if self.gaussian:
            shift, scale, log_std = self.gaussian
            outputs[:, : x.shape[1]], outputs[:, x.shape[1] :] = (x + self.last[1]) * scale + shift, log_std
        else:
            np.add(x, self.last[1], out=outputs)


def make_player(bridge: Bridge, *arguments: Any) -> Player:
    if isinstance(bridge, RecurrentBridge):
        return RecurrentPlayer(bridge, *arguments)
    return (NumpyPlayer if isinstance(bridge, PlainBridge) and bridge.device.type == "cpu" else Player)(
        bridge, *arguments
    )
