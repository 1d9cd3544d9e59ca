"""Look at an environment before choosing settings for it. This module loads without torch."""

import math
from contextlib import closing
from typing import NamedTuple

from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from stro.simulation.backends import backend_for
from stro.simulation.masks import KEY, METHOD
from stro.simulation.registry import make_env
from stro.simulation.spaces import SpaceAdapter, choice_sizes, has_images, leaves

SHORT_EPISODE, VERY_SHORT_EPISODE = 250, 60
LARGE_OBSERVATION, MANY_ACTIONS, WIDE, MANY_OPTIONS = 64, 8, 256, 16


class Task(NamedTuple):
    """What presets know of an environment."""

    name: str | None = None  # of one of Gymnasium's own tasks, and never of a namesake
    traits: frozenset[str] = frozenset()


def task_of(spec: EnvSpec | None, observation_space: spaces.Space, action_space: spaces.Space) -> Task:
    """`action_space` is the policy's, after conversion."""
    limit = (spec and spec.max_episode_steps) or math.inf
    continuous = isinstance(action_space, spaces.Box) and not choice_sizes(action_space)
    images = has_images(observation_space)
    many = continuous and spaces.flatdim(action_space) >= MANY_ACTIONS
    one_hot = isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete)
    parts = [leaf for _, leaf in leaves(observation_space, "observation")]
    traits = {
        "continuous": continuous,
        "choices": not continuous,
        "rare": not (continuous or images) and (one_hot or max(choice_sizes(action_space)) > MANY_OPTIONS),
        "long": continuous and not images and limit > SHORT_EPISODE,
        "wide": not images and spaces.flatdim(observation_space) + spaces.flatdim(action_space) >= WIDE,
        "images": images,
        "large": many and not images and spaces.flatdim(observation_space) >= LARGE_OBSERVATION,
        "short": continuous and limit <= SHORT_EPISODE,
        "unbounded": any(isinstance(leaf, spaces.Box) and not leaf.is_bounded() for leaf in parts),
        "very_short": continuous and limit <= VERY_SHORT_EPISODE,
    }
    own = spec and spec.namespace is None and str(spec.entry_point).startswith("gymnasium.envs.")
    return Task(spec.name if spec and own else None, frozenset(trait for trait, holds in traits.items() if holds))


class Survey(NamedTuple):
    task: Task
    observation_space: spaces.Space
    continuous: bool
    render_mode: str | None  # "rgb_array", where the environment can render off screen
    action_space: spaces.Space  # the policy's, after conversion


def survey(spec: EnvSpec) -> Survey:
    """Raises InputError if the environment cannot be made, or its spaces cannot be learnt."""
    observation_space, action_space, renders = backend_for(spec).preview(spec)
    actions = SpaceAdapter(observation_space, action_space).action_space
    task = task_of(spec, SpaceAdapter(observation_space, action_space).observation_space, actions)
    return Survey(task, observation_space, isinstance(actions, spaces.Box), "rgb_array" if renders else None, actions)


def offers_masks(spec: EnvSpec) -> bool:
    """Whether there are discrete actions, with masks from a method, in the observation or in `info`."""
    if not backend_for(spec).has_single_envs:
        return False
    with closing(make_env(spec)) as env:
        adapter = SpaceAdapter(env.observation_space, env.action_space)
        if not choice_sizes(adapter.action_space):
            return False
        return env.has_wrapper_attr(METHOD) or KEY in adapter.observation_leaves or KEY in env.reset(seed=0)[1]
