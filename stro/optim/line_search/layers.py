"""Per-sample gradients of the autograd nodes behind common layers.

A rule takes a node, the position of a parameter among its inputs and the gradient at its output. It returns rows,
each from one sample alone, and the function that turns them, grouped as (samples, rows, ...), into the gradient
(samples, ...) that each sample sends to that input. It returns None for a use that it does not cover.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    tensors: list[Tensor]  # of the output's gradient, then of whatever else `per_sample` takes
    per_sample: Callable[..., Tensor]


def outer_products(delta: Tensor, inputs: Tensor) -> Tensor:
    return inputs.mT @ delta


def _broadcast(delta: Tensor, shape: torch.Size, factor: Tensor | None = None) -> Rows | None:
    """A parameter repeated along the leading dimensions of the output, and perhaps multiplied by a factor."""
    trailing = delta.shape[delta.dim() - len(shape) :]
    leading_ones = next((i for i, length in enumerate(shape) if length > 1), len(shape))
    if shape[leading_ones:] != trailing[leading_ones:]:
        return None
    return Rows([(delta if factor is None else delta * factor).reshape(-1, math.prod(shape))], lambda rows: rows.sum(1))


def _mm(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    return Rows([delta, node._saved_self], outer_products) if slot == 1 else None


def _addmm(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    if slot == 2 and node._saved_alpha == 1:
        return Rows([delta, node._saved_mat1], outer_products)
    return _broadcast(delta, shape) if slot == 0 and node._saved_beta == 1 else None


def _add(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    return _broadcast(delta, shape) if node._saved_alpha == 1 else None


def _mul(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    return _broadcast(delta, shape, node._saved_self if slot else node._saved_other)


def _layer_norm(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    if slot == 1:
        return _broadcast(delta, shape, (node._saved_input - node._saved_result1) * node._saved_result2)
    return _broadcast(delta, shape) if slot == 2 else None


def _group_norm(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    if slot == 0:
        return None
    if slot == 1:
        inputs = node._saved_input.reshape(len(delta), node._saved_group, -1)
        delta = delta * ((inputs - node._saved_result1[..., None]) * node._saved_result2[..., None]).reshape_as(delta)
    return _channel_sums(delta)


def _channel_sums(delta: Tensor) -> Rows:
    return Rows([delta.reshape(*delta.shape[:2], -1)], lambda rows: rows.sum((1, 3)))


def _embedding(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    if node._saved_scale_grad_by_freq:
        return None
    indices = node._saved_indices.reshape(-1, 1).long()
    padding = indices == min(node._saved_padding_idx, shape[0])  # "none" is −1, read back as an unsigned number

    def scatter(rows: Tensor, indices: Tensor) -> Tensor:
        return rows.new_zeros(len(rows), *shape).scatter_add_(1, indices.expand_as(rows), rows)

    return Rows([delta.reshape(-1, shape[1]).masked_fill(padding, 0), indices], scatter)


def _convolution(node: Any, slot: int, delta: Tensor, shape: torch.Size) -> Rows | None:
    if slot != 1:
        return _channel_sums(delta) if slot == 2 else None

    def grouped(rows: Tensor, inputs: Tensor) -> Tensor:
        """One convolution in which every sample has channel groups, and so weights, of its own."""
        samples = len(rows)
        rows, inputs = (x.transpose(0, 1).flatten(1, 2) for x in (rows, inputs))
        weights = rows.new_empty(samples * shape[0], *shape[1:])
        geometry = (node._saved_stride, node._saved_padding, node._saved_dilation, node._saved_transposed)
        return torch.ops.aten.convolution_backward(
            rows, inputs, weights, None, *geometry, node._saved_output_padding, samples * node._saved_groups,
            (False, True, False),
        )[1].reshape(samples, *shape)  # fmt: skip

    return Rows([delta, node._saved_input], grouped)


RULES = {
    "MmBackward0": _mm,
    "AddmmBackward0": _addmm,
    "AddBackward0": _add,
    "MulBackward0": _mul,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _group_norm,
    "EmbeddingBackward0": _embedding,
    "ConvolutionBackward0": _convolution,
}
