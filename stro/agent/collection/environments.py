"""Turn whatever `env` the user passed into a vector environment, with the settings that suit it."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from stro.errors import InputError
from stro.settings.limits import check_memory
from stro.settings.schemas import StroSettings, resolve
from stro.simulation.adapted import AdaptedVecEnv, adapt
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env, vec_env_of
from stro.simulation.registry import find_spec
from stro.simulation.spaces import SpaceAdapter
from stro.simulation.survey import survey, task_of


def from_id(
    env_id: str, env_kwargs: Mapping[str, Any] | None, given: Mapping[str, Any], preset: str, cores: int | None
) -> tuple[VecEnv, StroSettings]:
    spec = find_spec(env_id, env_kwargs)
    facts = survey(spec)
    if "n_steps" in given:
        given = {"n_envs": 1, **given}  # as in PPO, where an id makes one environment
    settings = resolve("stro", given, preset, facts.task)
    check_memory(settings, facts.observation_space)
    cores = cores or useful_cores(spec, settings.n_envs)
    return make_vec_env(spec, settings.n_envs, cores, facts.render_mode), settings


def settings_for(env: VecEnv, given: Mapping[str, Any], preset: str) -> StroSettings:
    if given.get("n_envs", env.num_envs) != env.num_envs:
        raise InputError(f"n_envs is {given['n_envs']}, but env holds {env.num_envs}. n_envs goes with an id.")
    spec = env.get_attr("spec", [0])[0] if env.has_attr("spec") else None
    task = task_of(spec if isinstance(spec, EnvSpec) else None, env.observation_space, env.action_space)
    settings = resolve("stro", {**given, "n_envs": env.num_envs}, preset, task)
    check_memory(settings, env.observation_space)
    return settings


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
