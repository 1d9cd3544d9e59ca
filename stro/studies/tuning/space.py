"""The settings that `stro tune` varies."""

from collections.abc import Mapping
from typing import Any, Self

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import model_validator

from stro.errors import InputError, suggestion
from stro.runs.config import RunConfig, stored_config
from stro.settings.schemas import validated
from stro.trust_region.options import Options


class Range(Options):
    """Both ends are included."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log")
        return self


def default_space(base: Mapping[str, Any]) -> dict[str, Any]:
    """What matters most on the tasks that have presets. Scales are searched around the starting point."""

    def around(key: str, factor: float) -> dict[str, Any]:
        return {"low": base[key] / factor, "high": base[key] * factor, "log": True}

    return {
        "gamma": sorted({0.95, 0.98, 0.99, 0.995, 0.999, base["gamma"]}),
        "gae_lambda": {"low": 0.7, "high": 0.99},
        "mu": around("mu", 4),
        "damping": around("damping", 30),
        "anneal": {"low": 0.0, "high": 0.95},
        "n_steps": sorted({max(base["n_steps"] * factor // 2, 2) for factor in (1, 2, 4)}),
    }


def distributions(space: Mapping[str, Any], base: RunConfig) -> dict[str, BaseDistribution]:
    """A list is a choice, which is searched by its index, since Optuna takes no lists of layers."""
    fields, found = type(base.settings).model_fields, dict[str, BaseDistribution]()
    for key, values in space.items():
        if key not in fields:
            raise InputError(f"{key!r} is not a setting that can be searched.{suggestion(key, fields)}")
        if isinstance(values, list) and values:
            found[key] = CategoricalDistribution(range(len(values)))
        elif isinstance(values, dict):
            try:
                ends = validated(Range, values)
            except InputError as error:
                raise InputError(f"The range of {key}: {error}") from None
            whole = "'integer'" in str(type(base.settings).model_json_schema()["properties"][key])
            found[key] = (
                IntDistribution(round(ends.low), round(ends.high), ends.log)
                if whole
                else FloatDistribution(ends.low, ends.high, ends.log)
            )
        else:
            raise InputError(f"The search over {key} should be a list of choices, or {{low: 0.1, high: 1, log: true}}.")
    return found


def chosen_settings(space: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    def value(key: str, drawn: Any) -> Any:
        if isinstance(space[key], list):
            return space[key][drawn]
        return float(f"{drawn:.4g}") if isinstance(drawn, float) else drawn

    return {key: value(key, drawn) for key, drawn in params.items()}


def trial_config(base: RunConfig, chosen: Mapping[str, Any], fixed: Mapping[str, Any]) -> RunConfig:
    """μ's bounds move with it, as they do for `stro train --set mu=...`."""
    values = base.flat()
    scale = chosen["mu"] / values["mu"] if isinstance(chosen.get("mu"), int | float) else 1
    bounds = {key: values[key] * scale for key in ("mu_min", "mu_max") if key in values and key not in fixed}
    return stored_config(values | bounds | dict(chosen))
