"""Turn whatever `env` the user passed into a vector environment, with the settings that suit it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from stro.agent.resources import default_cores
from stro.errors import InputError
from stro.settings.algorithms import resolve
from stro.settings.limits import check_memory
from stro.settings.schemas import StroSettings
from stro.simulation.adapted import AdaptedVecEnv, adapt
from stro.simulation.backends import backend_for
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env, vec_env_of
from stro.simulation.normalizations import rescales
from stro.simulation.registry import find_spec, make_env
from stro.simulation.spaces import SpaceAdapter
from stro.simulation.survey import Task, survey, task_of


def prepare(
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    given: Mapping[str, Any],
    preset: str | StroSettings,
    cores: int | None,
    verbose: int,
    custom: bool = False,
) -> tuple[VecEnv | None, StroSettings, int | None]:
    """The environment, the settings and the cores. Settings in place of a preset's name are taken as they are.

    `custom` says that the policy or the buffer is the user's own.
    """
    if cores is not None and cores < 1:
        raise InputError(f"cores must be at least 1, not {cores}.")
    if env_kwargs and not isinstance(env, str):
        raise InputError("env_kwargs goes with an environment id, and env is an environment already.")
    if env is None:
        return None, resolve("stro", given, preset, Task()), cores
    if isinstance(env, str):
        facts = survey(spec := find_spec(env, env_kwargs))
        settings = resolve("stro", {"n_envs": 1, **given}, preset, _marked(facts.task, custom))
        check_memory(settings, facts.observation_space)
        if settings.n_envs == 1 and backend_for(spec, training=True).has_single_envs:
            return vectorised(make_env(spec, facts.render_mode), verbose), settings, cores  # as in PPO
        stepping = cores or useful_cores(spec, settings.n_envs)
        env = make_vec_env(spec, settings.n_envs, stepping, facts.render_mode)
        return vectorised(env, verbose), settings, cores or default_cores(stepping, settings)
    env = vectorised(env, verbose)
    if given.get("n_envs", env.num_envs) != env.num_envs:
        raise InputError(f"n_envs is {given['n_envs']}, but env holds {env.num_envs}. n_envs goes with an id.")
    task = task_of(_spec_of(env), env.observation_space, env.action_space)
    settings = resolve("stro", {**given, "n_envs": env.num_envs}, preset, _marked(task, custom or rescales(env)))
    check_memory(settings, env.observation_space)
    return env, settings, cores


def _marked(task: Task, custom: bool) -> Task:
    return task._replace(traits=task.traits | {"custom"}) if custom else task


def _spec_of(env: VecEnv) -> EnvSpec | None:
    with suppress(AttributeError, NotImplementedError):  # PPO asks for neither method, so some VecEnvs lack them
        if env.has_attr("spec") and isinstance(spec := env.get_attr("spec", [0])[0], EnvSpec):
            return spec
    return None


def vectorised(env: gym.Env | VecEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """What SB3 makes of `env`, after converting the spaces that it cannot take."""
    if not isinstance(env, VecEnv):
        if isinstance(env, gym.vector.VectorEnv):
            raise InputError("SB3 takes no Gymnasium vector environment. Pass the id, one environment or a VecEnv.")
        adapter, single = SpaceAdapter(env.observation_space, env.action_space), env
        if not (adapter.keeps_observations and adapter.keeps_actions):
            env = vec_env_of(lambda: single, 1)  # DummyVecEnv cannot hold nested spaces
    return BaseAlgorithm._wrap_env(adapt(env) if isinstance(env, VecEnv) else env, verbose, monitor_wrapper)


def find_adapted(env: Any) -> AdaptedVecEnv | None:
    while env is not None and not isinstance(env, AdaptedVecEnv):
        env = vars(env).get("venv")
    return env


def adapter_of(env: VecEnv) -> SpaceAdapter:
    """From the spaces that the environment really has, before SB3 moves the channels of its images."""
    if adapted := find_adapted(env):
        return adapted.adapter
    env = env.venv if isinstance(env, VecTransposeImage) else env
    return SpaceAdapter(env.observation_space, env.action_space)
