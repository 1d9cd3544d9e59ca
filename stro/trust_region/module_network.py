"""Any torch function as a `Network`, by automatic differentiation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from stro.trust_region.blocks import Block, blocks_of, recording
from stro.trust_region.network import Divergence, Inputs, Network, Operator, count, join


def parameters_behind(outputs: Tensor, module: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters of `module` that `outputs` depend on."""
    candidates = [p for p in module.parameters() if p.requires_grad]
    if not outputs.requires_grad:
        return []
    gradients = torch.autograd.grad(outputs.sum(), candidates, allow_unused=True, retain_graph=True)
    return [p for p, gradient in zip(candidates, gradients, strict=True) if gradient is not None]


class ModuleNetwork(Network):
    """`forward` as a function of `parameters`, which belong to `module`. Moving the weights moves the module's.

    `layers` are the blocks that a pass uses and that share no weight. The rest is `loose`.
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
        with recording(blocks_of(module)) as calls, torch.no_grad():
            forward(example)
        called, wanted = dict.fromkeys(layer for layer, _, _ in calls), set(parameters)
        owners = Counter(p for layer in called for p in layer.parameters)
        self.layers = [layer for layer in called if all(p in wanted and owners[p] == 1 for p in layer.parameters)]
        self.parameters = [p for layer in self.layers for p in layer.parameters]
        covered = {*self.parameters, *(layer.spare for layer in self.layers)}
        self.loose = [p for p in parameters if p not in covered]
        self.parameters += self.loose
        shapes = [(len(layer.parameters[0]), sum(layer.columns)) for layer in self.layers]
        super().__init__(shapes, [p.numel() for p in self.loose], next(module.parameters()), chunk)
        self._views = self.views(self.flat)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat vector in the order and shapes of `parameters`."""
        matrices, vectors = self.blocks(flat)
        views = [
            part.view(p.shape)
            for layer, matrix in zip(self.layers, matrices, strict=True)
            for p, part in zip(layer.parameters, matrix.split(layer.columns, 1), strict=True)
        ]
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
        rows: dict[Block, list[tuple[Tensor, Tensor]]] = {}
        for (layer, seen, _), signal in zip(calls, signals, strict=False):
            rows.setdefault(layer, []).append(layer.rows(seen, signal))
        # A layer that this pass did not reach has no curvature.
        found = [rows.get(m) or [(self.flat.new_zeros(1, i), self.flat.new_zeros(1, o))] for m, (o, i) in self._shaped]
        return [(join([a for a, _ in each]), join([g for _, g in each])) for each in found], list(signals[len(calls) :])

    @property
    def _shaped(self) -> Iterator[tuple[Block, tuple[int, int]]]:
        return zip(self.layers, self.shapes, strict=True)

    def fisher(self, inputs: Inputs, divergence: Divergence) -> Operator:
        parts = list(self.chunks(inputs))

        @lru_cache(maxsize=1)  # a batch of one chunk builds its graph once, and a larger one never holds them all
        @torch.enable_grad()
        def gradients(chunk: int) -> tuple[Tensor, ...]:
            rows, part = parts[chunk]
            outputs = self.forward(part)
            distance = divergence(outputs.detach(), outputs, rows).sum() / count(inputs)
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
