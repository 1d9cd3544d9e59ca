"""A run's settings. Later wins: defaults, preset, file, flags. This module loads without torch."""

import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Annotated, Any, Literal

from gymnasium.envs.registration import EnvSpec
from pydantic import BeforeValidator, Field, JsonValue

from stro.errors import InputError, suggestion
from stro.runs.baselines.peers import require_peer
from stro.runs.class_lists import ClassList, with_arguments
from stro.settings.algorithms import SETTINGS, resolve
from stro.settings.baselines import BaselineSettings
from stro.settings.limits import check_memory
from stro.settings.schemas import REMOVED, Settings, validated
from stro.simulation.backends.atari import Atari
from stro.simulation.importing import load_class
from stro.simulation.registry import find_spec
from stro.simulation.survey import offers_masks, survey
from stro.simulation.wrappers import with_wrappers
from stro.trust_region.options import Count, Integer, Number, Options

MAX_STEPS = 10**12
ATARI_STACK = 4
# What a policy is played on.
TASK_KEYS = {"env", "env_kwargs", "wrappers", "frame_stack", "eval_max_steps"}
MAIN_KEYS = {"env", "env_kwargs", "wrappers", "frame_stack", "algo", "steps", "seed", "preset", "eval_every"}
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
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: {} if value is None else value)]


class RunOptions(Options):
    """The run"""

    env: str = Field(description="a Gymnasium id, or module:Id")
    env_kwargs: Arguments = Field({}, description="arguments of the environment's constructor")
    wrappers: ClassList = Field([], description="Gymnasium wrappers as module:Class, the innermost first")
    frame_stack: Annotated[Count, Field(le=256)] = Field(1, description="observations that the policy sees at once")
    algo: Literal["stro", "ppo", "trpo", "sac"] = Field("stro", description="stro, ppo, trpo or sac")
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
    stop_at: Number | None = Field(None, description="end the run at this mean return")
    callbacks: ClassList = Field([], description="SB3 callbacks as module:Class")

    @property
    def spec(self) -> EnvSpec:
        spec, wrappers = find_spec(self.env, self.env_kwargs), with_arguments(self.wrappers)
        if self.frame_stack > 1 and (wrappers or not Atari.plays(spec, training=True)):
            wrappers.append(("stro.simulation.frame_stack:FrameStack", {"count": self.frame_stack}))
        elif self.frame_stack not in (1, ATARI_STACK):
            raise InputError(f"Atari's frames come in stacks of {ATARI_STACK} already. Leave frame_stack out.")
        return with_wrappers(spec, wrappers)

    def named_code(self, callbacks: bool = True) -> list[str]:
        """The `module:Name` of everything that the run imports."""
        classes = with_arguments([*self.wrappers, *(self.callbacks if callbacks else ())])
        return [name for name in (self.env, *(name for name, _ in classes)) if ":" in name]


def parse_steps(text: str) -> int:
    return validated(RunOptions, {"env": "", "steps": text}).steps


def _overlaid(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _overlaid(below.get(key), value) for key, value in above.items()}


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Mappings are merged entry by entry, at any depth, and a layer's dotted keys nest."""
    values: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            values = _overlaid(values, reduce(lambda inner, part: {part: inner}, str(key).split(".")[::-1], value))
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
        return self.options.spec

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
    if "env" not in (values := merged(values)):
        typo = next((key for key in values if suggestion(key, ["env"]) and key != "n_envs"), None)
        raise InputError(
            f"There is no setting {typo!r}. Did you mean env?" if typo else "Name an environment: --env ID."
        )
    own = {key: value for key, value in values.items() if key in RunOptions.model_fields}
    return validated(RunOptions, own), {key: value for key, value in values.items() if key not in own}


def resolve_config(values: Mapping[str, Any]) -> RunConfig:
    """Complete and check flat `values`. The environment is made once, to see its spaces."""
    options, given = _split(values)
    for name, arguments in with_arguments(options.callbacks):
        from stable_baselines3.common.callbacks import BaseCallback  # which loads torch

        load_class(name, BaseCallback, arguments)
    facts = survey(spec := options.spec)
    settings = resolve(options.algo, given, options.preset, facts.task, RunOptions.model_fields)
    if settings.use_sde and not facts.continuous:
        raise InputError(f"use_sde needs continuous actions, and {spec.id} has none.")
    check_memory(settings, facts.observation_space)
    if settings.masks == "auto":
        settings = settings.model_copy(update={"masks": offers_masks(spec)})
    if isinstance(settings, BaselineSettings):
        require_peer(settings, facts.action_space, settings.masks is True)
    return RunConfig(options, settings)


def stored_config(values: Mapping[str, Any]) -> RunConfig:
    """The config of a run folder, which is complete. No preset is read, and no environment imported."""
    options, given = _split(values)
    return RunConfig(options, validated(SETTINGS[options.algo], {k: v for k, v in given.items() if k not in REMOVED}))
