"""The files of a study. Each run lives in DIR/ENV/VARIANT/SEED."""

import hashlib
import os
import re
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from stro.errors import InputError
from stro.files import write_text
from stro.runs.folder import RunFolder

# What a study adds to the folder of each run.
LOG, EVALUATION = "run.log", "evaluation.json"
Stored = TypeVar("Stored", bound=BaseModel)


def read_json(kind: type[Stored], path: Path) -> Stored:
    try:
        return kind.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path} is damaged, or from a newer stro: {place} {problem['msg']}.") from None


class FinalEvaluation(BaseModel):
    """evaluation.json: deterministic episodes of the policy after `steps`."""

    steps: int
    returns: list[float]
    capped: int


def read_evaluation(folder: RunFolder, steps: int) -> FinalEvaluation | None:
    file = folder.path / EVALUATION
    found = read_json(FinalEvaluation, file) if file.exists() else None
    return found if found and found.steps == steps else None


def folder_name(name: str) -> str:
    safe = re.sub(r"[^\w.=+]+", "-", name).strip("-.").encode()[:120].decode(errors="ignore")
    return safe or hashlib.sha256(name.encode()).hexdigest()[:8]


class Entry(BaseModel):
    """`error` is why the run's last attempt failed. A process that was killed cannot record that itself."""

    env: str
    variant: str
    seed: int
    error: str | None = None

    @property
    def path(self) -> Path:
        return Path(folder_name(self.env), folder_name(self.variant), str(self.seed))


class LeftOut(BaseModel):
    """A baseline that no library has in the form that an environment needs."""

    env: str
    variant: str
    reason: str

    def __str__(self) -> str:
        return f"{self.variant} is left out on {self.env}. {self.reason}."


class Manifest(BaseModel):
    """study.json: the runs of the latest command, and those that earlier commands began."""

    format: Literal[1] = 1
    baselines: list[str] = []
    left_out: list[LeftOut] = []
    runs: list[Entry] = []


class StudyFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest_file, self.summary_file = self.path / "study.json", self.path / "summary.json"
        self.report, self.report_files = self.path / "report.html", self.path / "report"

    def run(self, entry: Entry) -> RunFolder:
        return RunFolder(self.path / entry.path)

    def read_manifest(self) -> Manifest:
        if not self.manifest_file.exists():
            raise InputError(f"{self.path} is not a study: it has no study.json.")
        return read_json(Manifest, self.manifest_file)

    def earlier_runs(self) -> list[Entry]:
        """Refuses a folder in which the study's files would replace somebody else's."""
        if self.manifest_file.exists():
            return [entry for entry in self.read_manifest().runs if self.run(entry).is_run]
        files = (self.summary_file, self.report, self.report_files, RunFolder(self.path).info_file)
        if taken := next((file for file in files if file.exists()), None):
            raise InputError(f"{self.path} is not a study, and already holds {taken.name}. Choose another --out.")
        return []

    def write_manifest(self, manifest: Manifest) -> None:
        write_text(self.manifest_file, manifest.model_dump_json(indent=1, exclude_none=True) + "\n")
