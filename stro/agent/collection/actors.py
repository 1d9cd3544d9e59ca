"""Choose actions during a rollout. An actor is made for one rollout, and holds that rollout's outputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from stro.agent.heads import Heads
from stro.agent.layers import CLIP, EPSILON, NUMPY_ACTIVATIONS, Moments

LOW, HIGH = np.float32(-CLIP), np.float32(CLIP)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


class Actor:
    """Runs any policy, in torch."""

    def __init__(self, heads: Heads, rng: np.random.Generator, n_steps: int, n_envs: int) -> None:
        self.heads, self.family = heads, heads.family
        self.noise = self.family.draw_noise(rng, (n_steps, n_envs))
        self.outputs = np.empty((n_steps, n_envs, self.family.width + heads.shared), np.float32)
        self.reload()

    def reload(self) -> None:
        """Take up a change in the policy's weights."""

    @torch.no_grad()
    def act(self, step: int, observations: Any) -> np.ndarray:
        heads, inputs = self.heads, self.heads.tensors(observations)
        if heads.shared:
            latent, outputs = heads.joint(inputs)
        else:
            outputs = heads.from_latent(latent := heads.latent(inputs))
        self.outputs[step] = _array(outputs)
        if heads.sde:
            return self.outputs[step, :, : self.family.n_actions] + _array(heads.sde.get_noise(latent))
        return self.family.sample(self.outputs[step], self.noise[step])


def _encoder(space: spaces.Space, moments: Moments | None) -> Callable[[np.ndarray], np.ndarray]:
    """What SB3's preprocessing, the normaliser and a flattening extractor do to one part of an observation."""
    size = spaces.flatdim(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts = np.cumsum([0, *space.nvec[:-1]]) if isinstance(space, spaces.MultiDiscrete) else 0

        def one_hot(x: np.ndarray) -> np.ndarray:
            encoded = np.zeros((len(x), size), np.float32)
            encoded[np.arange(len(x))[:, None], x.reshape(len(x), -1) + starts] = 1
            return encoded

        return one_hot
    if moments is None:
        return lambda x: x.astype(np.float32).reshape(-1, size)
    mean, factor = _array(moments.mean).reshape(1, size), _array((moments.variance + EPSILON).rsqrt()).reshape(1, size)
    return lambda x: np.minimum(np.maximum((x.astype(np.float32).reshape(-1, size) - mean) * factor, LOW), HIGH)


class NumpyActor(Actor):
    """Runs a plain MLP in NumPy, whose calls cost a fraction of torch's on a batch this small."""

    def reload(self) -> None:
        policy, moments = self.heads.policy, self.heads.normalizer.by_key()
        if isinstance(space := self.heads.space, spaces.Dict):
            parts = [(key, _encoder(part, moments.get(key))) for key, part in space.items()]
            self.encode = lambda x: np.concatenate([encode(x[key]) for key, encode in parts], 1)
        else:
            self.encode = _encoder(space, moments.get(""))
        layers = [*list(policy.mlp_extractor.policy_net)[::2], policy.action_net]
        *self.hidden, (weight, bias) = [(_array(m.weight).T.copy(), _array(m.bias)[None].copy()) for m in layers]  # type: ignore[arg-type]
        self.activation = NUMPY_ACTIVATIONS[policy.activation_fn]
        if self.heads.log_std is not None:
            shift, scale = (_array(part) for part in policy.action_scale.buffers())  # type: ignore[union-attr]
            weight = np.hstack([weight * scale, np.zeros_like(weight)])
            bias = np.hstack([shift + scale * bias, _array(self.heads.log_std)[None]])
        self.last = weight, bias

    def act(self, step: int, observations: Any) -> np.ndarray:
        x = self.encode(observations)
        for weight, bias in self.hidden:
            x = self.activation(x.dot(weight) + bias)
        outputs = np.add(x.dot(self.last[0]), self.last[1], out=self.outputs[step])
        return self.family.sample(outputs, self.noise[step])


def make_actor(heads: Heads, rng: np.random.Generator, n_steps: int, n_envs: int) -> Actor:
    return (NumpyActor if heads.is_plain_mlp else Actor)(heads, rng, n_steps, n_envs)
