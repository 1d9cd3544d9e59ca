"""The wrappers that standardise observations on their way to a policy, which an export has to carry."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, VecTransposeImage

from stro.simulation.adapted import AdaptedVecEnv


@dataclass(frozen=True)
class Normalization:
    """clip((x − mean) / √(var + epsilon)), for an observation from `space`."""

    space: gym.Space
    # By the observation's key, or "" for a single array. They are the wrappers' own objects, so they stay current.
    moments: dict[str, list[Any]]
    epsilon: float
    clip: float
    # A wrapper that comes between this one and the policy, and whose effect only its own code knows.
    behind: str | None

    def pooled(self) -> dict[str, RunningMeanStd]:
        """Each of Gymnasium's wrappers measures only its own environment."""
        totals = {
            key: RunningMeanStd(epsilon=0.0, shape=np.shape(parts[0].mean)) for key, parts in self.moments.items()
        }
        for key, total in totals.items():
            for part in self.moments[key]:
                total.combine(part)
        return totals


def _chain(env: Any, link: str) -> list[Any]:
    return [env, *_chain(vars(env)[link], link)] if link in vars(env) else [env]


def _alters(wrapper: Any, inner: Any) -> bool:
    known = isinstance(wrapper, VecNormalize | NormalizeObservation | VecTransposeImage | AdaptedVecEnv)
    return not known and (
        isinstance(wrapper, gym.ObservationWrapper) or wrapper.observation_space != inner.observation_space
    )


def _is_wrapped(env: VecEnv, wrapper: type[gym.Wrapper]) -> bool:
    with suppress(AttributeError, NotImplementedError, TypeError):  # PPO never asks, so some VecEnvs cannot say
        return any(env.env_is_wrapped(wrapper))
    return False


def rescales(env: VecEnv) -> bool:
    """Whether running statistics change the observations or the rewards, so that old samples go out of date."""
    outside = any(isinstance(layer, VecNormalize) for layer in _chain(env, "venv"))
    return outside or any(_is_wrapped(env.unwrapped, kind) for kind in (NormalizeObservation, NormalizeReward))


def normalizations_of(env: VecEnv | None) -> list[Normalization]:
    """In the order in which they act."""
    if env is None:
        return []
    layers, base = [[layer] for layer in _chain(env, "venv")], env.unwrapped
    wrapped = _is_wrapped(base, NormalizeObservation)
    if wrapped and not isinstance(base, DummyVecEnv):
        return [Normalization(base.observation_space, {}, 0.0, 0.0, type(base).__name__)]
    if wrapped:
        layers[-1:] = map(list, zip(*(_chain(one, "env") for one in base.envs), strict=False))  # type: ignore[attr-defined]
    found, behind = [], None
    moments: dict[str, list[Any]]
    for (layer, *copies), (inner, *_) in pairwise(layers):
        if isinstance(layer, VecNormalize) and layer.norm_obs:
            parts = layer.obs_rms if isinstance(layer.obs_rms, dict) else {"": layer.obs_rms}
            moments = {key: [part] for key, part in parts.items()}
            found.append(Normalization(inner.observation_space, moments, layer.epsilon, layer.clip_obs, behind))
        elif isinstance(layer, NormalizeObservation):
            moments = {"": [one.obs_rms for one in (layer, *copies) if isinstance(one, NormalizeObservation)]}
            found.append(Normalization(inner.observation_space, moments, layer.epsilon, float("inf"), behind))
        elif _alters(layer, inner):
            behind = type(layer).__name__
    return found[::-1]
