"""Write a policy as one ONNX file, from raw observation to env-ready action."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn
from torch.distributions import Distribution

from stro.agent.algorithm import STRO
from stro.errors import InputError
from stro.files import replacing
from stro.runs.extras import output_file, require_extra
from stro.simulation.normalizations import Normalization
from stro.simulation.spaces import Leaf, SpaceAdapter, is_image

if TYPE_CHECKING:
    import onnx

OPSET = 18


def _torch_dtype(space: spaces.Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


class DeterministicPolicy(nn.Module):
    """`predict(deterministic=True)` in tensor operations alone, with one batch for each array of the two spaces."""

    def __init__(self, policy: BasePolicy, adapter: SpaceAdapter, normalizations: list[Normalization]) -> None:
        super().__init__()
        self.policy, self.adapter, self.normalizations = policy, adapter, normalizations
        self.moments = [step.pooled() for step in normalizations]

    def forward(self, raw: list[Tensor]) -> list[Tensor]:
        leaves = self.adapter.observation_leaves
        parts: Any = {key: self._observation(key, value) for key, value in zip(leaves, raw, strict=True)}
        actions = self._in_range(self.policy._predict(parts.get("", parts), deterministic=True))
        actions = actions.split([leaf.size for leaf in self.adapter.action_leaves], 1)
        return [_raw_action(leaf, action) for leaf, action in zip(self.adapter.action_leaves, actions, strict=True)]

    def _observation(self, key: str, value: Tensor) -> Tensor:
        leaf, space = self.adapter.observation_leaves[key], self.policy.observation_space
        for step, moments in zip(self.normalizations, self.moments, strict=True):
            if found := moments.get(leaf.name):
                mean, deviation = torch.tensor(found.mean), torch.tensor(np.sqrt(found.var + step.epsilon))
                value = ((value.double() - mean) / deviation).float().clamp(-step.clip, step.clip)
        shape = (space[key] if key else space).shape or ()  # type: ignore[index]
        if is_image(leaf.raw):
            return value if shape == leaf.raw.shape else value.permute(0, 3, 1, 2)
        if isinstance(leaf.raw, spaces.Discrete | spaces.MultiDiscrete):
            value = value.long() - torch.tensor(leaf.offset)
        else:
            value = value.float()
        return value.reshape(-1, *shape)

    def _in_range(self, actions: Tensor) -> Tensor:
        """In the policy's own space, with shape (batch, entries)."""
        space: Any = self.adapter.action_space
        actions = actions.reshape(-1, int(np.prod(space.shape)))
        if not isinstance(space, spaces.Box):
            return actions.long()
        low, high = torch.tensor(space.low.ravel()), torch.tensor(space.high.ravel())
        actions = (low + (actions + 1) / 2 * (high - low)) if self.policy.squash_output else actions
        return actions.to(low.dtype).maximum(low).minimum(high)


def _raw_action(leaf: Leaf, action: Tensor) -> Tensor:
    action, dtype = action.reshape(-1, *(leaf.raw.shape or ())), _torch_dtype(leaf.raw)
    if not action.is_floating_point():
        return (action + torch.tensor(leaf.offset)).to(dtype)
    return (action if dtype.is_floating_point else action.round()).to(dtype)


def _name(role: str, leaf: Leaf) -> str:
    return f"{role}/{leaf.name}" if leaf.path else role


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns and logs about its own internals, which the user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Their checks branch on the data, which a graph cannot."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _convert(model: STRO, normalizations: list[Normalization]) -> "onnx.ModelProto":
    adapter = model.adapter
    source = SpaceAdapter(normalizations[0].space, adapter.raw_action_space) if normalizations else adapter
    leaves = source.observation_leaves.values()
    # Two rows, since torch takes an axis of length 1 to be fixed.
    example = [torch.zeros(2, *(leaf.raw.shape or ()), dtype=_torch_dtype(leaf.raw)) for leaf in leaves]
    batch = torch.export.Dim("batch")
    with _quiet(), _unchecked_distributions():
        program: Any = torch.onnx.export(
            DeterministicPolicy(getattr(model.policy, "_orig_mod", model.policy), adapter, normalizations).eval(),
            (example,),
            input_names=[_name("observation", leaf) for leaf in leaves],
            output_names=[_name("action", leaf) for leaf in adapter.action_leaves],
            dynamic_shapes=([{0: batch} for _ in leaves],),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    graph = program.model_proto
    for part in (graph.graph, *graph.graph.node):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return graph


def _describe(value: "onnx.ValueInfoProto") -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = value.type.tensor_type
    shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{value.name}: {tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"


def export_onnx(model: STRO, file: str | os.PathLike[str], raw: bool = True) -> list[str]:
    """Replace `file` atomically. Returns a line for each input and output, with its type and shape.

    With `raw`, the file also does what VecNormalize or NormalizeObservation did in training. Without it, the file
    takes what `predict` takes.
    """
    path = output_file(file, ".onnx")
    require_extra("onnx", "onnx", "onnxscript")
    if model.device.type != "cpu":
        raise InputError('Export works on the CPU. Save the model, and load it with device="cpu".')
    normalizations = model.normalizations if raw else []
    if blocker := next((step.behind for step in normalizations if step.behind), None):
        raise InputError(
            f"The policy was trained on normalised observations that then passed through {blocker}, which a file "
            "cannot repeat. Train with the normalisation last, or call export_onnx(model, file, raw=False) for a "
            "file that takes the wrapped observations."
        )
    graph = _convert(model, normalizations)
    with replacing(path) as target:
        target.write(graph.SerializeToString())
    return [_describe(value) for value in (*graph.graph.input, *graph.graph.output)]
