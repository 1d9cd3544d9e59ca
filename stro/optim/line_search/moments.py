"""The gradient of a mean of per-sample losses, and its variance, from the losses' autograd graph alone.

A parameter that only feeds nodes in `layers.RULES` gets its per-sample gradients from one ordinary backward pass.
That needs each row of such a node to reach one loss only, which a second pass with unequal weights on the losses
checks at every call. Any other parameter takes a vectorised backward pass per loss: always right, but m times dearer.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .layers import RULES, Rows, outer_products

CHUNK_ELEMENTS = 2**23  # about the most numbers that per-sample gradients hold at once

_Consumers = dict[Any, list[tuple[Any, int]]]


class _Use(NamedTuple):
    """A node that takes a parameter, or its transpose, as input number `slot`."""

    node: Any
    slot: int
    transposed: bool


class _Output(NamedTuple):
    """The gradient at a node's output. Its rows run sample by sample, or take turns as in (time, sample, feature)."""

    gradient: Tensor
    interleaved: bool


class BatchGradient:
    """`mean` is g = mean_j ∇l_j for `losses` (m,), shaped like each parameter."""

    def __init__(self, losses: Tensor, parameters: Sequence[Tensor]) -> None:
        self._losses, self._parameters = losses, parameters
        self._weights, self._probe_weights = _loss_weights(len(losses), losses.dtype, losses.device)
        own_part = _without_common_terms(losses)
        self._root = own_part or losses
        self._consumers = _consumers(own_part.node if own_part else losses.grad_fn)
        leaves = {id(node.variable): node for node in self._consumers if hasattr(node, "variable")}
        self._uses = {i: _uses(leaves[id(p)], self._consumers) for i, p in enumerate(parameters) if id(p) in leaves}
        nodes = dict.fromkeys(use.node for uses in self._uses.values() for use in uses)
        self._edges = [GradientEdge(node, 0) for node in nodes]
        found = _backward(self._root, [*parameters, *self._edges], self._weights)
        self._own_mean, self._deltas = _dense(found[: len(parameters)], parameters), found[len(parameters) :]
        self.mean = _dense(_backward(losses, parameters, self._weights), parameters) if own_part else self._own_mean

    @torch.no_grad()
    def variances(self) -> list[Tensor]:
        """var g = (mean_j (∇l_j)² − g²) / (m − 1), elementwise. Call it before the parameters change."""
        samples = len(self._losses)
        probes = _backward(self._root, self._edges, self._weights * self._probe_weights) if self._edges else ()
        outputs = {
            edge.node: _separable(delta, probe, self._probe_weights)
            for edge, delta, probe in zip(self._edges, self._deltas, probes, strict=True)
        }
        variances: dict[int, Tensor] = {}
        for i, uses in self._uses.items():
            terms = [term for use in uses if (term := _by_sample(use, outputs[use.node], self._parameters[i], samples))]
            if terms and len(terms) == len(uses):
                variances[i] = _layer_variance(terms, uses, self._own_mean[i], samples)
        if rest := [i for i in self._uses if i not in variances]:
            size = sum(math.prod(output.shape) for node in self._consumers for output in node._input_metadata)
            parameters, means = [self._parameters[i] for i in rest], [self.mean[i] for i in rest]
            variances.update(zip(rest, _general_variances(self._losses, parameters, means, size), strict=True))
        return [variances[i] if i in variances else torch.zeros_like(p) for i, p in enumerate(self._parameters)]


@lru_cache(maxsize=8)
def _loss_weights(samples: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The weights of a mean, and shuffled signed powers of two: scaling by those adds no rounding error."""
    powers = torch.tensor([sign * 2.0**k for sign in (1, -1) for k in range(-4, 5)], device="cpu")
    generator = torch.Generator().manual_seed(0)
    order = torch.rand(samples // len(powers) + 1, len(powers), generator=generator, device="cpu").argsort()
    probe = powers[order.flatten()[:samples]].to(device, dtype)
    return torch.full_like(probe, 1 / samples), probe


def _backward(root: Any, inputs: Sequence[Any], weights: Tensor, batched: bool = False) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(
        [root], inputs, [weights], retain_graph=True, allow_unused=True, is_grads_batched=batched
    )


def _dense(gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(p) if g is None else (g.to_dense() if g.is_sparse else g)
        for g, p in zip(gradients, parameters, strict=True)
    ]


def _without_common_terms(losses: Tensor) -> GradientEdge | None:
    """The `own` of `losses = own + scalar`, if so made: a regulariser shifts all gradients and adds no variance."""
    node: Any = losses.grad_fn
    own = None
    while node.name() == "AddBackward0" and node._saved_alpha == 1 and all(n for n, _ in node.next_functions):
        vectors = [(n, i) for n, i in node.next_functions if math.prod(n._input_metadata[i].shape) > 1]
        if len(vectors) != 1:
            break
        own = GradientEdge(*vectors[0])
        node = own.node
    return own


def _consumers(root: Any) -> _Consumers:
    """For each node of the graph, the (node, input slot) pairs that take its result."""
    consumers: _Consumers = {root: []}
    pending = [root]
    while pending:
        node = pending.pop()
        for slot, (source, _) in enumerate(node.next_functions):
            if source is not None:
                if source not in consumers:
                    pending.append(source)
                consumers.setdefault(source, []).append((node, slot))
    return consumers


def _uses(leaf: Any, consumers: _Consumers) -> list[_Use]:
    """Every use of a parameter, or none if one of them has no rule."""
    uses = []
    for node, slot in consumers[leaf]:
        if node.name() == "TBackward0" and leaf.variable.dim() == 2:
            uses += [_Use(*consumer, True) for consumer in consumers[node]]
        else:
            uses.append(_Use(node, slot, False))
    return uses if all(use.node.name() in RULES for use in uses) else []


def _separable(delta: Tensor | None, probe: Tensor | None, weights: Tensor) -> _Output | None:
    """Rows that belong to loss j alone scale with its weight. Batch statistics and reordering break that."""
    samples = len(weights)
    if delta is None or probe is None or delta.numel() % samples:
        return None
    for interleaved in (False, True):
        width = delta.shape[-1] if interleaved else delta.numel() // samples
        if width and delta.numel() % (samples * width) == 0:
            rows = delta.reshape(-1, samples, width)
            rescaled = probe.reshape_as(rows) / weights[:, None]
            if torch.equal(rescaled, rows) or torch.dist(rescaled, rows) <= 1e-5 * torch.linalg.vector_norm(rows):
                return _Output(delta, interleaved)
    return None


def _by_sample(use: _Use, output: _Output | None, parameter: Tensor, samples: int) -> Rows | None:
    """The rows of one use, grouped as (samples, rows, ...)."""
    if output is None:
        return None
    shape = parameter.shape[::-1] if use.transposed else parameter.shape
    rows = RULES[use.node.name()](use.node, use.slot, output.gradient, shape)
    if rows is None or len(rows.tensors[0]) % samples:
        return None
    if not output.interleaved:
        return rows._replace(tensors=[x.reshape(samples, -1, *x.shape[1:]) for x in rows.tensors])
    if rows.tensors[0].shape[1:] != output.gradient.shape[-1:]:
        return None
    return rows._replace(tensors=[x.reshape(-1, samples, x.shape[1]).transpose(0, 1) for x in rows.tensors])


def _layer_variance(terms: list[Rows], uses: list[_Use], gradient: Tensor, samples: int) -> Tensor:
    """The rows give s_j = ∇l_j / m, so var g = (m Σ_j s_j² − g²) / (m − 1)."""
    first_term = terms[0]
    if len(terms) == 1 and first_term.per_sample is outer_products and first_term.tensors[0].shape[1] == 1:
        # The square of an outer product is the outer product of the squares: no s_j is ever formed.
        delta, inputs = (x.square().squeeze(1) for x in first_term.tensors)
        left, right = (delta, inputs) if uses[0].transposed else (inputs, delta)
        squares = gradient.square().addmm_(left.T, right, beta=-1 / (samples - 1), alpha=samples / (samples - 1))
        return squares.clamp_min_(0)
    squares = gradient.square().mul_(-1 / (samples - 1))
    chunk = max(1, CHUNK_ELEMENTS // gradient.numel())
    for first in range(0, samples, chunk):
        parts = []
        for term, use in zip(terms, uses, strict=True):
            part = term.per_sample(*(x[first : first + chunk] for x in term.tensors))
            if use.transposed:
                part = part.reshape(-1, *gradient.shape[::-1]).mT
            parts.append(part.reshape(-1, *gradient.shape))
        squares.add_(sum(parts[1:], parts[0]).square().sum(0), alpha=samples / (samples - 1))
    return squares.clamp_min_(0)


def _general_variances(losses: Tensor, parameters: list[Tensor], means: list[Tensor], graph_size: int) -> list[Tensor]:
    """Each backward pass in flight may hold `graph_size` numbers, so that sets how many run together."""
    samples = len(losses)
    variances = [torch.zeros_like(p) for p in parameters]
    indices = torch.arange(samples, device=losses.device)
    for chosen in indices.split(max(1, CHUNK_ELEMENTS // graph_size)):
        rows = _backward(losses, parameters, (chosen[:, None] == indices).to(losses.dtype), batched=True)
        for variance, per_sample, mean in zip(variances, rows, means, strict=True):
            if per_sample is not None:
                variance.add_((per_sample - mean).square_().sum(0), alpha=1 / (samples * (samples - 1)))
    return variances
