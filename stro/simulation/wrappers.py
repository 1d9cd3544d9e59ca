"""The wrappers that a run puts around its environment. They travel in the environment's spec."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from stro.errors import InputError
from stro.simulation.importing import load_class


class RunWrapper(WrapperSpec):
    """Told apart from an id's own wrappers, since `gym.make` skips as many of those as the entry point has added."""


def with_wrappers(spec: EnvSpec, wrappers: Iterable[tuple[str, Mapping[str, Any]]]) -> EnvSpec:
    """`wrappers` are `module:Class` names with their arguments, the innermost first."""
    added = [RunWrapper(name.partition(":")[2], name, dict(arguments)) for name, arguments in wrappers]
    for wrapper in added:
        if issubclass(_class_of(wrapper), NormalizeObservation | NormalizeReward):
            raise InputError(
                f"{wrapper.entry_point} keeps statistics that evaluation and resume would lose. "
                "Leave it out: stro standardises observations and scales rewards itself."
            )
    return replace(spec, additional_wrappers=(*spec.additional_wrappers, *added))


def _class_of(wrapper: WrapperSpec) -> Any:
    return load_class(wrapper.entry_point, gym.Wrapper, wrapper.kwargs or {}, positional=1)


def without_wrappers(spec: EnvSpec) -> EnvSpec:
    own = tuple(wrapper for wrapper in spec.additional_wrappers if not isinstance(wrapper, RunWrapper))
    return replace(spec, additional_wrappers=own)


def wrapped(env: gym.Env, spec: EnvSpec) -> gym.Env:
    """`env` inside the wrappers that `with_wrappers` has added to `spec`."""
    for wrapper in spec.additional_wrappers:
        if isinstance(wrapper, RunWrapper):
            try:
                env = _class_of(wrapper)(env, **deepcopy(wrapper.kwargs or {}))
            except (TypeError, ValueError, AssertionError, AttributeError, KeyError) as error:
                env.close()
                cause = str(error) or f"it does not take the observations {env.observation_space}"
                raise InputError(f"Cannot wrap {spec.id} in {wrapper.entry_point}: {cause}") from error
    return env
