"""Find an OpenGL back end with which MuJoCo can draw, with or without a display."""

import os
import subprocess
import sys

from stro.errors import InputError

PACKAGES = {"egl": "libegl1 libgl1 libgl1-mesa-dri", "osmesa": "libosmesa6"}
PROBE = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
"""


def _works(backend: str) -> bool:
    """In a process of its own: a back end that fails may crash, and PyOpenGL stays bound to the first one tried."""
    command = [sys.executable, "-P", "-c", PROBE]
    return subprocess.run(command, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode == 0


def mujoco_backend() -> str:
    """The value for MUJOCO_GL: the user's own if it is set, or else the first that works."""
    if chosen := os.environ.get("MUJOCO_GL"):
        if _works(chosen):
            return chosen
        mend = f", or install {PACKAGES[chosen]} (Debian, Ubuntu)" if chosen in PACKAGES else ""
        raise InputError(f"MuJoCo cannot draw with MUJOCO_GL={chosen}. Unset it to let stro choose{mend}.")
    if sys.platform != "linux":
        return "glfw"
    if found := next(filter(_works, ("egl", "osmesa", "glfw")), None):
        return found
    raise InputError(
        "MuJoCo finds no OpenGL to draw with: MUJOCO_GL=egl, osmesa and glfw all fail. "
        f"On Debian or Ubuntu, run: apt-get install {PACKAGES['osmesa']}"
    )
