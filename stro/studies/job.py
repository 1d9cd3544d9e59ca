"""One run, as a launcher sees it. This module loads without torch."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stro.errors import InputError
from stro.runs.config import RunConfig
from stro.runs.folder import RunFolder
from stro.studies.folder import read_json

LOG = "run.log"
EVALUATION = "evaluation.json"
FLAGS = ("env", "algo", "steps", "seed", "preset", "cores")


class FinalEvaluation(BaseModel):
    """evaluation.json: deterministic episodes of the policy after `steps`."""

    steps: int
    returns: list[float]
    capped: int


def read_evaluation(folder: RunFolder, steps: int) -> FinalEvaluation | None:
    file = folder.path / EVALUATION
    found = read_json(FinalEvaluation, file) if file.exists() else None
    return found if found and found.steps == steps else None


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
