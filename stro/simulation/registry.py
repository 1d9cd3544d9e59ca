"""From an environment's id to a description that any process can build it from."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from stro.errors import InputError, suggestion
from stro.simulation.importing import import_from_working_folder
from stro.simulation.vector_entry import OneOfVector
from stro.simulation.wrappers import without_wrappers, wrapped


def find_spec(env_id: str, env_kwargs: Mapping[str, Any] | None = None) -> EnvSpec:
    """Look up `Id` or `module:Id`. The second form imports the module, from the working folder if it is there."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_from_working_folder(module)
    if name not in gym.registry:
        importlib.import_module("ale_py")  # registers the Atari ids
    try:
        namespace, base, version = parse_env_id(name)
    except gym.error.Error:
        raise InputError(f"{env_id!r} is not an environment id such as Hopper-v5 or my_module:MyEnv-v0.") from None
    if version is None and name not in gym.registry:
        name = get_env_id(namespace, base, find_highest_version(namespace, base))
    if name not in gym.registry:
        newest = get_env_id(namespace, base, find_highest_version(namespace, base))
        hint = suggestion(newest, sorted(gym.registry)) or " Name your own as my_module:MyEnv-v0."
        raise InputError(f"There is no environment {env_id!r}.{hint}")
    spec = gym.registry[name]
    return replace(spec, kwargs={**spec.kwargs, **(env_kwargs or {})})


def is_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco.")


@contextmanager
def _without_mujoco_notices(spec: EnvSpec) -> Iterator[None]:
    """MuJoCo prints a notice about Gymnasium's model files for each copy built, and logs it to the working folder."""
    if not is_mujoco(spec):
        yield
        return
    import mujoco

    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


def make_env(spec: EnvSpec, render_mode: str | None = None) -> gym.Env:
    """One environment, without the wrappers that only check how it is called."""
    rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    if spec.entry_point is None:
        spec = replace(spec, entry_point=lambda whole=spec, **_: OneOfVector(whole))
    try:
        with _without_mujoco_notices(spec):
            env = gym.make(replace(without_wrappers(spec), order_enforce=False, disable_env_checker=True), **rendering)
    except (TypeError, ValueError, OSError, ImportError, gym.error.Error) as error:
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise InputError(f"Cannot make {spec.id}: {cause}") from error
    return wrapped(env, spec)
