"""The files of one run. This module loads without torch."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stro.errors import InputError
from stro.files import remove_leftovers, write_text
from stro.runs.config import RunConfig, merged, stored_config
from stro.runs.yaml_input import change_values, read_mapping
from stro.simulation.importing import is_program

FORMAT = 1
PACKAGES = ("stro", "stable-baselines3", "sb3-contrib", "gymnasium", "mujoco", "ale-py", "torch", "numpy")
# Evaluation and plots rest on these, so a config.yaml that has lost them must not get their defaults.
VITAL_KEYS = ("env", "env_kwargs", "algo", "seed", "eval_max_steps", "n_envs")


def package_versions() -> dict[str, str]:
    return {"python": sys.version.split()[0]} | {name: version(name) for name in PACKAGES}


class RunInfo(BaseModel):
    """run.json. `steps`, `seconds` and the `rows` of each log are those of the last checkpoint."""

    model_config = ConfigDict(extra="allow")  # what a person has added stays

    format: int = FORMAT
    status: Literal["running", "done", "interrupted", "failed"] = "running"
    steps: int = 0
    seconds: Annotated[float, Field(description="learning time, without start-up and evaluation")] = 0.0
    rows: dict[str, int] = {}
    seed: int = 0
    cores: int = 1
    device: str = "cpu"
    command: list[str] = []
    versions: dict[str, str] = {}
    checkpoint_seconds: float = 0.0
    # Steps at which a resumed run had to begin new episodes.
    fresh_episodes_at: list[int] = []
    # Of a run that is done: whether it ended before any update was made and kept. Older runs do not say.
    untrained: bool | None = None
    # The `stop_at` that ended the run, if one did.
    reached: float | None = None
    # Where the first policy came from, if it was a trained one.
    init: str | None = None
    # The keys beyond VITAL_KEYS that config.yaml must keep.
    needs: list[str] = []
    error: str | None = None


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config_file, self.info_file = self.path / "config.yaml", self.path / "run.json"
        self.episodes, self.updates = self.path / "episodes.csv", self.path / "updates.csv"
        self.evaluations, self.tensorboard = self.path / "evaluations.csv", self.path / "tensorboard"
        self.model, self.best_model = self.path / "model.zip", self.path / "best_model.zip"
        self.checkpoint, self.curve = self.path / "checkpoint.zip", self.path / "curve.png"
        self.prune_file, self.init_model = self.path / "prune.json", self.path / "init.zip"

    @property
    def is_run(self) -> bool:
        return self.config_file.is_file()

    @property
    def files(self) -> list[Path]:
        """Each one that stro may write here."""
        records = [self.config_file, self.info_file, self.episodes, self.updates, self.evaluations]
        return [*records, self.model, self.best_model, self.checkpoint, self.curve, self.prune_file, self.init_model]

    def require_unused(self) -> None:
        events = self.tensorboard.glob("*tfevents*")  # a new run's would hide them
        if taken := next((file for file in (*self.files, *events) if file.exists()), None):
            raise InputError(f"{self.path} already holds a run ({taken.name}). Use `stro resume`, or another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from None
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is working in {self.path}. Wait for it, or stop it first.") from None
        try:
            for file in self.files:
                remove_leftovers(file)
            yield
        finally:
            lock.release()

    def require_run(self) -> None:
        if not self.is_run:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")

    def read_config(self) -> RunConfig:
        self.require_run()
        info = self.read_info()  # refuses a newer format, before its settings are taken for mistakes
        values, vital = merged(read_mapping(self.config_file)), (*VITAL_KEYS, *info.needs)
        if self.info_file.exists() and (lost := next((key for key in vital if key not in values), None)):
            raise InputError(f"{self.config_file} is incomplete: it has no line for {lost}. Restore it.")
        try:
            return stored_config(values)
        except InputError as error:
            raise InputError(f"{self.config_file}: {error}") from None

    def read_runnable_config(self, callbacks: bool = False) -> RunConfig:
        """As `read_config`, for a caller that will import the environment's and the wrappers' modules."""
        config = self.read_config()
        for name in config.options.named_code(callbacks):
            self._refuse_foreign_code(name.rpartition(":")[0])
        return config

    def _refuse_foreign_code(self, module: str) -> None:
        """A downloaded run must not bring code of its own, nor start a program by naming it as a module."""
        parts, root = module.split("."), self.path.resolve()
        if not all(part.isidentifier() for part in parts):
            return  # looking the id up reports it
        installed = parts[0] not in sys.modules and find_spec(parts[0])
        places = [Path.cwd().joinpath(*parts[:end]) for end in range(1, len(parts) + 1)]
        files = [file for place in places for file in (place / "__init__.py", *place.parent.glob(f"{place.name}.*"))]
        files += [Path(installed.origin)] if installed and installed.origin else []
        inside = any(file.is_file() and file.resolve().is_relative_to(root) for file in files)
        if inside or is_program(module):
            raise InputError(
                f"{self.config_file} asks to import {module}, which is "
                f"{'inside the run folder' if inside else 'no environment module'}. stro runs no code from a run."
            )

    def write_config(self, config: RunConfig) -> None:
        write_text(self.config_file, config.to_yaml())

    def update_options(self, config: RunConfig) -> None:
        """Write the options that differ from the file's. A person's comments stay."""
        old, new = (each.options.model_dump(mode="json") for each in (self.read_config(), config))
        if changes := {key: value for key, value in new.items() if value != old[key]}:
            change_values(self.config_file, changes)

    def read_info(self) -> RunInfo:
        """A run killed at its very start has no run.json, and counts as running at step 0."""
        if not self.info_file.exists():
            return RunInfo()
        try:
            values = json.loads(self.info_file.read_bytes())
            if values["format"] <= FORMAT:
                return RunInfo.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{self.info_file} is damaged: see its {error.errors()[0]['loc'][0]}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{self.info_file} is damaged: {error}.") from None
        raise InputError(
            f"{self.path} has format {values['format']}, and this stro reads up to {FORMAT}. Upgrade stro."
        )

    def write_info(self, info: RunInfo) -> None:
        write_text(self.info_file, info.model_dump_json(indent=2) + "\n")


def unused_folder(parent: Path, name: str) -> Path:
    """Create `name`, or `name-2` and so on. Creating is the test, so two processes never get the same one."""
    number = 1
    while True:
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            number += 1
