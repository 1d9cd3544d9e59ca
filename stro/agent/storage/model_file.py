"""What a model file holds, listed explicitly. docs/runs.md describes the format."""

import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from stro.agent.storage.archive import Source, blaming, read_archive, write_archive
from stro.agent.storage.describe import build_space, describe, describe_space, rebuild
from stro.errors import InputError
from stro.settings.schemas import StroSettings, validated
from stro.simulation.spaces import SpaceAdapter

if TYPE_CHECKING:
    from stro.agent.algorithm import STRO

Model = TypeVar("Model", bound="STRO")
ARGUMENTS = ("policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")
NUMBERS = ("num_timesteps", "_n_updates", "_stats_window_size", "seed", "verbose", "mu", "keeps_n_steps")


def save_model(model: "STRO", target: Source) -> None:
    if isinstance(target, str | os.PathLike) and not Path(target).suffix:
        target = f"{target}.zip"  # as SB3 does
    content = {
        "observation_space": describe_space(model.adapter.raw_observation_space),
        "action_space": describe_space(model.adapter.raw_action_space),
        "policy_observation_space": describe_space(model.observation_space),
        "policy": describe(model.policy_class, "policy"),
        "arguments": describe({name: getattr(model, name) for name in ARGUMENTS}),
        "settings": model.current_settings().model_dump(),
        "numbers": {name.lstrip("_"): getattr(model, name) for name in NUMBERS},
        "tensorboard_log": model.tensorboard_log and str(model.tensorboard_log),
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


def _read_model(source: Source, trusted: bool, replacements: dict[str, Any]) -> dict[str, Any]:
    """The model's attributes, with its `weights`, `generator` and raw spaces. What is replaced is never rebuilt."""
    content = read_archive(source, "model")
    with blaming(source):
        stored = {"policy_class": content["policy"], **content["arguments"]["items"]}
        attributes = {
            name: replacements[name] if name in replacements else rebuild(stored[name], trusted, place)
            for name, place in zip(("policy_class", *ARGUMENTS), ("policy", *ARGUMENTS), strict=True)
        }
        try:
            attributes["settings"] = validated(StroSettings, content["settings"])
        except InputError as error:
            raise ValueError(str(error)) from None
        return attributes | {
            **{name: content["numbers"][name.lstrip("_")] for name in NUMBERS},
            **{name: content[name] for name in ("tensorboard_log", "generator", "weights")},
            "raw_spaces": (build_space(content["observation_space"]), build_space(content["action_space"])),
            "observation_space": build_space(content["policy_observation_space"]),
        }


def load_model(
    kind: type[Model],
    source: Source,
    env: Any,
    device: torch.device | str,
    trusted: bool,
    custom_objects: dict[str, Any],
    kwargs: dict[str, Any],
) -> Model:
    """Unknown `kwargs` are an error. Unknown `custom_objects` are not, since programs for PPO pass some by habit."""
    stored = _read_model(source, trusted, custom_objects | kwargs)
    known = {*stored, *StroSettings.model_fields}
    overrides = {key: value for key, value in custom_objects.items() if key in known} | kwargs
    cores, changes = overrides.pop("cores", None), {key: overrides[key] for key in overrides if key not in stored}
    stored |= {key: value for key, value in overrides.items() if key in stored}
    settings = validated(StroSettings, stored.pop("settings").model_dump() | changes)

    model = kind(stored["policy_class"], None, cores=cores, device=device, _init_setup_model=False, **dict(settings))
    with blaming(source), torch.random.fork_rng(devices=[]):  # loading must not disturb the program's own randomness
        model.adapter = SpaceAdapter(*stored.pop("raw_spaces"))
        model.rng.bit_generator.state, weights = stored.pop("generator"), stored.pop("weights")
        vars(model).update(stored, action_space=model.adapter.action_space, n_envs=settings.n_envs)
        model._setup_model()
        model.policy.load_state_dict(weights)
        if model.use_sde:
            model.policy.reset_noise()

    model.keeps_n_steps |= "n_steps" in changes
    if env is not None:
        model.set_env(env)
        if model.seed is not None and model.env:
            model.env.seed(int(model.rng.integers(2**31)))  # new episodes, not the first ones again
    if "seed" in kwargs:
        model.set_random_seed(model.seed)
    return model
