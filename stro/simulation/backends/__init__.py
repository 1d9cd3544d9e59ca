"""The back ends, and the one place that chooses among them."""

from gymnasium.envs.registration import EnvSpec

from stro.simulation.backends.atari import Atari
from stro.simulation.backends.mujoco.backend import MujocoBatch
from stro.simulation.backends.processes import Processes
from stro.simulation.backends.protocol import Backend
from stro.simulation.backends.vectorised import Vectorised

# The last plays anything.
BACKENDS: tuple[type[Backend], ...] = (Atari, MujocoBatch, Vectorised, Processes)


def backend_for(spec: EnvSpec, training: bool = True) -> type[Backend]:
    """The fastest back end that plays the task as `spec` describes it."""
    return next(backend for backend in BACKENDS if backend.plays(spec, training))
