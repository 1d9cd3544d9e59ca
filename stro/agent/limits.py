"""Refuse rollouts that cannot fit in memory, before anything is allocated. This module loads without torch."""

import numpy as np
import psutil
from gymnasium import spaces

from stro.agent.settings import Settings, StroSettings
from stro.errors import InputError
from stro.simulation.spaces import leaves

# Besides its observation, a sample holds actions, outputs, values and the like.
SAMPLE_OVERHEAD = 256


def check_rollout_memory(settings: Settings, observation_space: spaces.Space) -> None:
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
