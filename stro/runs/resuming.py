"""Find where a run stands, and refuse to go on if that would lose anything. Nothing here writes a file."""

import math
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from stro.agent.algorithm import STRO
from stro.agent.storage.archive import blaming, read_archive
from stro.agent.storage.training_state import restore_training_state
from stro.errors import InputError
from stro.runs.config import RunConfig, stored_config
from stro.runs.folder import RunFolder, RunInfo
from stro.runs.logs import EPISODE_COLUMNS, EVALUATION_COLUMNS, Log, episodes_in, require_rows
from stro.runs.trainee import UPDATE_COLUMNS, Trainee

# A run's results would mean nothing if any other setting changed on the way.
MAY_CHANGE = {"steps", "cores", "device", "checkpoint_seconds", "eval_every", "stop_at", "callbacks"}


class Start(NamedTuple):
    saved: dict[str, Any]  # the recorder's part of the checkpoint
    logs: dict[Path, Log]
    exact: bool  # whether the episodes under way go on
    lost: list[Path]  # the model files that must be written again from the checkpoint


def whole_model(file: Path) -> STRO | None:
    """None if the file is missing, cut short or corrupt, so that nothing is lost by writing over it."""
    whole = False
    with suppress(InputError, FileNotFoundError), blaming(file), zipfile.ZipFile(file) as archive:
        whole = archive.testzip() is None
    return STRO.load(file, device="cpu") if whole else None


def find_start(folder: RunFolder, config: RunConfig, trainee: Trainee, info: RunInfo, model: STRO | None) -> Start:
    """Puts `trainee` at the checkpoint, if there is one. `model` is what model.zip holds."""
    saved, exact = _restore(folder, config, trainee)
    steps = trainee.model.num_timesteps
    layouts = {
        folder.episodes: (EPISODE_COLUMNS, steps),
        folder.updates: (("step", *UPDATE_COLUMNS[config.options.algo]), steps),
    }
    if config.options.eval_every:
        layouts[folder.evaluations] = EVALUATION_COLUMNS, saved.get("evaluated_at", 0)
    logs = {path: Log(path, *layout) for path, layout in layouts.items()}
    episodes_in(logs[folder.episodes].sheet)  # or the curve would fail only when the run is over
    if not folder.checkpoint.exists():
        if info.steps or folder.model.exists() or any(log.steps.size for log in logs.values()):
            raise InputError(f"{folder.checkpoint} is missing, so the run cannot be resumed. Restore it.")
    elif info.steps > steps:
        raise InputError(
            f"{folder.checkpoint} is from step {steps:,}, and the run had reached {info.steps:,}. Restore the later "
            "one. To go back instead, move run.json and model.zip away."
        )
    lost = [folder.model] if steps and not model else []
    _check_own(folder.model, model, trainee, info.steps)
    if saved.get("best_at") == steps:  # the checkpoint holds the best model too
        _check_own(folder.best_model, best := whole_model(folder.best_model), trainee, 0)
        lost += [] if best else [folder.best_model]
    elif config.options.eval_every:
        _check_best_model(folder, saved)
    for log in logs.values():
        _check_log(log, folder, config, trainee, saved)
    return Start(saved, logs, exact, lost)


def _restore(folder: RunFolder, config: RunConfig, trainee: Trainee) -> tuple[dict[str, Any], bool]:
    if not folder.checkpoint.exists():
        return {}, True
    state = read_archive(folder.checkpoint, "checkpoint", trainee.model.device)
    with blaming(folder.checkpoint):
        if state["steps"] == 0:
            return {}, True
        then, now = stored_config(state["recorder"]["config"]).flat(), config.flat()
        if key := next((key for key in then if key not in MAY_CHANGE and now[key] != then[key]), None):
            raise InputError(
                f"{folder.config_file} has {key}: {now[key]}, but the run has used {then[key]}. Put it back."
            )
        # Model files hold these, and may be written before `learn` sets them.
        trainee.model._total_timesteps = trainee.budget
        trainee.model._update_current_progress_remaining(min(state["steps"], trainee.budget), trainee.budget)
        return state["recorder"], restore_training_state(trainee.model, state)


def _check_own(file: Path, model: STRO | None, trainee: Trainee, earliest: int) -> None:
    """A model is written after its checkpoint, so a crash can leave an earlier one in its place."""
    if model is None:
        return
    own = earliest <= model.num_timesteps <= trainee.model.num_timesteps
    if model.num_timesteps == trainee.model.num_timesteps > 0:
        with trainee.accepted() as accepted:
            theirs, ours = (torch.cat([p.flatten() for p in each.policy.parameters()]) for each in (model, accepted))
        own = torch.equal(theirs, ours.cpu())
    if not own:
        raise InputError(f"{file} is not the policy of checkpoint.zip, and would be replaced. Move it away.")


def _check_best_model(folder: RunFolder, saved: dict[str, Any]) -> None:
    best, scored = whole_model(folder.best_model), saved.get("best", -math.inf) > -math.inf
    if best and not (scored and saved.get("best_at") in (None, best.num_timesteps)):
        raise InputError(f"{folder.best_model} is not the one that this run kept, and may be replaced. Move it away.")
    if scored and not best:
        raise InputError(
            f"{folder.best_model} is missing or damaged. Restore it, or go on with eval_every: null in config.yaml."
        )


def _check_log(log: Log, folder: RunFolder, config: RunConfig, trainee: Trainee, saved: dict[str, Any]) -> None:
    """The size only raises suspicion, since saving a file again changes it. The rows decide."""
    written, sheet = saved.get("rows", {}).get(log.path.name), log.sheet
    require_rows(log.path, log.rows, written)
    if sheet.size >= saved.get("sizes", {}).get(log.path.name, 0) - len("\n"):
        return
    if written is None and not _looks_whole(log, folder, config, trainee, saved):
        raise InputError(f"{log.path} lacks rows that it had at the checkpoint. Restore it.")
    if log.rows == len(sheet.rows) > 0 and not sheet.records[-1].endswith(("\n", "\r")):
        raise InputError(f"{log.path} seems cut off in its last row. Restore it, or end that line if it is whole.")


def _looks_whole(log: Log, folder: RunFolder, config: RunConfig, trainee: Trainee, saved: dict[str, Any]) -> bool:
    """An older checkpoint has no count of rows, but it knows how each log ended."""
    if log.path == folder.evaluations:
        return not saved["evaluated_at"] or saved["evaluated_at"] in log.steps
    if log.path == folder.updates:  # PPO counts each epoch as an update
        return log.rows * getattr(config.settings, "n_epochs", 1) >= trainee.model._n_updates
    recent, returns = saved["recent"], episodes_in(log.sheet).returns[: log.rows]
    last = np.sort(returns[max(len(returns) - len(recent), 0) :])
    return len(last) == len(recent) and np.allclose(last, np.sort(recent), rtol=1e-3, atol=0.01)  # they may be rounded
