"""How many cores an environment gets. This module loads without torch."""

import os

import psutil
from gymnasium.envs.registration import EnvSpec

from stro.simulation.registry import is_atari, is_mujoco

# These step in less time than a message to a worker takes.
QUICK_MUJOCO = {"InvertedPendulum", "Reacher"}


def available_cores() -> int:
    """The physical cores that this process may use: two threads of one core gain a simulator little."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def useful_cores(spec: EnvSpec, n_envs: int) -> int:
    """The default: more than one core only for simulators that are known to be slow enough to gain."""
    if is_atari(spec):
        return min(available_cores(), n_envs)
    if not is_mujoco(spec) or spec.name in QUICK_MUJOCO:
        return 1
    # The largest share sets the pace, so use the fewest cores that give that share. Each needs two envs to gain.
    share = max(-(-n_envs // available_cores()), 2)
    return -(-n_envs // share)
