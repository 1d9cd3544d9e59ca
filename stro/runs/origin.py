"""A trained policy for a new run to start from."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from stro.agent.algorithm import STRO
from stro.agent.policies.layers import Normalizer, QuickTanh, SmallCnn, SmallCombined
from stro.agent.policies.networks import POLICIES, has_memory
from stro.agent.storage.model_file import is_ours
from stro.errors import InputError
from stro.runs.config import TASK_KEYS, RunConfig, merged, resolve_config
from stro.runs.fit import require_fit
from stro.runs.opening import locate
from stro.runs.sb3_import import from_sb3
from stro.runs.weights import copy_actor, copy_critic, put_statistics, statistics_of
from stro.simulation.factory import make_vec_env

ACTIVATIONS = {nn.Tanh: "tanh", QuickTanh: "tanh", nn.ReLU: "relu"}
CNNS = {FlattenExtractor: "small", SmallCnn: "small", SmallCombined: "small"}
CNNS |= {NatureCNN: "nature", CombinedExtractor: "nature"}
ALGOS = ("stro", "ppo", "trpo")


def _widths(layers: nn.Sequential) -> list[int]:
    return [layer.out_features for layer in layers if isinstance(layer, nn.Linear)]


def _actor_settings(model: STRO) -> dict[str, Any]:
    """Those that build the model's actor again."""
    policy: Any = model.policy
    oddities = {
        f"the class {type(policy).__name__}": type(policy) not in POLICIES.values(),
        f"the activation {policy.activation_fn.__name__}": policy.activation_fn not in ACTIVATIONS,
        f"the extractor {type(policy.features_extractor).__name__}": type(policy.features_extractor) not in CNNS,
        "squashed actions": policy.squash_output,
        "unscaled images": not policy.normalize_images,
    }
    if oddity := next((name for name, holds in oddities.items() if holds), None):
        raise InputError(f"The policy to start from has {oddity}, which no setting gives. Go on from it in Python.")
    settings = {"net_arch": _widths(policy.mlp_extractor.policy_net), "activation": ACTIVATIONS[policy.activation_fn]}
    settings |= {"cnn": CNNS[type(policy.features_extractor)], "memory": "lstm" if has_memory(policy) else "none"}
    if Normalizer(model.observation_space, enabled=True).keys:
        return settings | {"use_sde": model.use_sde, "normalize": bool(statistics_of(policy, model.normalizations))}
    return settings | {"use_sde": model.use_sde}


@dataclass(frozen=True)
class Origin:
    """`task` holds the settings that describe the environment, if the model comes from a run."""

    name: str
    model: STRO
    task: dict[str, Any]

    def config(self, values: Mapping[str, Any]) -> RunConfig:
        """As `resolve_config`, with the origin's task, networks and discount in place of the preset's."""
        model, values = self.model, merged(values)
        actor, critic = _actor_settings(model), _widths(model.policy.mlp_extractor.value_net)
        if values.get("algo", "stro") not in ALGOS:
            raise InputError(f"--init works with {', '.join(ALGOS)}, not with {values['algo']}.")
        if key := next((key for key in actor if values.get(key) not in (None, actor[key])), None):
            raise InputError(f"{key} is {values[key]}, but {self.name} has {actor[key]}. Leave it out.")
        inherited = {"critic_arch": critic, "gamma": model.gamma, "masks": model.masks}
        config = resolve_config(merged(self.task, inherited, values, actor))
        with closing(make_vec_env(config.spec, 1)) as env:
            # Under other bounds the policy goes on choosing the same amounts.
            require_fit(model, env, config.spec.id, same_bounds=False)
        return config


def open_origin(
    source: str | os.PathLike[str], normalize: str | os.PathLike[str] | None = None, trusted: bool = False
) -> Origin:
    """`source` is a run folder, a model file, or a file of SB3's PPO, whose VecNormalize file is `normalize`."""
    folder, file = locate(source)
    if not is_ours(file):
        return Origin(str(source), from_sb3(file, None, normalize, trusted, device="cpu", n_steps=2), {})
    if normalize:
        raise InputError(f"--init-normalize goes with a model of SB3's. {file} holds its own statistics.")
    task = folder.read_runnable_config().options.model_dump(include=TASK_KEYS) if folder else {}
    return Origin(str(source), STRO.load(file, device="cpu", trusted=trusted), task)


def start_from(source: STRO, model: BaseAlgorithm) -> None:
    """Make an untrained `model` act as `source` does."""
    policy: Any = model.policy
    wrapper = model.get_vec_normalize_env()
    copy_actor(source.policy, policy)
    put_statistics(statistics_of(source.policy, source.normalizations), policy, wrapper)
    if not (wrapper and wrapper.norm_reward):  # which would put values in a unit that is not known yet
        copy_critic(source.policy, policy)
    if model.use_sde:
        policy.reset_noise()
