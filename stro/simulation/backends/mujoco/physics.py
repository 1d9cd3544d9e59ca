"""Many simulations of one model, on `mujoco.batch.Batch`."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from stro.simulation.backends.mujoco.pacing import Pacer

STATE = mujoco.mjtState.mjSTATE_INTEGRATION


@cache
def _profiler_clock() -> ctypes.c_void_p:
    """MuJoCo's `mjcb_time`. The Python bindings fill it with a clock that they can clear but not put back."""
    if os.name != "posix":
        return ctypes.c_void_p()  # Windows finds no symbol through a library that merely links to it
    return ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._functions.__file__), "mjcb_time")


class Simulations:
    """A Batch with its fields as plain attributes, and with the contact forces that Gymnasium adds after a step."""

    def __init__(self, model: Any, count: int, threads: int, fields: Sequence[str]) -> None:
        self._with_forces = "cfrc_ext" in fields
        # An MjData for each thread stays in the cache, but only one for each simulation keeps its contacts.
        self._batch = batch = Batch(model, count, threads, persistent=self._with_forces)
        self.model, self.state, self.ctrl = model, batch.state, batch.bind("ctrl")
        self.motion = batch.state[:, 1 : 1 + model.nq + model.nv]
        vars(self).update({name: batch.bind(name) for name in ("qpos", "qvel", *fields) if name != "cfrc_ext"})
        if self._with_forces:
            self.cfrc_ext = np.zeros((count, model.nbody, 6))
            self._contacts, self._scratch = batch.bind("ncon"), mujoco.MjData(model)
        self._clock = _profiler_clock()

    def step(self, substeps: int) -> None:
        # Reading the profiler's clock takes up to a third of a step, and nobody can see these simulations' timers.
        clock, self._clock.value = self._clock.value, None
        try:
            self._batch.step(None, substeps)
        finally:
            self._clock.value = clock
        if self._with_forces:
            self._add_forces()

    def _add_forces(self) -> None:
        data, forces = self._scratch, self._scratch.cfrc_ext
        for i, contacts in enumerate(self._contacts.tolist()):
            if contacts:
                self._batch.get_data(i, data)
                mujoco.mj_rnePostConstraint(self.model, data)
            self.cfrc_ext[i] = forces if contacts else 0


class Physics:
    """`sim` shows the simulations after the last step. The threads that took it make no difference to them."""

    def __init__(self, model: Any, count: int, threads: int, fields: Sequence[str], substeps: int) -> None:
        self.sim = self._alone = Simulations(model, count, 1, fields)
        self._together = Simulations(model, count, threads, fields) if threads > 1 else None
        self._pacer, self._model, self._substeps = Pacer(), model, substeps
        self._before = self.sim.state.copy()

    @staticmethod
    def takes(model: Any) -> bool:
        """Whether the state vector is all of a simulation, and contacts are its only external forces."""
        return not (model.nplugin or model.nflex or model.neq or model.opt.enableflags)

    def step(self, controls: np.ndarray) -> None:
        self.sim.ctrl[:] = controls
        self._before[:] = self.sim.state
        if self._together is None:
            self.sim.step(self._substeps)
        else:
            self._pacer.run(self._step_on)

    def _step_on(self, threads: bool) -> None:
        sim = self._together if threads and self._together else self._alone
        if sim is not self.sim:
            self.sim, sim.state[:] = sim, self._before
        sim.step(self._substeps)

    def load(self, i: int, data: Any) -> None:
        """Put simulation `i` in the state of an MjData."""
        mujoco.mj_getState(self._model, data, self.sim.state[i], STATE)

    def rewind_into(self, i: int, data: Any) -> None:
        """Put an MjData in the state, with the controls, from which simulation `i` took its last step."""
        mujoco.mj_setState(self._model, data, self._before[i], STATE)
