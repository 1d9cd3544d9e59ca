"""A policy's weights as a value, apart from the module that runs them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Parameters and buffers by name. The tensors of one are never changed in place, so values may share them.
Weights = dict[str, Tensor]


def as_tensors(observations: Any, device: torch.device) -> Any:
    """A batch of observations on a device. Images stay bytes."""
    if isinstance(observations, dict):
        return {key: as_tensors(value, device) for key, value in observations.items()}
    tensor = observations if isinstance(observations, Tensor) else torch.from_numpy(np.ascontiguousarray(observations))
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.to(one), rtol=0, atol=0, equal_nan=True)


class Slots:
    """The places in a module that hold a tensor. They are looked up at each use, since a program may refill them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        for kind, named in (("_parameters", module.named_parameters()), ("_buffers", module.named_buffers())):
            for name, _ in named:
                owner, _, key = name.rpartition(".")
                self._places[name] = getattr(module.get_submodule(owner), kind), key
        self.names = list(self._places)

    def __getitem__(self, name: str) -> Any:
        holder, key = self._places[name]
        return holder[key]

    def read(self, names: Iterable[str]) -> Weights:
        return {name: self[name].detach().clone() for name in names}

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        if weights:
            torch._foreach_copy_([self[name] for name in weights], list(weights.values()))

    @torch.no_grad()
    def changes(self, since: Weights) -> Weights:
        """The tensors that differ from `since`."""
        now, then = ([source[name].reshape(-1) for name in since] for source in (self, since))
        if not since or torch.equal(torch.cat(now), torch.cat(then)):  # one trip from a GPU, not one for each
            return {}
        return self.read(name for name, tensor in since.items() if not _equal(self[name], tensor))
