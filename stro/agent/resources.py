"""What a model may use: device, threads and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from gymnasium import spaces
from threadpoolctl import ThreadpoolController

from stro.errors import InputError
from stro.settings.schemas import Settings, StroSettings
from stro.simulation.cores import available_cores
from stro.simulation.spaces import has_images

# Below this many weights, launching a GPU's kernels takes longer than the CPU takes for the arithmetic.
MIN_GPU_WEIGHTS = 60_000


def checked_device(name: torch.device | str) -> torch.device:
    """`auto` means the CPU until `faster_device` has seen the policy."""
    try:
        device = torch.device("cpu" if name == "auto" else name)
    except RuntimeError:
        raise InputError(f"There is no device {name!r}. Choose auto, cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"stro runs on cpu and cuda, not on {device.type}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"The device {name} was asked for, but torch finds no such GPU. Choose cpu or auto.")
    return device


def usable_device(name: torch.device | str) -> torch.device:
    """As in SB3, a program that asks for a GPU also runs on a machine without one."""
    if str(name).startswith("cuda") and not torch.cuda.is_available():
        return torch.device("cpu")
    return checked_device(name)


def faster_device(observation_space: spaces.Space, weights: int) -> torch.device:
    large = has_images(observation_space) or weights >= MIN_GPU_WEIGHTS
    return torch.device("cuda" if large and torch.cuda.is_available() else "cpu")


def default_cores(for_environments: int, settings: Settings) -> int:
    """The learned surrogate has work for a second core, however quick the environments are."""
    learned = isinstance(settings, StroSettings) and settings.surrogate != "sampled"
    return max(for_environments, min(2, available_cores())) if learned else for_environments


def prefers_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield  # setting it would empty oneDNN's cache of kernels
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Give torch `count` threads and NumPy one, then put the program's own settings back."""
    with torch_threads(count), _pools().limit(limits=1, user_api="blas"):
        yield
