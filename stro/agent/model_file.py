"""What a model file holds, listed explicitly. docs/runs.md describes the format."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stro.agent.archive import Source, blaming, read_archive, write_archive
from stro.agent.describe import build_space, describe, describe_space, rebuild
from stro.agent.settings import StroSettings, validated
from stro.errors import InputError

if TYPE_CHECKING:
    from stro.agent.algorithm import STRO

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


def read_model(source: Source, trusted: bool, replacements: dict[str, Any]) -> dict[str, Any]:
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
