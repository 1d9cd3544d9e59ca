"""Find the policy that a command is pointed at: in a run folder, or in a model file that stands alone."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stro.agent.algorithm import STRO
from stro.agent.storage.model_file import is_ours
from stro.errors import InputError, suggestion
from stro.runs.config import TASK_KEYS, RunOptions, merged
from stro.runs.folder import RunFolder
from stro.settings.schemas import validated

MAY_SET = sorted({*TASK_KEYS, "masks"})


def locate(source: str | os.PathLike[str], best: bool = False) -> tuple[RunFolder | None, Path]:
    """The run, if there is one, and the model file."""
    path = Path(source)
    if not path.exists() and Path(f"{path}.zip").is_file():
        path = Path(f"{path}.zip")  # as SB3 names them
    if path.is_file():
        if best:
            raise InputError(f"--best goes with a run folder, and {path} is a file.")
        folder = RunFolder(path.parent)
        return folder if folder.is_run and folder.info_file.exists() else None, path
    if not path.exists():
        raise InputError(f"{path} is not a run folder or a model file: it does not exist.")
    (folder := RunFolder(path)).require_run()
    if not (file := folder.best_model if best else folder.model).is_file():
        folder.read_runnable_config()  # which may know a deeper cause
        cause = "Train with --set eval_every=N to keep one." if best else "It has not reached a checkpoint yet."
        raise InputError(f"{folder.path} has no {file.name}. {cause}")
    return folder, file


def open_policy(
    source: str | os.PathLike[str], best: bool, changes: Mapping[str, Any], trusted: bool = False
) -> tuple[RunOptions | None, STRO]:
    """The model, and the run's options with `changes`. A bare model has options only if `changes` name an env."""
    if key := next((key for key in changes if key not in MAY_SET), None):
        raise InputError(f"--set cannot change {key} here. It takes {', '.join(MAY_SET)}.{suggestion(key, MAY_SET)}")
    folder, file = locate(source, best)
    values = merged(folder.read_runnable_config().options.model_dump() if folder else {}, changes)
    if not is_ours(file):
        raise InputError(f"{file} is not a stro model file. To go on from one of SB3's, use stro train --init.")
    model = STRO.load(file, device="cpu", trusted=trusted)
    if "masks" in values:
        model.masks = values.pop("masks")
    if values and "env" not in values:
        raise InputError(f"{file} is outside a run folder, so name its environment: --env ID.")
    return validated(RunOptions, values) if values else None, model
