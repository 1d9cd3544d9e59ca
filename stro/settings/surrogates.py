"""What `surrogate: auto` stands for. docs/algorithm.md gives the reasons. This module loads without torch."""

from collections.abc import Mapping
from typing import Any

from stro.errors import InputError
from stro.simulation.survey import Task

# Q's targets look a few steps ahead, so its errors add up over a longer horizon.
MAX_GAMMA = 0.995


def chosen_surrogate(values: Mapping[str, Any], task: Task) -> str:
    """`values` are the preset's and the user's. Where `auto` stays, the run itself settles it."""
    name = values.get("surrogate", "auto")
    if name not in ("auto", "sampled", "learned"):
        raise InputError(f"surrogate is {name!r:.80}: input should be 'auto', 'sampled' or 'learned'.")
    possible = "continuous" in task.traits and task.traits.isdisjoint({"images", "memory"})
    if name == "learned" and not possible:
        raise InputError("The learned surrogate needs actions that are all continuous, and neither images nor memory.")
    suits = possible and task.traits.isdisjoint({"large", "wide", "custom"}) and not values.get("use_sde")
    may_run_away = {"short", "unbounded"} <= task.traits
    far_sighted = isinstance(gamma := values.get("gamma"), int | float) and gamma > MAX_GAMMA
    return "sampled" if name == "auto" and (may_run_away or far_sighted or not suits) else name
