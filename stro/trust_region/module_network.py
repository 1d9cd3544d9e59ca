"""Any torch function as a `Network`, by automatic differentiation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from stro.trust_region.network import Divergence, Inputs, Network, Operator, count, join

Layer = nn.Linear | nn.Conv2d
# Every position of an image is a sample of a convolution's input, so a few images are enough.
PATCH_IMAGES = 16


def parameters_behind(outputs: Tensor, module: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters of `module` that `outputs` depend on."""
    candidates = [p for p in module.parameters() if p.requires_grad]
    if not outputs.requires_grad:
        return []
    gradients = torch.autograd.grad(outputs.sum(), candidates, allow_unused=True, retain_graph=True)
    return [p for p, gradient in zip(candidates, gradients, strict=True) if gradient is not None]


@contextmanager
def recording(layers: Sequence[nn.Module]) -> Iterator[list[tuple[Layer, Tensor, Tensor]]]:
    """Collect (layer, input, output) for each call of the layers."""
    calls: list[tuple[Layer, Tensor, Tensor]] = []

    def record(layer: Layer, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, arguments[0].detach(), output))
        return output.clone()  # an in-place activation must not overwrite the recorded output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record, prepend=True))
        yield calls


def _has_kronecker_form(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    else:
        plain = type(layer) is nn.Linear
    return plain and isinstance(layer.weight, nn.Parameter)  # pruning and weight norm compute the weight


def _rows(layer: Layer, inputs: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
    dtype = layer.weight.dtype
    if isinstance(layer, nn.Conv2d):
        images = inputs[:PATCH_IMAGES].to(dtype)
        inputs = unfold(images, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
        signals = signals.movedim(1, -1)
    inputs, signals = inputs.flatten(0, -2).to(dtype), signals.flatten(0, -2).to(dtype)
    return inputs if layer.bias is None else pad(inputs, (0, 1), value=1.0), signals


class ModuleNetwork(Network):
    """`forward` as a function of `parameters`, which belong to `module`. Moving the weights moves the module's.

    `layers` are the Linear and Conv2d layers that a pass calls and that share no weight. The rest is `loose`.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        example: Inputs,
        chunk: int = 8192,
    ) -> None:
        self.forward = forward
        with recording([m for m in module.modules() if _has_kronecker_form(m)]) as calls, torch.no_grad():
            forward(example)
        called, wanted = dict.fromkeys(layer for layer, _, _ in calls), set(parameters)
        owners = Counter(p for layer in called for p in layer.parameters())
        self.layers = [layer for layer in called if all(p in wanted and owners[p] == 1 for p in layer.parameters())]
        self.parameters = [p for layer in self.layers for p in layer.parameters()]
        self.loose = [p for p in parameters if p not in set(self.parameters)]
        self.parameters += self.loose
        shapes = [(len(m.weight), m.weight[0].numel() + (m.bias is not None)) for m in self.layers]
        super().__init__(shapes, [p.numel() for p in self.loose], next(module.parameters()), chunk)
        self._views = self.views(self.flat)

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
        return self.flat.clone()

    def weights(self) -> Tensor:
        return self.flatten(self.parameters)

    @torch.no_grad()
    def move(self, start: Tensor, direction: Tensor | None = None, step: float = 0.0) -> None:
        super().move(start, direction, step)
        torch._foreach_copy_(self.parameters, self._views)  # type: ignore[arg-type]

    @torch.no_grad()
    def _outputs(self, inputs: Inputs) -> Tensor:
        return self.forward(inputs)

    @torch.enable_grad()
    def linearize(self, inputs: Inputs) -> tuple[Tensor, Operator]:
        outputs = self.forward(inputs)

        def pull_back(slopes: Tensor) -> Tensor:
            return self.flatten(torch.autograd.grad(outputs, self.parameters, slopes, materialize_grads=True))

        return outputs.detach(), pull_back

    @torch.enable_grad()
    def signals(self, inputs: Inputs, score: Operator) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        """The calls of one layer are taken to be independent, as the positions of a convolution are."""
        with recording(self.layers) as calls:
            outputs = self.forward(inputs)
        calls = [call for call in calls if call[2].requires_grad]
        sources = [output for _, _, output in calls] + self.loose
        signals = torch.autograd.grad(outputs, sources, score(outputs.detach()), materialize_grads=True)
        rows: dict[Layer, list[tuple[Tensor, Tensor]]] = {}
        for (layer, seen, _), signal in zip(calls, signals, strict=False):
            rows.setdefault(layer, []).append(_rows(layer, seen, signal))
        # A layer that this pass did not reach has no curvature.
        found = [rows.get(m) or [(self.flat.new_zeros(1, i), self.flat.new_zeros(1, o))] for m, (o, i) in self._shaped]
        return [(join([a for a, _ in each]), join([g for _, g in each])) for each in found], list(signals[len(calls) :])

    @property
    def _shaped(self) -> Iterator[tuple[Layer, tuple[int, int]]]:
        return zip(self.layers, self.shapes, strict=True)

    def fisher(self, inputs: Inputs, divergence: Divergence) -> Operator:
        parts = [part for _, part in self.chunks(inputs)]

        @lru_cache(maxsize=1)  # a batch of one chunk builds its graph once, and a larger one never holds them all
        @torch.enable_grad()
        def gradients(chunk: int) -> tuple[Tensor, ...]:
            outputs = self.forward(parts[chunk])
            distance = divergence(outputs.detach(), outputs).sum() / count(inputs)
            return torch.autograd.grad(distance, self.parameters, create_graph=True, materialize_grads=True)

        def product(vector: Tensor) -> Tensor:
            total, pieces = torch.zeros_like(vector), self.views(vector)
            for chunk in range(len(parts)):
                images = torch.autograd.grad(
                    gradients(chunk), self.parameters, pieces, retain_graph=True, materialize_grads=True
                )
                total += self.flatten(images)
            return total

        return product
