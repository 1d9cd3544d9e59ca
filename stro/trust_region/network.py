"""Any torch function seen as a map from one flat weight vector to an (N, K) matrix of outputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Inputs = Tensor | dict[str, Tensor]
Rows = slice | Tensor
Layer = nn.Linear | nn.Conv2d

# Past this many inputs or outputs, inverting a layer's Kronecker factors costs more than it gains.
MAX_FACTOR = 4096


def each(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to arrays, or key by key to dicts of arrays."""
    if isinstance(inputs[0], dict):
        return {key: function(*(one[key] for one in inputs)) for key in inputs[0]}
    return function(*inputs)


def take(inputs: Inputs, rows: Rows) -> Inputs:
    # index_select is quicker on vectors, but would undo the channels-last layout of images.
    return each(lambda x: x[rows] if isinstance(rows, slice) or x.ndim > 2 else x.index_select(0, rows), inputs)


def count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)


def join(parts: Sequence[Inputs]) -> Inputs:
    return parts[0] if len(parts) == 1 else each(lambda *tensors: torch.cat(tensors), *parts)


def parameters_behind(outputs: Tensor, module: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters of `module` that `outputs` depend on."""
    candidates = [p for p in module.parameters() if p.requires_grad]
    if not outputs.requires_grad:
        return []
    gradients = torch.autograd.grad(outputs.sum(), candidates, allow_unused=True)
    return [p for p, gradient in zip(candidates, gradients, strict=True) if gradient is not None]


@contextmanager
def recording(layers: Sequence[Layer]) -> Iterator[list[tuple[Layer, Tensor, Tensor]]]:
    """Collect (layer, input, output) for each call of the layers."""
    calls: list[tuple[Layer, Tensor, Tensor]] = []

    def record(layer: Layer, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, arguments[0].detach(), output))
        return output.clone()  # an in-place activation must not overwrite the recorded output

    handles = [layer.register_forward_hook(record, prepend=True) for layer in layers]
    try:
        yield calls
    finally:
        for handle in handles:
            handle.remove()


def _has_kronecker_form(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return plain and max(layer.weight.flatten(1).shape) <= MAX_FACTOR
    return type(layer) is nn.Linear and max(layer.weight.shape) <= MAX_FACTOR


class Network:
    """`forward` as a function of `parameters`, which belong to `module`.

    The flat vector holds one (outputs, inputs + 1) block, bias last, for each of `layers`: the Linear and Conv2d
    layers that a pass calls once. The `loose` parameters follow. Passes run `chunk` rows at a time.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        example: Inputs,
        chunk: int = 8192,
    ) -> None:
        self.forward, self.chunk = forward, chunk
        with recording([m for m in module.modules() if _has_kronecker_form(m)]) as calls, torch.no_grad():  # type: ignore[misc]
            forward(example)
        uses = Counter(p for layer, _, _ in calls for p in layer.parameters())
        wanted = set(parameters)
        self.layers = [layer for layer, _, _ in calls if all(p in wanted and uses[p] == 1 for p in layer.parameters())]
        self.parameters = [p for layer in self.layers for p in layer.parameters()]
        self.loose = [p for p in parameters if p not in set(self.parameters)]
        self.parameters += self.loose

        self._shapes = [(len(m.weight), m.weight[0].numel() + (m.bias is not None)) for m in self.layers]
        self._sizes = [rows * columns for rows, columns in self._shapes] + [p.numel() for p in self.loose]
        self._flat = next(module.parameters()).new_zeros(sum(self._sizes))
        self._views = self.views(self._flat)

    def blocks(self, flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Views of a flat vector: a matrix for each layer, and a vector for each loose parameter."""
        pieces = flat.split_with_sizes(self._sizes)
        matrices = [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=False)]
        return matrices, list(pieces[len(matrices) :])

    def views(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat vector in the order and shapes of `parameters`."""
        matrices, vectors = self.blocks(flat)
        views = []
        for layer, matrix in zip(self.layers, matrices, strict=True):
            views.append(matrix[:, : layer.weight[0].numel()].unflatten(1, layer.weight.shape[1:]))
            if layer.bias is not None:
                views.append(matrix[:, -1])
        return views + [vector.view(p.shape) for p, vector in zip(self.loose, vectors, strict=True)]

    @torch.no_grad()
    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        torch._foreach_copy_(self._views, list(tensors))
        return self._flat.clone()

    def weights(self) -> Tensor:
        return self.flatten(self.parameters)

    @torch.no_grad()
    def move(self, start: Tensor, direction: Tensor | None = None, step: float = 0.0) -> None:
        """Set the weights to start + step·direction, in place."""
        if direction is None:
            self._flat.copy_(start)
        else:
            torch.add(start, direction, alpha=step, out=self._flat)
        torch._foreach_copy_(self.parameters, self._views)  # type: ignore[arg-type]

    def chunks(self, inputs: Inputs) -> Iterator[tuple[slice, Inputs]]:
        for start in range(0, count(inputs), self.chunk):
            rows = slice(start, start + self.chunk)
            yield rows, take(inputs, rows)

    @torch.no_grad()
    def outputs(self, inputs: Inputs) -> Tensor:
        parts = [self.forward(part) for _, part in self.chunks(inputs)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @torch.enable_grad()
    def linearize(self, inputs: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The outputs of one pass over all the rows, and a function to call once for Jᵀ·slopes."""
        outputs = self.forward(inputs)

        def pull_back(slopes: Tensor) -> Tensor:
            return self.flatten(torch.autograd.grad(outputs, self.parameters, slopes, materialize_grads=True))

        return outputs.detach(), pull_back

    def gradient(self, inputs: Inputs, slopes: Callable[[Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs, and Jᵀ·slopes, where `slopes(outputs, rows)` is an objective's gradient in those outputs."""
        parts, total = [], None
        for rows, part in self.chunks(inputs):
            outputs, pull_back = self.linearize(part)
            parts.append(outputs)
            found = pull_back(slopes(outputs, rows))
            total = found if total is None else total.add_(found)
        assert total is not None
        return parts[0] if len(parts) == 1 else torch.cat(parts), total
