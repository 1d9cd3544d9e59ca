"""One run, as a launcher sees it. This module loads without torch."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stro.errors import InputError
from stro.runs.config import RunConfig
from stro.runs.folder import RunFolder
from stro.studies.folder import LOG, read_evaluation

FLAGS = ("env", "algo", "steps", "seed", "preset", "cores")


@dataclass(frozen=True)
class Job:
    """`given` holds the settings that were asked for, from which `config` was resolved."""

    path: Path
    config: RunConfig
    given: dict[str, Any] = field(default_factory=dict)
    evaluate: bool = True

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def log(self) -> Path:
        return self.path / LOG

    def steps_done(self) -> int:
        try:
            return self.folder.read_info().steps
        except InputError:
            return 0

    def is_trained(self) -> bool:
        try:
            return self.folder.read_info().status == "done"
        except InputError:
            return False  # running it reports the damage, and the other runs go on

    def is_finished(self) -> bool:
        try:
            return self.is_trained() and not (self.evaluate and not read_evaluation(self.folder, self.steps_done()))
        except InputError:
            return False

    def arguments(self) -> list[str]:
        """The `stro train` command that makes the same run."""
        words = ["stro", "train"]
        for flag in FLAGS:
            words += [f"--{flag}", str(getattr(self.config.options, flag))]
        flat = self.config.flat()
        for key in self.given:
            if key not in FLAGS:
                words += ["--set", f"{key}={json.dumps(flat[key], ensure_ascii=False)}"]
        return [*words, "--out", str(self.path)]

    def command(self) -> str:
        return shlex.join(["stro", "resume", str(self.path)] if self.folder.is_run else self.arguments())
