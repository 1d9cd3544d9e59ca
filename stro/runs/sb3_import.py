"""Turn a model of SB3's PPO, with its VecNormalize statistics, into a STRO model that acts the same."""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from stro.agent.algorithm import STRO
from stro.agent.policies.layers import CLIP
from stro.agent.policies.networks import SB3_POLICIES, has_memory
from stro.agent.storage.archive import blaming
from stro.agent.storage.model_file import located
from stro.errors import InputError
from stro.runs.fit import require_spaces
from stro.runs.weights import Statistics, copy_actor, copy_critic, put_statistics, statistics_of
from stro.simulation.normalizations import Normalization
from stro.simulation.spaces import SpaceAdapter

File = str | os.PathLike[str]
# Functions that were pickled by another version of Python may not load, and none is needed.
SCHEDULES = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "clip_range_vf"), 0.0)


class _Spaces(gym.Env):
    def __init__(self, policy: Any) -> None:
        self.observation_space, self.action_space = policy.observation_space, policy.action_space


def _require_trust(file: File, trusted: bool) -> None:
    if not trusted:
        raise InputError(
            f"{file} is SB3's, and opening its pickles can run any code. If you trust it, add --trusted, or "
            "trusted=True in Python."
        )


def _require_stock(kind: type) -> None:
    if kind not in SB3_POLICIES:
        raise InputError(f"The model's policy is {kind.__module__}.{kind.__name__}, which is not one of PPO's own.")


def _read_model(file: File, trusted: bool) -> dict[str, Any]:
    """The attributes of the model in `file`."""
    _require_trust(file, trusted)
    with blaming(file):
        try:
            data: Any
            data, weights, _ = load_from_zip_file(located(file), custom_objects=SCHEDULES, device="cpu")  # type: ignore[arg-type]
        except ImportError as error:
            raise InputError(f"Cannot open {file}: {error}.") from None
        _require_stock(kind := data["policy_class"])
        arguments = data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
        policy = kind(data["observation_space"], data["action_space"], lambda _: 0.0, **arguments)
        policy.load_state_dict(weights["policy"])
    return data | {"policy": policy}


def _read_normalizer(file: File, trusted: bool) -> VecNormalize:
    _require_trust(file, trusted)
    try:
        found = pickle.loads(Path(file).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} is not a file from VecNormalize.save: {error}.") from None
    if not isinstance(found, VecNormalize):
        raise InputError(f"{file} is not a file from VecNormalize.save: it holds a {type(found).__name__}.")
    return found


def _saw_normalised(data: dict[str, Any]) -> bool:
    """A model keeps its last observation both as it saw it and, under VecNormalize, raw."""
    seen, raw = data.get("_last_obs"), data.get("_last_original_obs")
    if seen is None or raw is None:
        return False
    pairs = [(seen[key], raw[key]) for key in raw] if isinstance(raw, dict) else [(seen, raw)]
    return any(one.dtype.kind == "f" and not np.array_equal(one, other) for one, other in pairs)


def _statistics(policy: Any, normalizer: VecNormalize | None) -> Statistics:
    if not (normalizer and normalizer.norm_obs):
        return {}
    if normalizer.clip_obs != CLIP:
        warnings.warn(f"The policy saw observations clipped at {normalizer.clip_obs}, and now at {CLIP}.", stacklevel=3)
    parts = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}
    moments = {key: [part] for key, part in parts.items()}
    return statistics_of(policy, [Normalization(policy.observation_space, moments, normalizer.epsilon, CLIP, None)])


def from_sb3(
    model: BaseAlgorithm | File,
    env: Any = None,
    vec_normalize: VecNormalize | File | None = None,
    trusted: bool = False,
    **settings: Any,
) -> STRO:
    """`model` is a PPO, MaskablePPO or RecurrentPPO, or its file. Files are pickles, and need `trusted`.

    The statistics, by default those of the model's own env, go inside the new policy, so `env` is given without
    VecNormalize. `settings` go to STRO's constructor.
    """
    data = vars(model) if isinstance(model, BaseAlgorithm) else _read_model(model, trusted)
    _require_stock(type(policy := data["policy"]))
    if isinstance(vec_normalize, str | os.PathLike):
        vec_normalize = _read_normalizer(vec_normalize, trusted)
    normalizer = vec_normalize or data.get("_vec_normalize_env")
    if not normalizer and _saw_normalised(data):
        raise InputError(
            "The model was trained on normalised observations, and is useless without their statistics. Give the "
            "file from VecNormalize.save, with --init-normalize, or as vec_normalize in Python."
        )
    if isinstance(env, VecEnv) and (outer := unwrap_vec_normalize(env)) and outer.norm_obs:
        raise InputError("The new policy standardises its own observations. Give env without VecNormalize.")
    statistics = _statistics(policy, normalizer)
    arguments = data["policy_kwargs"] | {
        "relu_critic": False,
        "features_extractor_class": policy.features_extractor_class,
    }
    arguments |= {"net_arch": policy.net_arch}
    if has_memory(policy):
        arguments["lstm_hidden_size"] = policy.lstm_actor.hidden_size
    settings = {"gamma": data["gamma"], "masks": isinstance(policy, MaskableActorCriticPolicy)} | settings
    settings |= {"policy_kwargs": arguments, "normalize": bool(statistics), "use_sde": bool(data.get("use_sde"))}
    new = STRO(type(policy), _Spaces(policy) if env is None else env, **settings)
    trained = SpaceAdapter(policy.observation_space, policy.action_space)
    require_spaces(trained, new.get_env(), "the environment", same_bounds=False)  # type: ignore[arg-type]
    copy_actor(policy, new.policy)
    put_statistics(statistics, new.policy)
    unit = np.sqrt(normalizer.ret_rms.var + normalizer.epsilon) if normalizer and normalizer.norm_reward else 1
    copy_critic(policy, new.policy, float(unit))
    if new.use_sde:
        new.policy.reset_noise()
    if env is None:
        new.env = None
    return new
