"""Named sets of settings, as YAML files in this folder.

A file has up to four sections: `all` for every algorithm, then `stro`, `ppo` and `trpo`. The same sections may
stand under `when: TRAITS`, for tasks with all those traits, and under `envs: NAME`, for one environment whatever
its version. Later wins, in that order. `extends` names a preset to start from.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

from stro.errors import InputError, suggestion
from stro.simulation.survey import Task


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files(__name__).iterdir() if file.name.endswith(".yaml"))


@cache
def _read(name: str) -> dict[str, Any]:
    if name not in (names := preset_names()):
        raise InputError(f"There is no preset {name!r}.{suggestion(name, names)} The presets are {', '.join(names)}.")
    return YAML(typ="safe").load((files(__name__) / f"{name}.yaml").read_bytes())


def preset_values(name: str, algo: str, task: Task) -> dict[str, Any]:
    preset = _read(name)
    if algo not in preset.get("only", [algo]):
        raise InputError(f"The preset {name} is for {' and '.join(preset['only'])}, not for {algo}.")
    values = preset_values(preset["extends"], algo, task) if "extends" in preset else {}
    matching = [layer for trait, layer in preset.get("when", {}).items() if set(trait.split()) <= task.traits]
    for layer in (preset, *matching, preset.get("envs", {}).get(task.name, {})):
        values |= layer.get("all", {}) | layer.get(algo, {})
    return values
