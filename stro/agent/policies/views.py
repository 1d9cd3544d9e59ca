"""The actor or the critic of a policy as a `Network`, which a stage loads with the weights that it wants to study."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from stro.agent.policies.layers import CLIP, EPSILON
from stro.agent.policies.tensors import Slots, Weights
from stro.trust_region.mlp import Activation, Mlp
from stro.trust_region.module_network import ModuleNetwork
from stro.trust_region.network import Inputs, Network, each

Encoder = Callable[[Any], np.ndarray]


class View(ABC):
    """`log_std` is a Gaussian policy's free log standard deviation, which `network` reads but does not move."""

    network: Network
    log_std: Tensor | None = None
    # Whether it has its own copy of the weights, and so may work while the policy plays.
    private: ClassVar[bool]

    @abstractmethod
    def load(self, weights: Weights) -> None: ...

    @abstractmethod
    def dump(self) -> Weights:
        """A copy of the weights that `network` and `log_std` hold now."""

    @abstractmethod
    def inputs(self, observations: Inputs) -> Inputs:
        """What `network` reads, under the weights last loaded."""

    @abstractmethod
    def layer(self, name: str | None) -> int | None:
        """The place among the network's blocks of the layer with this name."""

    @contextmanager
    def in_units(self, unit: float, head: str | None) -> Iterator[None]:
        """Meanwhile the outputs, and the weights of the layer `head`, count in multiples of `unit`."""
        yield  # a plain last layer is linear, so it needs no help

    def outputs(self, weights: Weights, observations: Inputs) -> Tensor:
        self.load(weights)
        return self.network.outputs(self.inputs(observations))


class ModuleView(View):
    """Runs the policy's own code, so it borrows the policy between rollouts."""

    private = False
    network: ModuleNetwork

    def __init__(
        self, slots: Slots, forward: Callable[[Inputs], Tensor], moved: list[str], example: Inputs, chunk: int
    ) -> None:
        self.slots, self.moved, self._forward = slots, moved, forward
        self.network = ModuleNetwork(forward, slots.module, [slots[name] for name in moved], example, chunk)

    def load(self, weights: Weights) -> None:
        self.slots.write(weights)

    def dump(self) -> Weights:
        return self.slots.read(self.moved + ["log_std"] * (self.log_std is not None))

    def inputs(self, observations: Inputs) -> Inputs:
        return observations

    def layer(self, name: str | None) -> int | None:
        wanted = name and self.slots.module.get_submodule(name)
        return next((i for i, layer in enumerate(self.network.layers) if layer.module is wanted), None)

    @contextmanager
    def in_units(self, unit: float, head: str | None) -> Iterator[None]:
        layer = self.slots.module.get_submodule(head) if head else nn.Identity()
        self.network.forward = lambda inputs: self._forward(inputs) / unit
        try:
            with layer.register_forward_hook(lambda _, __, output: output * unit, prepend=True):
                yield
        finally:
            self.network.forward = self._forward


def _part_encoder(space: spaces.Space, statistics: list[Tensor]) -> Encoder:
    size = spaces.flatdim(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts = np.cumsum([0, *space.nvec[:-1]]) if isinstance(space, spaces.MultiDiscrete) else 0

        def one_hot(x: np.ndarray) -> np.ndarray:
            encoded = np.zeros((len(x), size), np.float32)
            encoded[np.arange(len(x))[:, None], x.reshape(len(x), -1).astype(int) + starts] = 1
            return encoded

        return one_hot
    if not statistics:
        return lambda x: x.astype(np.float32).reshape(-1, size)
    return standardiser(*statistics)


def standardiser(means: Tensor, variances: Tensor) -> Encoder:
    size = means.numel()
    mean, factor = (part.reshape(1, size).numpy() for part in (means, (variances + EPSILON).rsqrt()))
    low, high = np.full((1, size), -CLIP, np.float32), np.full((1, size), CLIP, np.float32)

    def standardised(x: np.ndarray) -> np.ndarray:
        z = x.astype(np.float32, copy=False).reshape(-1, size) - mean
        z *= factor
        return np.minimum(np.maximum(z, low, out=z), high, out=z)

    return standardised


def encoder(space: spaces.Space, standardised: list[str], weights: Weights) -> Encoder:
    """What SB3's preprocessing, a flattening extractor and the normaliser do, in NumPy."""
    statistics = {
        key: [weights[f"normalizer.moments.{i}.{name}"] for name in ("mean", "variance")]
        for i, key in enumerate(standardised)
    }
    if not isinstance(space, spaces.Dict):
        return _part_encoder(space, statistics.get("", []))
    parts = [(key, _part_encoder(part, statistics.get(key, []))) for key, part in space.items()]
    return lambda x: np.concatenate([encode(x[key]) for key, encode in parts], 1)


class MlpView(View):
    """A copy of the Linear layers with these `names`, from one of stro's plain policies."""

    private = True
    network: Mlp

    def __init__(self, policy: Any, names: list[str], activation: Activation, n_normal: int = 0) -> None:
        self.names, self.space, self.standardised = names, policy.observation_space, policy.normalizer.keys
        layers = [policy.get_submodule(name) for name in names]
        sizes = [layers[0].in_features, *(layer.out_features for layer in layers)]
        self.network = network = Mlp(sizes, activation, n_normal)
        self._moved: Weights = {}
        self._fixed: Weights = {}
        for name, block in zip(names, network.blocks(network.flat)[0], strict=True):
            self._moved |= {f"{name}.weight": block[:, :-1], f"{name}.bias": block[:, -1]}
        if n_normal:
            self._fixed = {"action_scale.shift": network.shift, "action_scale.scale": network.scale}
            (self._moved if policy.log_std.requires_grad else self._fixed)["log_std"] = network.tail
            self.log_std = self._moved.get("log_std")

    def load(self, weights: Weights) -> None:
        targets = self._moved | self._fixed
        torch._foreach_copy_(list(targets.values()), [weights[name] for name in targets])
        self._encode = encoder(self.space, self.standardised, weights)

    def dump(self) -> Weights:
        return {name: part.clone(memory_format=torch.contiguous_format) for name, part in self._moved.items()}

    def inputs(self, observations: Inputs) -> Tensor:
        encoded = self._encode(each(Tensor.numpy, observations))
        return torch.from_numpy(np.concatenate([encoded, np.ones((len(encoded), 1), np.float32)], 1))

    def layer(self, name: str | None) -> int | None:
        return self.names.index(name) if name in self.names else None
