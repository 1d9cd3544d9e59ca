"""What `surrogate: auto` stands for. docs/algorithm.md gives the reasons. This module loads without torch."""

from collections.abc import Mapping
from typing import Any

from stro.errors import InputError
from stro.simulation.survey import Task


def chosen_surrogate(values: Mapping[str, Any], task: Task) -> str:
    """`values` are the preset's and the user's."""
    name = values.get("surrogate", "auto")
    if name not in ("auto", "sampled", "learned"):
        raise InputError(f"surrogate is {name!r:.80}: input should be 'auto', 'sampled' or 'learned'.")
    possible = "continuous" in task.traits and task.traits.isdisjoint({"images", "memory"})
    if name == "learned" and not possible:
        raise InputError("The learned surrogate needs actions that are all continuous, and neither images nor memory.")
    suits = possible and task.traits.isdisjoint({"large", "wide", "custom"}) and not values.get("use_sde")
    may_run_away = {"short", "unbounded"} <= task.traits
    return name if name != "auto" else "learned" if suits and not may_run_away else "sampled"
