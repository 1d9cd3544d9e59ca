"""What a model file holds. docs/runs.md describes the format."""

import os
import zipfile
from collections import deque
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd

from stro.agent.arguments import PPO_DEFAULTS, ppo_attributes, warn_of_ppo_arguments
from stro.agent.collection import environments
from stro.agent.policies import squashed  # noqa: F401  (a file can name only classes that are imported)
from stro.agent.policies.networks import rebuilding_arguments
from stro.agent.storage.archive import Source, blaming, read_archive, write_archive
from stro.agent.storage.describe import build_space, describe, describe_space, is_data, rebuild
from stro.errors import InputError
from stro.settings.schemas import StroSettings, changed, validated
from stro.simulation.normalizations import Normalization
from stro.simulation.spaces import SpaceAdapter

ARGUMENTS = ("policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")
# Saved beside the attributes that the program has added.
ATTRIBUTES = (
    *("num_timesteps", "_total_timesteps", "_current_progress_remaining", "_n_updates", "_stats_window_size"),
    *("seed", "verbose", "tensorboard_log", "mu", "_last_obs", "_last_episode_starts", "_last_original_obs"),
    *("carried", "learnt_with_masks", "ep_info_buffer", "ep_success_buffer", *PPO_DEFAULTS),
)


def _attributes(model: Any, exclude: set[str], include: set[str]) -> dict[str, Any]:
    """What is not plain data is saved only on request, since loading it needs trust."""
    added = vars(model).keys() - model.own_attributes - {"_buffer", "lr_schedule", *model._excluded_save_params()}
    names = ({*ATTRIBUTES, *added} - exclude | include) - {*ARGUMENTS, *StroSettings.model_fields} | {"mu"} - exclude
    values = {name: getattr(model, name) for name in sorted(names) if hasattr(model, name)}
    for name, value in values.items():
        if isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        elif isinstance(value, deque):  # without Monitor's clock, so that equal models give equal files
            values[name] = [{k: v for k, v in e.items() if k != "t"} if isinstance(e, dict) else e for e in value]
    return {name: value for name, value in values.items() if name in include or is_data(value)}


def _describe_normalization(step: Normalization) -> dict[str, Any]:
    moments = {key: vars(total) for key, total in step.pooled().items()}
    return vars(step) | {"space": describe_space(step.space), "moments": moments}


def _build_normalization(saved: dict[str, Any]) -> Normalization:
    moments = {key: [RunningMeanStd()] for key in saved["moments"]}
    for key, (total,) in moments.items():
        vars(total).update(saved["moments"][key])
    built: dict[str, Any] = {"space": build_space(saved["space"]), "moments": moments}
    return Normalization(**saved | built)


def save_model(model: Any, target: Source, exclude: set[str], include: set[str]) -> None:
    if isinstance(target, str | os.PathLike) and not Path(target).suffix:
        target = f"{target}.zip"  # as SB3 does
    exclude, policy = exclude - include, getattr(model.policy, "_orig_mod", model.policy)
    arguments = {name: getattr(model, name) for name in ARGUMENTS}
    if policy is not model.built_policy:
        arguments["policy_kwargs"] = rebuilding_arguments(policy)
    content = {
        "observation_space": describe_space(model.adapter.raw_observation_space),
        "action_space": describe_space(model.adapter.raw_action_space),
        "policy_observation_space": describe_space(model.observation_space),
        "policy": describe(type(policy), "policy"),
        "arguments": describe({name: value for name, value in arguments.items() if name not in exclude}),
        "settings": model.settings.model_dump(exclude=exclude - {"mu"}),
        "chosen": sorted(model.chosen - exclude),
        "attributes": describe(_attributes(model, exclude, include)),
        "normalizations": list(map(_describe_normalization, model.normalizations)),
        "generator": model.rng.bit_generator.state,
        "weights": dict(model.get_parameters()["policy"]),
    }
    write_archive(target, "model", content)


def located(source: Source) -> Source:
    """The file that a path stands for, with or without its `.zip`."""
    if isinstance(source, str | os.PathLike) and not Path(source).is_file():
        candidates = Path(f"{source}.zip"), Path(source, "model.zip")
        return next((path for path in candidates if path.is_file()), source)
    return source


def is_ours(source: Source) -> bool:
    """False for one of SB3's own files."""
    with blaming(source), zipfile.ZipFile(source) as archive:
        return "tree.json" in archive.namelist()


def read_weights(source: Source) -> dict[str, torch.Tensor]:
    with blaming(source):
        return read_archive(source, "model")["weights"]


def load_model(
    kind: Any,
    source: Source,
    env: Any,
    device: torch.device | str,
    force_reset: bool,
    trusted: bool,
    custom_objects: dict[str, Any],
    kwargs: dict[str, Any],
) -> Any:
    """Unknown `kwargs` are an error. Unknown `custom_objects` are not, since programs for PPO pass some by habit."""
    content, env_kwargs = read_archive(source, "model"), kwargs.pop("env_kwargs", None)
    with blaming(source):
        stored = {"policy_class": content["policy"], **content["arguments"]["items"], **content["attributes"]["items"]}
        plain = {*stored, *ARGUMENTS, *ATTRIBUTES, "observation_space", "cores"} - {"mu"}
        overrides = {key: value for key, value in custom_objects.items() if key in {*plain, *StroSettings.model_fields}}
        overrides |= kwargs
        # What is replaced is never rebuilt.
        values = {
            name: rebuild(description, trusted, "policy" if name == "policy_class" else name)
            for name, description in stored.items()
            if name not in overrides
        }
        try:
            settings = validated(StroSettings, content["settings"])
        except InputError as error:
            raise ValueError(str(error)) from None
        chosen, weights = set(content["chosen"]), content["weights"]
        values["adapter"] = SpaceAdapter(
            build_space(content["observation_space"]), build_space(content["action_space"])
        )
        values["observation_space"] = build_space(content["policy_observation_space"])
        values["normalizations"] = list(map(_build_normalization, content["normalizations"]))
    warn_of_ppo_arguments({name: value for name, value in kwargs.items() if name in PPO_DEFAULTS}, stacklevel=3)
    values |= {key: value for key, value in overrides.items() if key in plain}
    changes = {key: value for key, value in overrides.items() if key not in plain}
    mu = values.pop("mu", settings.mu)
    if env is not None:
        given = {name: changes[name] for name in ("n_envs",) if name in changes}
        env, _, values["cores"] = environments.prepare(env, env_kwargs, given, "general", values.get("cores"), 0)
        changes["n_envs"] = env.num_envs
    settings = changed(settings, changes, chosen)

    model = kind(policy=values["policy_class"], env=None, device=device, _init_setup_model=False)
    model.adopt(settings, settings.mu if "mu" in changes else mu)
    model.chosen, model.action_space = chosen | set(changes), values["adapter"].action_space
    values |= ppo_attributes({name: value for name, value in values.items() if name in PPO_DEFAULTS})
    for name in {"ep_info_buffer", "ep_success_buffer"} & values.keys():
        values[name] = None if values[name] is None else deque(values[name], values.get("_stats_window_size", 100))
    included_env, included_buffer = values.pop("env", None), values.pop("rollout_buffer", None)
    vars(model).update(values)
    replaced = sorted(overrides.keys() & {"policy_class", "policy_kwargs", "observation_space"})
    with blaming(source), torch.random.fork_rng(devices=[]):  # loading must not disturb the program's own randomness
        model.rng.bit_generator.state = content["generator"]
        try:
            model._setup_model()
            model.policy.load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            if replaced:
                raise InputError(f"The weights in {source} do not fit the {replaced[0]} that was passed.") from error
            raise
        if model.use_sde:
            model.policy.reset_noise()

    if env := env or included_env:
        model.set_env(env, force_reset or model.n_envs != content["settings"].get("n_envs"))
        if model.seed is not None and model._last_obs is None:
            env.seed(int(model.rng.integers(2**31)))  # new episodes, not the first ones again
    model.rollout_buffer = included_buffer or model.rollout_buffer
    if "seed" in kwargs:
        model.set_random_seed(model.seed)
    return model
