"""The algorithms by name, and how the settings of each are completed. This module loads without torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from stro.settings.baselines import PpoSettings, SacSettings, TrpoSettings
from stro.settings.presets import preset_values
from stro.settings.schemas import Settings, StroSettings, followed
from stro.settings.surrogates import chosen_surrogate
from stro.simulation.survey import Task

SETTINGS: dict[str, type[Settings]] = {
    "stro": StroSettings,
    "ppo": PpoSettings,
    "trpo": TrpoSettings,
    "sac": SacSettings,
}


def _of_preset(preset: str, algo: str, task: Task) -> Settings:
    values = preset_values(preset, algo, task)
    # What a preset gives to all algorithms was chosen for on-policy ones. SAC keeps SB3's defaults.
    return SETTINGS[algo].model_validate({} if algo == "sac" else values)


def resolve(
    algo: str, given: Mapping[str, Any], preset: str | Settings, task: Task, also_known: Iterable[str] = ()
) -> Any:
    """Defaults, then the preset, then `given`. Settings may stand in for the preset's name."""
    if not isinstance(preset, str):
        return followed(preset, given, (), also_known)
    if given.get("memory") == "lstm":
        task = task._replace(traits=task.traits | {"memory"})
    if algo == "stro":
        given = {**given, "surrogate": chosen_surrogate(preset_values(preset, algo, task) | dict(given), task)}
        if given["surrogate"] != "sampled":
            task = task._replace(traits=task.traits | {"learned"})
    return followed(_of_preset(preset, algo, task), given, (), also_known)
