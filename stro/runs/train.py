"""Start a run, or carry one on."""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from stro.agent.algorithm import STRO
from stro.errors import InputError
from stro.runs.config import RunConfig, RunOptions
from stro.runs.evaluate import require_playable
from stro.runs.folder import RunFolder, RunInfo, package_versions
from stro.runs.logs import is_untrained
from stro.runs.recorder import Progress, Recorder
from stro.runs.reporting import Notify, silent
from stro.runs.resuming import find_start, whole_model
from stro.runs.signals import StopRequest
from stro.runs.trainee import Trainee
from stro.settings.limits import check_memory
from stro.settings.schemas import validated
from stro.simulation.survey import survey

Watch = Callable[[Progress], None]


def train(config: RunConfig, out: str | os.PathLike[str], watch: Watch = silent) -> RunInfo:
    """Train in a new run folder. `watch` is called after each iteration, and may raise to stop the run."""
    folder = RunFolder(out)
    with folder.locked():
        folder.require_unused()
        return _run(folder, config, RunInfo(command=sys.argv), None, watch, silent)


def resume(
    run: str | os.PathLike[str],
    steps: int | None = None,
    cores: int | None = None,
    device: str | None = None,
    watch: Watch = silent,
    notify: Notify = silent,
) -> RunInfo:
    """Carry on from the last checkpoint, to `steps` in all if given. `notify` hears of all that is not routine."""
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
        model = whole_model(folder.model)
        if _is_done(config, info) and not folder.checkpoint.exists():
            if not model:
                raise InputError(f"{folder.model} is missing or damaged, with no checkpoint.zip to write it from.")
            return info
        if model and model.num_timesteps:
            require_playable(model, config.spec)
        check_memory(config.settings, survey(config.spec).observation_space)
        return _run(folder, config, info, model, watch, notify)


def _is_done(config: RunConfig, info: RunInfo) -> bool:
    return info.status == "done" and info.steps >= config.options.steps


def _run(
    folder: RunFolder, config: RunConfig, info: RunInfo, model: STRO | None, watch: Watch, notify: Notify
) -> RunInfo:
    trainee = Trainee(config)
    with closing(trainee.env), StopRequest() as stop:
        start, steps = find_start(folder, config, trainee, info, model), trainee.model.num_timesteps
        if _is_done(config, info) and not start.lost:
            return info
        for file in start.lost:
            notify(f"{file} is missing or damaged, so it is written again from the checkpoint.")
        if steps < trainee.budget and not start.exact:
            info.fresh_episodes_at = sorted({*info.fresh_episodes_at, steps})
            notify("This environment's state cannot be restored, so the run goes on with fresh episodes.")
        if folder.is_run:
            folder.update_options(config)
        else:
            folder.write_config(config)  # first of all, since it makes the folder a run that can be resumed
        info.status, info.error, info.untrained, info.versions = "running", None, None, package_versions()
        info.seed, info.cores, info.device = config.options.seed, trainee.cores, str(trainee.model.device)
        recorder = Recorder(folder, config, trainee, info, start, stop, watch)
        try:
            folder.write_info(info)
            with recorder.opened(notify):
                if steps < trainee.budget:
                    trainee.learn(recorder)
                recorder.finish()
        except BaseException as error:
            info.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            info.error = f"{type(error).__name__}: {error}"
            with suppress(OSError):  # a full disk may be the very cause
                folder.write_info(info)
            raise
        info.status, info.untrained = "done", is_untrained(folder, config.options.algo)
        folder.write_info(info)
    return info
