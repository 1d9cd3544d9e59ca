"""The algorithms by name, and how the settings of each are completed. This module loads without torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from stro.settings.baselines import PpoSettings, TrpoSettings
from stro.settings.presets import preset_values
from stro.settings.schemas import Settings, StroSettings, followed
from stro.simulation.survey import Task

SETTINGS: dict[str, type[Settings]] = {"stro": StroSettings, "ppo": PpoSettings, "trpo": TrpoSettings}


def resolve(
    algo: str, given: Mapping[str, Any], preset: str | Settings, task: Task, also_known: Iterable[str] = ()
) -> Any:
    """Defaults, then the preset, then `given`. Settings may stand in for the preset's name."""
    base = SETTINGS[algo].model_validate(preset_values(preset, algo, task)) if isinstance(preset, str) else preset
    return followed(base, given, (), also_known)
