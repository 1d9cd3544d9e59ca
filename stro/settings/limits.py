"""Refuse rollouts and networks that cannot fit in memory, before allocating. This module loads without torch."""

from itertools import pairwise

import numpy as np
import psutil
from gymnasium import spaces

from stro.errors import InputError
from stro.settings.schemas import MLP_WIDTHS, Settings, StroSettings
from stro.simulation.spaces import is_image, leaves

# Besides its observation, a sample holds actions, outputs, values and the like.
SAMPLE_OVERHEAD = 256
# A weight is kept many times over: in gradients, snapshots, curvature and checkpoints.
BYTES_PER_WEIGHT = 64


def check_memory(settings: Settings, observation_space: spaces.Space) -> None:
    arrays = [leaf for _, leaf in leaves(observation_space, "observation")]
    sample = SAMPLE_OVERHEAD + sum(int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in arrays)
    # A streak of rejections keeps its rollouts, and joins them for each step.
    copies = 2 * settings.max_rejections + 2 if isinstance(settings, StroSettings) else 2
    window = settings.critic_window if isinstance(settings, StroSettings) else 0
    need, memory = (settings.n_envs * settings.n_steps * copies + 2 * window) * sample, psutil.virtual_memory().total
    if need > memory:
        raise InputError(
            f"Rollouts of n_envs={settings.n_envs} by n_steps={settings.n_steps} need {need / 2**30:,.0f} GiB, "
            f"and this machine has {memory / 2**30:.0f} GiB. "
            f"Lower n_steps or n_envs{', or critic_window' * bool(window)}."
        )
    inputs = sum(spaces.flatdim(leaf) for leaf in arrays if not is_image(leaf))
    actor = MLP_WIDTHS if settings.net_arch is None else settings.net_arch
    weights = sum(a * b for widths in (actor, settings.critic_arch or actor) for a, b in pairwise((inputs, *widths)))
    if weights * BYTES_PER_WEIGHT > memory:
        raise InputError(
            f"The networks would have {weights:,} weights, too many for this machine's {memory / 2**30:.0f} GiB. "
            "Lower net_arch, or the size of the observation."
        )
