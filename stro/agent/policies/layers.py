"""The modules that STRO adds to SB3's policies."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from stro.simulation.spaces import is_image
from stro.trust_region.network import Inputs, take
from stro.trust_region.outliers import tamed

CLIP = 10.0
EPSILON = 1e-36  # only keeps 0/0 away, so that no unit is too small
# The three strided convolutions need at least this many pixels a side.
MIN_STRIDED_SIDE = 36
# What moves in a game is small and faint beside the background, so it is amplified once that is taken off.
# Each level of a byte then counts 1/64, so bfloat16 holds a pixel less a whole-numbered background exactly. That
# matters: natural steps learn to read the background's rounding errors, and float32 would play another policy.
IMAGE_GAIN = 255 / 64
BACKGROUND_FRAMES = 256


class QuickTanh(nn.Tanh):
    """tanh through the sigmoid, which torch computes several times faster on many CPUs."""

    def forward(self, input: Tensor) -> Tensor:
        return (input * 2).sigmoid_().mul(2).sub_(1)


class Moments(nn.Module):
    """Standardises an array by its running mean and variance. They change only through `absorb`."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.variance + EPSILON).rsqrt()).clamp(-CLIP, CLIP)

    def absorb(self, values: Tensor, fraction: float) -> None:
        """Go `fraction` of the way to the statistics that include `values`."""
        # Only a value that the present statistics clip can be wild, and looking for those costs far less.
        if not self.count or ((values - self.mean).square_().amax(0) > CLIP**2 * self.variance).any():
            values = tamed(values)
        share = fraction * len(values) / (self.count + len(values))
        # Centred on a sample, so that a constant entry comes out exact and stays at 0 once standardised.
        mean = values[0] + (values - values[0]).mean(0)
        shift, variance = mean - self.mean, (values - mean).square().mean(0)
        self.variance.lerp_(variance, share.float()).add_(share * (1 - share) * shift.square())
        self.mean.lerp_(mean, share.float())
        self.count += len(values)


class Normalizer(nn.Module):
    """Standardises the Box parts of an observation. Images and one-hot parts pass as they are.

    `enabled` may list the keys to standardise.
    """

    def __init__(self, space: spaces.Space, enabled: bool | list[str]) -> None:
        super().__init__()
        parts = space.items() if isinstance(space, spaces.Dict) else [("", space)]
        shapes = {key: part.shape for key, part in parts if isinstance(part, spaces.Box) and not is_image(part)}
        self.keys = list(enabled if isinstance(enabled, list) else shapes) if enabled else []
        self.moments = nn.ModuleList(Moments(shapes[key]) for key in self.keys)

    def by_key(self) -> Mapping[str, Any]:
        return dict(zip(self.keys, self.moments, strict=True))

    @property
    def unused(self) -> bool:
        return not any(moments.count for moments in self.moments)

    def before_extractor(self, _: nn.Module, arguments: tuple[Inputs]) -> Inputs:
        (observations,) = arguments
        if isinstance(observations, dict):
            return observations | {key: moments(observations[key]) for key, moments in self.by_key().items()}
        return self.moments[0](observations)

    def before_layers(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        """The same for a single array that has been flattened."""
        moments: Any = self.moments[0]
        return moments(arguments[0].reshape(-1, *moments.mean.shape)).flatten(1)

    def absorb(self, observations: Inputs, fraction: float = 1.0) -> None:
        for key, moments in self.by_key().items():
            moments.absorb(observations[key] if isinstance(observations, dict) else observations, fraction)


class Rescale(nn.Module):
    """shift + scale·output of a layer, so that its weights stay near 1 whatever the units of the actions."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shift: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)

    def after_layer(self, _: nn.Module, __: tuple[Tensor], output: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.scale, output)


class SmallCnn(BaseFeaturesExtractor):
    """The Nature CNN at half its width, with a last convolution of 32 channels. Small images get small kernels.

    After `take_backgrounds`, it sees each image less the mean image.
    """

    shift: Tensor
    gain: Tensor

    def __init__(self, observation_space: spaces.Box, features_dim: int = 256, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim)
        if len(observation_space.shape or ()) != 3:
            raise ValueError(f"CnnPolicy needs images, not {observation_space}. Use MlpPolicy or MultiInputPolicy.")
        channels, *sides = observation_space.shape
        if min(sides) >= MIN_STRIDED_SIDE:
            convolutions = [nn.Conv2d(channels, 16, 8, 4), nn.Conv2d(16, 32, 4, 2), nn.Conv2d(32, 32, 3)]
        else:
            stride = 1 if max(sides) <= 8 else 2
            convolutions = [nn.Conv2d(channels, 16, 3, stride, 1), nn.Conv2d(16, 32, 3, 2, 1)]
        self.cnn = nn.Sequential(*(m for layer in convolutions for m in (layer, nn.ReLU(inplace=True))), nn.Flatten())
        with torch.no_grad():
            size = self.cnn(torch.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(size, features_dim), nn.ReLU(inplace=True))
        self.register_buffer("shift", torch.zeros(1, *observation_space.shape))
        self.register_buffer("gain", torch.ones(()))

    @property
    def is_blank(self) -> bool:
        return bool(self.gain == 1)

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(torch.addcmul(self.shift, observations, self.gain)))

    def forward_bytes(self, frames: Tensor) -> Tensor:
        """The same from raw frames, in bfloat16 on the CPU, with two passes over the pixels in place of five."""
        pixels = frames.contiguous(memory_format=torch.channels_last).bfloat16()
        torch.add(self.shift.bfloat16(), pixels, alpha=float(self.gain) / 255, out=pixels)
        with torch.autocast("cpu"):
            return self.linear(self.cnn(pixels)).float()


def small_cnns(policy: nn.Module) -> list[SmallCnn]:
    return [module for module in policy.modules() if isinstance(module, SmallCnn)]


@torch.no_grad()
def take_backgrounds(policy: Any, observations: Inputs) -> None:
    """Give each blank `SmallCnn` of an SB3 policy the mean of its images among `observations`."""

    def take_background(cnn: SmallCnn, arguments: tuple[Tensor]) -> None:
        cnn.gain.fill_(IMAGE_GAIN)
        cnn.shift.copy_((255 * arguments[0].mean(0)).round() * (-IMAGE_GAIN / 255))

    handles = [cnn.register_forward_pre_hook(take_background) for cnn in small_cnns(policy) if cnn.is_blank]
    if handles:
        # The later rows, since a stack of frames starts out padded with black.
        policy.extract_features(take(observations, slice(-BACKGROUND_FRAMES, None)))
    for handle in handles:
        handle.remove()


class SmallCombined(BaseFeaturesExtractor):
    """For Dict observations: a `SmallCnn` for each image, beside the other parts flattened."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256) -> None:
        sizes = [cnn_output_dim if is_image(part) else spaces.flatdim(part) for part in observation_space.values()]
        super().__init__(observation_space, sum(sizes))
        self.extractors = nn.ModuleDict(
            {
                key: SmallCnn(part, cnn_output_dim) if is_image(part) else nn.Flatten()  # type: ignore[arg-type]
                for key, part in observation_space.items()
            }
        )

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return torch.cat([extractor(observations[key]) for key, extractor in self.extractors.items()], 1)
