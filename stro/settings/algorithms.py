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
    if given.get("memory") == "lstm":
        task = task._replace(traits=task.traits | {"memory"})
    if isinstance(preset, str):
        # A baseline is matched to what STRO would do by default.
        surrogate = chosen_surrogate(preset_values(preset, algo, task) | dict(given) if algo == "stro" else {}, task)
        task = task._replace(traits=task.traits | {surrogate})
        given = {**given, "surrogate": surrogate} if algo == "stro" else given
    base = _of_preset(preset, algo, task) if isinstance(preset, str) else preset
    return followed(base, given, (), also_known)
