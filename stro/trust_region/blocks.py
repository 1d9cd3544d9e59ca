"""The parts of a torch module whose curvature has Kronecker form, and what they read and give in a pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, unfold

# Every position of an image is a sample of a convolution's input, so a few images are enough.
PATCH_IMAGES = 16


@dataclass(frozen=True, eq=False)
class Block:
    """An affine map inside `module`. Its `parameters`, side by side, are one matrix with the bias last."""

    module: nn.Module
    parameters: tuple[nn.Parameter, ...]
    spare: nn.Parameter | None = None  # an LSTM's second bias, which can do nothing that the first cannot

    @property
    def columns(self) -> list[int]:
        return [p[0].numel() for p in self.parameters]

    def rows(self, inputs: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of one call, with a 1 for the bias, and the gradient in its outputs, as rows."""
        layer, dtype = self.module, self.parameters[0].dtype
        if isinstance(layer, nn.Conv2d):
            images = inputs[:PATCH_IMAGES].to(dtype)
            inputs = unfold(images, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
            signals = signals.movedim(1, -1)
        inputs, signals = inputs.flatten(0, -2).to(dtype), signals.flatten(0, -2).to(dtype)
        return pad(inputs, (0, sum(self.columns) - inputs.shape[1]), value=1.0), signals


Call = tuple[Block, Tensor, Tensor]  # with its input and its output


def _blocks(layer: Any) -> list[Block]:
    if type(layer) is nn.LSTM and layer.bias and not (layer.bidirectional or layer.proj_size or layer.batch_first):
        return [Block(layer, tuple(weights[:3]), weights[3]) for weights in layer.all_weights]
    if type(layer) is nn.Conv2d:
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    else:
        plain = type(layer) is nn.Linear
    # Pruning and weight norm compute the weight.
    return [Block(layer, tuple(layer.parameters()))] if plain and isinstance(layer.weight, nn.Parameter) else []


def blocks_of(module: nn.Module) -> list[Block]:
    return [block for layer in module.modules() for block in _blocks(layer)]


def _unrolled(levels: list[Block], inputs: Tensor, state: tuple[Tensor, Tensor], calls: list[Call]) -> Any:
    """What nn.LSTM computes, one step at a time, since its fused kernel hides the gates."""
    steps, last = list(inputs), []
    for block, hidden, cell in zip(levels, *state, strict=True):
        matrix, bias = torch.cat(block.parameters[:2], 1), block.parameters[2] + block.spare  # type: ignore[operator]
        for t, step in enumerate(steps):
            gates = linear(read := torch.cat([step, hidden], 1), matrix, bias)
            calls.append((block, read.detach(), gates))
            write, keep, content, show = gates.chunk(4, 1)
            cell = keep.sigmoid() * cell + write.sigmoid() * content.tanh()
            steps[t] = hidden = show.sigmoid() * cell.tanh()
        last.append((hidden, cell))
    return torch.stack(steps), tuple(torch.stack(parts) for parts in zip(*last, strict=True))


@contextmanager
def recording(blocks: Sequence[Block]) -> Iterator[list[Call]]:
    """Collect each call of the blocks."""
    calls: list[Call] = []
    by_module: dict[nn.Module, list[Block]] = {}
    for block in blocks:
        by_module.setdefault(block.module, []).append(block)

    def record(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        if not isinstance(layer, nn.LSTM):
            calls.append((by_module[layer][0], arguments[0].detach(), output))
            return output.clone()  # an in-place activation must not overwrite the recorded output
        match arguments:
            case (Tensor(ndim=3) as inputs, (hidden, cell)) if len(by_module[layer]) == layer.num_layers:
                return _unrolled(by_module[layer], inputs, (hidden, cell), calls)
        return output

    with ExitStack() as hooks:
        for layer in by_module:
            hooks.enter_context(layer.register_forward_hook(record, prepend=True))
        yield calls
