"""What a study asks for, and the runs that follow from it. This module loads without torch."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from stro.errors import InputError, suggestion
from stro.runs.baselines.peers import NoPeer
from stro.runs.config import RunConfig, merged, resolve_config
from stro.runs.folder import RunFolder
from stro.runs.yaml_input import read_mapping
from stro.settings.algorithms import SETTINGS
from stro.settings.schemas import validated
from stro.studies.folder import Entry, LeftOut, folder_name
from stro.studies.launch.job import Job
from stro.trust_region.options import Options

MAX_RUNS = 10_000
DEFAULT_SEEDS = 5
DEFAULT_ALGOS = ("stro", "ppo", "trpo")
# Either of the two can win by far, so a study that names no variants runs PPO both matched and as its users do.
USUAL_PPO, USUAL_SETTINGS = "PPO (SB3 defaults)", {"algo": "ppo", "preset": "usual"}
NOT_SETTINGS = {
    **dict.fromkeys(["env", "envs"], "use --env"),
    **dict.fromkeys(["seed", "seeds"], "use --seeds"),
    "algo": "use --algo",
    "per_env": "it goes in a study file",
}
StudySource = str | os.PathLike[str] | Mapping[str, Any] | None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _seed_list(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        if len(value) > MAX_RUNS or len(set(map(repr, value))) < len(value):
            raise ValueError(f"should hold at most {MAX_RUNS:,} seeds, and none twice")
        return list(value)
    if type(value) is not int or not 1 <= value <= MAX_RUNS:
        raise ValueError(f"should be a count from 1 to {MAX_RUNS:,}, or a list such as [100, 101]")
    return list(range(value))


Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=80)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Seeds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**32)]], Field(min_length=1), BeforeValidator(_seed_list)]


class Layer(Options):
    """Any other key is a setting of the runs, as in a file for `stro train --config`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    envs: Names | None = None
    seeds: Seeds | None = None
    per_env: dict[str, dict[str, Any]] = Field(default={})

    def settings(self, env: str) -> dict[str, Any]:
        return merged(self.model_extra or {}, self.per_env.get(env, {}))

    def setting_names(self) -> set[str]:
        return set(self.model_extra or {}).union(*self.per_env.values())


class Study(Layer):
    variants: dict[Name, Annotated[Layer, BeforeValidator(lambda value: {} if value is None else value)]] = Field(
        default={}
    )
    baselines: Names = Field(default=[])


@dataclass(frozen=True)
class Plan:
    """In the study's own order. `baselines` is empty unless the study names them."""

    runs: list[tuple[Entry, Job]]
    baselines: list[str]
    left_out: list[LeftOut]


def _refuse(keys: set[str], where: str, reasons: Mapping[str, str]) -> None:
    if found := [key for key in reasons if key in keys]:
        raise InputError(f"{where} cannot set {found[0]}: {reasons[found[0]]}.")


def _check_known(names: Sequence[str], known: Sequence[str], what: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{unknown[0]!r} is not one of the study's {what}.{suggestion(unknown[0], known)}")


def as_mapping(source: StudySource) -> Mapping[str, Any]:
    return source if isinstance(source, Mapping) else read_mapping(Path(source)) if source else {}


def read_study(source: StudySource, envs: Sequence[str]) -> Study:
    study = validated(Study, as_mapping(source))
    for key in study.model_extra or {}:
        if key not in ("env", "seed") and (hint := suggestion(key, Study.model_fields)) and not _is_setting(key):
            raise InputError(f"A study has no key {key!r}.{hint}")
    plural = {"env": "list them under envs", "seed": "use seeds"}
    _refuse(study.setting_names(), "A study", plural | {"algos": "name each under variants, or use --algo"})
    for name, variant in study.variants.items():
        _refuse(variant.setting_names(), f"The variant {name}", plural | {"steps": "every variant gets the same steps"})
    for layer in (study, *study.variants.values()):
        _check_known([*layer.per_env, *(layer.envs or [])], [*(study.envs or []), *envs], "envs")
    return study


def _is_setting(key: str) -> bool:
    return key == "steps" or any(key in kind.model_fields for kind in SETTINGS.values())


def _algo(study: Study, name: str, variant: Layer) -> str:
    """A variant that is named after an algorithm needs to say no more."""
    implied = name.lower() if name.lower() in SETTINGS else study.settings("").get("algo", "stro")
    return variant.settings("").get("algo", implied)


def _variants(study: Study, algos: Sequence[str]) -> dict[str, Layer]:
    for algo in algos:
        if algo not in SETTINGS:
            raise InputError(f"There is no algorithm {algo!r}. Choose from {', '.join(SETTINGS)}.")
    if not study.variants:
        own = study.settings("").get("algo")
        variants = {}
        for algo in algos or ([own] if own else DEFAULT_ALGOS):
            variants[str(algo).upper()] = Layer()
            if algo == "ppo":
                variants[USUAL_PPO] = Layer.model_validate(USUAL_SETTINGS)
        return variants
    return {name: each for name, each in study.variants.items() if not algos or _algo(study, name, each) in algos}


def _check_folders(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(folder_name(name).casefold(), name)) != name:
            raise InputError(f"{other!r} and {name!r} would share the folder {folder_name(name)}. Rename one.")


def _settings_since(cell: Path, algo: str) -> dict[str, Any]:
    """The settings that stro has gained since this variant's oldest run began, as they hold for that run."""
    keys = {file: set(re.findall(rb"^\w+(?=:)", file.read_bytes(), re.M)) for file in cell.glob("*/config.yaml")}
    if keys:
        oldest = min(keys, key=lambda file: len(keys[file]))
        with suppress(InputError):  # the damage is reported with the run
            if (config := RunFolder(oldest.parent).read_config()).options.algo == algo:
                stored = config.settings.model_dump(mode="json")
                return {key: value for key, value in stored.items() if key.encode() not in keys[oldest]}
    return {}


def with_seed(config: RunConfig, seed: int) -> RunConfig:
    return replace(config, options=config.options.model_copy(update={"seed": seed}))


def plan_study(
    source: StudySource,
    out: Path,
    envs: Sequence[str] = (),
    algos: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | str | None = None,
) -> Plan:
    """Check every run's settings before any run starts. The arguments win over the study."""
    envs, algos = _listed(envs), [algo.lower() for algo in _listed(algos)]
    flags = {} if steps is None else {"steps": steps}
    _refuse(set(settings or {}), "--set", NOT_SETTINGS | dict.fromkeys(flags, "--steps is given too"))
    study, given = read_study(source, envs), validated(Layer, {"seeds": seeds, **flags, **(settings or {})})
    if not (envs := list(dict.fromkeys(envs or study.envs or []))):
        raise InputError("Name an environment: --env ID, or envs in a study file.")
    variants = _variants(study, algos)
    _check_known(study.baselines, list(study.variants or variants), "variants")
    _check_folders(envs)
    _check_folders(list(variants))
    cells = [(env, name) for env in envs for name, each in variants.items() if each.envs is None or env in each.envs]
    seeds_of = {name: given.seeds or v.seeds or study.seeds or range(DEFAULT_SEEDS) for name, v in variants.items()}
    if not 0 < (count := sum(len(seeds_of[name]) for _, name in cells)) <= MAX_RUNS:
        raise InputError(f"These envs, variants and seeds make {count:,} runs. A study holds from 1 to {MAX_RUNS:,}.")
    runs, left_out = [], []
    usual = not study.variants and USUAL_PPO in variants
    for env, name in cells:
        own = {"env": env, "algo": (algo := _algo(study, name, variants[name]))}
        earlier = _settings_since(out / Entry(env=env, variant=name, seed=0).path.parent, algo)
        values = merged(earlier, study.settings(env), own, variants[name].settings(env), given.settings(env))
        values |= USUAL_SETTINGS if usual and name == USUAL_PPO else {}
        values["cores"] = values.get("cores") or 1
        try:
            config = resolve_config(values)
        except NoPeer as error:
            left_out.append(LeftOut(env=env, variant=name, reason=error.reason))
            continue
        except InputError as error:
            raise InputError(f"{name} on {env}: {error}") from None
        for seed in seeds_of[name]:
            entry = Entry(env=env, variant=name, seed=seed)
            runs.append((entry, Job(out / entry.path, with_seed(config, seed), values)))
    if not runs:
        raise InputError(f"There is nothing to run: {left_out[0]}")
    both = usual and "PPO" in study.baselines and USUAL_PPO not in study.baselines
    return Plan(runs, [*study.baselines, *[USUAL_PPO] * both], left_out)
