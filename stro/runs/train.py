"""Start a run, or carry one on."""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from stro.agent.storage.archive import blaming, read_archive
from stro.agent.storage.training_state import restore_training_state
from stro.errors import InputError
from stro.runs.config import RunConfig, RunOptions
from stro.runs.folder import RunFolder, RunInfo, package_versions
from stro.runs.recorder import Progress, Recorder
from stro.runs.reporting import Notify, silent
from stro.runs.signals import StopRequest
from stro.runs.trainee import Trainee
from stro.settings.limits import check_memory
from stro.settings.schemas import validated
from stro.simulation.survey import survey

Watch = Callable[[Progress], None]
# A run's results would mean nothing if any other setting changed on the way.
MAY_CHANGE = {"steps", "cores", "device", "checkpoint_seconds", "eval_every"}


def train(config: RunConfig, out: str | os.PathLike[str], watch: Watch = silent) -> RunInfo:
    """Train in a new run folder. `watch` is called after each iteration, and may raise to stop the run."""
    folder = RunFolder(out)
    with folder.locked():
        folder.require_unused()
        return _run(folder, config, RunInfo(command=sys.argv), watch, silent)


def resume(
    run: str | os.PathLike[str],
    steps: int | None = None,
    cores: int | None = None,
    device: str | None = None,
    watch: Watch = silent,
    notify: Notify = silent,
) -> RunInfo:
    """Carry on from the last checkpoint, to `steps` in all if given. `notify` hears of episodes that start anew."""
    folder = RunFolder(run)
    folder.require_run()
    if folder.prune_file.exists():
        raise InputError(f"{folder.path} holds a pruned policy. Resume the run that it came from, then prune again.")
    with folder.locked():
        config, info = folder.read_runnable_config(), folder.read_info()
        changes = {key: value for key, value in {"steps": steps, "cores": cores, "device": device}.items() if value}
        if steps and steps < info.steps:
            raise InputError(f"{folder.path} has {info.steps:,} steps already. --steps is the new total: raise it.")
        config = replace(config, options=validated(RunOptions, dict(config.options) | changes))
        if info.status == "done" and info.steps >= config.options.steps:
            return info
        if info.steps and not folder.checkpoint.exists():
            raise InputError(f"{folder.path} has no checkpoint.zip, so it can be evaluated but not resumed.")
        check_memory(config.settings, survey(config.spec).observation_space)
        return _run(folder, config, info, watch, notify)


def _restore(folder: RunFolder, config: RunConfig, trainee: Trainee, info: RunInfo, notify: Notify) -> dict[str, Any]:
    """Returns the recorder's part of the checkpoint."""
    if not folder.checkpoint.exists():
        return {}
    state = read_archive(folder.checkpoint, "checkpoint", trainee.model.device)
    with blaming(folder.checkpoint):
        if state["steps"] == 0:
            return {}
        then, now = state["recorder"]["config"], config.flat()
        if key := next((key for key in then if key not in MAY_CHANGE and now[key] != then[key]), None):
            raise InputError(
                f"{folder.config_file} has {key}: {now[key]}, but the run has used {then[key]}. Put it back."
            )
        if not restore_training_state(trainee.model, state):
            info.fresh_episodes_at = sorted({*info.fresh_episodes_at, state["steps"]})
            notify("This environment's state cannot be restored, so the run goes on with fresh episodes.")
        return state["recorder"]


def _run(folder: RunFolder, config: RunConfig, info: RunInfo, watch: Watch, notify: Notify) -> RunInfo:
    trainee = Trainee(config)
    with closing(trainee.env), StopRequest() as stop:
        saved = _restore(folder, config, trainee, info, notify)
        if not (resumed := folder.is_run):
            folder.write_config(config)  # first of all, since it makes the folder a run that can be resumed
        info.status, info.error, info.versions = "running", None, package_versions()
        info.seed, info.cores, info.device = config.options.seed, trainee.cores, str(trainee.model.device)
        recorder = Recorder(folder, config, trainee, info, saved, stop, watch)
        try:
            with recorder.resources:
                if resumed:
                    folder.write_config(config)  # not before, or a damaged table would leave it changed
                folder.write_info(info)
                if trainee.model.num_timesteps < trainee.budget:
                    trainee.learn(recorder)
                recorder.finish()
        except BaseException as error:
            info.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            info.error = f"{type(error).__name__}: {error}"
            with suppress(OSError):  # a full disk may be the very cause
                folder.write_info(info)
            raise
        info.status = "done"
        folder.write_info(info)
    return info
