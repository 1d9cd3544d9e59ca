"""How many cores an environment gets. This module loads without torch."""

import os

import psutil
from gymnasium.envs.registration import EnvSpec

from stro.simulation.backends import backend_for


def available_cores() -> int:
    """The physical cores that this process may use: two threads of one core gain a simulator little."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def useful_cores(spec: EnvSpec, n_envs: int) -> int:
    """The default: more than one core only for simulators that are known to be slow enough to gain."""
    return backend_for(spec).useful_cores(spec, n_envs, available_cores())
