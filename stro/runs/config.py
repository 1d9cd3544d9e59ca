"""A run's settings. Later wins: defaults, preset, file, flags. This module loads without torch."""

import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from gymnasium.envs.registration import EnvSpec
from pydantic import BeforeValidator, Field, JsonValue

from stro.errors import InputError, suggestion
from stro.settings.algorithms import SETTINGS, resolve
from stro.settings.limits import check_memory
from stro.settings.schemas import REMOVED, Settings, validated
from stro.simulation.registry import find_spec
from stro.simulation.survey import offers_masks, survey
from stro.trust_region.options import Count, Integer, Number, Options

MAX_STEPS = 10**12
MAIN_KEYS = {"env", "env_kwargs", "algo", "steps", "seed", "preset", "eval_every"}
MAIN_KEYS |= {"n_envs", "n_steps", "gamma", "net_arch", "ent_coef", "mu", "learning_rate", "masks", "memory"}
SUFFIXES = {"": 1, "k": 10**3, "m": 10**6}


def _whole_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?) ?([km]?)", text := value.strip().lower())
    if not found or re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ValueError("write a count of steps as 1000000, 1e6, 1_000_000, 1M or 500k")
    number = Decimal(found[1].replace("_", "")) * SUFFIXES[found[2]]
    if number != int(number):
        raise ValueError("should be a whole number")
    return int(number)


Steps = Annotated[Count, Field(le=MAX_STEPS), BeforeValidator(_whole_number)]


class RunOptions(Options):
    """The run"""

    env: str = Field(description="a Gymnasium id, or module:Id")
    env_kwargs: dict[str, JsonValue] = Field({}, description="arguments of the environment's constructor")
    algo: Literal["stro", "ppo", "trpo"] = Field("stro", description="stro, ppo or trpo")
    steps: Steps = Field(1_000_000, description="environment steps in all")
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = Field(0, description="of the environments and the agent")
    preset: str = Field("tuned", description="where the settings that are not given come from")
    cores: Annotated[Count, Field(le=1024)] | None = Field(None, description="null uses more than one where it pays")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
    eval_every: Steps | None = Field(None, description="steps between evaluations, which keep best_model.zip")
    eval_episodes: Annotated[Count, Field(le=10_000)] = Field(10, description="episodes in each evaluation")
    eval_max_steps: Steps | None = Field(None, description="cap on an evaluation episode; null follows the env")
    checkpoint_seconds: Annotated[Number, Field(ge=0)] | None = Field(
        None, description="between checkpoints; null is 5, or more if they would cost over 1% of the time"
    )


def parse_steps(text: str) -> int:
    return validated(RunOptions, {"env": "", "steps": text}).steps


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. The entries of `env_kwargs` are merged one by one."""
    values: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | value if both else value
    return values


def _yaml_value(value: Any) -> str:
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))  # YAML 1.1 readers need the point
    if isinstance(value, str) and re.fullmatch(r"(?!(true|false|null|none|yes|no|on|off)$)[a-z][\w/.-]*", value, re.I):
        return value
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class RunConfig:
    options: RunOptions
    settings: Settings

    @property
    def spec(self) -> EnvSpec:
        return find_spec(self.options.env, self.options.env_kwargs)

    def flat(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json") | self.settings.model_dump(mode="json")

    def to_yaml(self, keys: Container[str] | None = None) -> str:
        """The settings in `keys`, or all, in groups, each with its meaning as a comment."""
        groups: dict[str, str] = {}
        for key, value in self.flat().items():
            kind = RunOptions if key in RunOptions.model_fields else type(self.settings)
            group = next(part for part in kind.__mro__ if key in vars(part).get("__annotations__", ()))
            if keys is None or key in keys:
                line = f"{f'{key}: {_yaml_value(value)}':<30}  # {kind.model_fields[key].description}\n"
                groups[str(group.__doc__)] = groups.get(str(group.__doc__), "") + line
        return "\n".join(f"# {title}\n{lines}" for title, lines in groups.items())

    def main_keys(self) -> set[str]:
        """Those that a user should look at first, and any other that the preset would not give."""
        values = self.flat()
        usual = resolve_config({key: values[key] for key in MAIN_KEYS & values.keys()}).flat()
        return {key for key, value in values.items() if key in MAIN_KEYS or value != usual[key]}


def _split(values: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    if "env" not in values:
        typo = next((key for key in values if suggestion(key, ["env"]) and key != "n_envs"), None)
        raise InputError(
            f"There is no setting {typo!r}. Did you mean env?" if typo else "Name an environment: --env ID."
        )
    own = {key: value for key, value in values.items() if key in RunOptions.model_fields}
    return validated(RunOptions, own), {key: value for key, value in values.items() if key not in own}


def resolve_config(values: Mapping[str, Any]) -> RunConfig:
    """Complete and check flat `values`. The environment is made once, to see its spaces."""
    options, given = _split(values)
    spec = find_spec(options.env, options.env_kwargs)
    facts = survey(spec)
    settings = resolve(options.algo, given, options.preset, facts.task, RunOptions.model_fields)
    if settings.use_sde and not facts.continuous:
        raise InputError(f"use_sde needs continuous actions, and {spec.id} has none.")
    check_memory(settings, facts.observation_space)
    if settings.masks == "auto":
        settings = settings.model_copy(update={"masks": offers_masks(spec)})
    return RunConfig(options, settings)


def stored_config(values: Mapping[str, Any]) -> RunConfig:
    """The config of a run folder, which is complete. No preset is read, and no environment imported."""
    options, given = _split(values)
    return RunConfig(options, validated(SETTINGS[options.algo], {k: v for k, v in given.items() if k not in REMOVED}))
