"""Write a policy as one ONNX file, from raw observation to env-ready action."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.distributions import Distribution

from stro.agent.algorithm import STRO
from stro.agent.policies.networks import has_memory
from stro.errors import InputError
from stro.files import replacing
from stro.runs.class_lists import with_arguments
from stro.runs.config import RunOptions
from stro.runs.extras import output_file, require_extra
from stro.runs.fit import take_frame_layout
from stro.runs.graph import DeterministicPolicy, torch_dtype
from stro.simulation.masks import KEY, mask_reader
from stro.simulation.normalizations import Normalization
from stro.simulation.spaces import Leaf, SpaceAdapter, choice_sizes, is_image
from stro.simulation.survey import survey

if TYPE_CHECKING:
    import onnx

OPSET = 18
STATE = ("hidden", "cell")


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


def _is_masked(model: STRO) -> bool:
    if model.masks == "auto" and model.env is not None:
        return mask_reader(model.env, model.adapter, "auto") is not None
    return model.masks is True or (model.masks == "auto" and model.learnt_with_masks)


def _convert(model: STRO, normalizations: list[Normalization]) -> "onnx.ModelProto":
    adapter, masked = model.adapter, _is_masked(model)
    policy: Any = getattr(model.policy, "_orig_mod", model.policy)
    source = SpaceAdapter(normalizations[0].space, adapter.raw_action_space) if normalizations else adapter
    # Two rows, since torch takes an axis of length 1 to be fixed.
    observations = {
        _name("observation", leaf): torch.zeros(2, *(leaf.raw.shape or ()), dtype=torch_dtype(leaf.raw))
        for leaf in source.observation_leaves.values()
    }
    masks, state = {}, {}
    if masked and KEY not in adapter.observation_leaves:
        masks[KEY] = torch.ones(2, sum(choice_sizes(adapter.action_space)), dtype=torch.bool)
    if has_memory(policy):
        layers, _, size = policy.lstm_hidden_state_shape
        state = {f"state/{part}": torch.zeros(layers, 2, size) for part in STATE}
    batch = torch.export.Dim("batch")
    with _quiet(), _unchecked_distributions():
        program: Any = torch.onnx.export(
            DeterministicPolicy(policy, adapter, normalizations, masked).eval(),
            tuple(list(group.values()) for group in (observations, masks, state)),
            input_names=[*observations, *masks, *state],
            output_names=[*(_name("action", leaf) for leaf in adapter.action_leaves), *(f"next_{n}" for n in state)],
            dynamic_shapes=([{0: batch}] * len(observations), [{0: batch}] * len(masks), [{1: batch}] * len(state)),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    graph = program.model_proto
    for part in (graph.graph, *graph.graph.node):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    values = [*graph.graph.input, *graph.graph.output, *graph.graph.value_info]
    axes = [axis for value in values for axis in value.type.tensor_type.shape.dim]
    for axis in [axis for axis in axes if axis.dim_param == axes[0].dim_param]:
        axis.dim_param = "batch"  # the exporter loses the name when a group of inputs is empty
    return graph


def _describe(value: "onnx.ValueInfoProto") -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = value.type.tensor_type
    shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{value.name}: {tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"


def export_onnx(model: STRO, file: str | os.PathLike[str], raw: bool = True, note: str = "") -> list[str]:
    """Replace `file` atomically. Returns a line for each input and output, with its type and shape.

    With `raw`, the file also does what VecNormalize or NormalizeObservation did in training. Without it, the file
    takes what `predict` takes. `note` becomes its doc_string.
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
    graph.doc_string = note
    with replacing(path) as target:
        target.write(graph.SerializeToString())
    return [_describe(value) for value in (*graph.graph.input, *graph.graph.output)]


def _wrapping_note(options: RunOptions) -> list[str]:
    notes = []
    if options.wrappers:
        listed = ", ".join(f"{name} {arguments or ''}".strip() for name, arguments in with_arguments(options.wrappers))
        notes.append(f"The wrappers are not in the file. It reads and acts on the environment inside {listed}.")
    if options.frame_stack > 1:
        notes.append(
            f"The frame stack is not in the file. Give it the last {options.frame_stack} observations, the oldest "
            "first, joined along an image's channels or else the last axis, with zeros before the episode's start."
        )
    return notes


def export_run(options: RunOptions | None, model: STRO, file: str | os.PathLike[str]) -> list[str]:
    """`export_onnx`, with what is known of the environment. The last lines say what the file leaves to its caller."""
    if options is None:
        return export_onnx(model, file)
    shapes = [leaf.raw.shape for leaf in model.adapter.observation_leaves.values() if is_image(leaf.raw)]
    if any(shape[0] == min(shape) for shape in shapes):  # the channels may have been moved there
        with suppress(InputError):  # a run can be exported on a machine that lacks its environment
            take_frame_layout(model, survey(options.spec).observation_space)
    notes = _wrapping_note(options)
    return export_onnx(model, file, note="\n".join(notes)) + notes
