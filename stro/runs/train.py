"""Start a run, or carry one on."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from stro.agent.algorithm import STRO
from stro.errors import InputError
from stro.runs.callbacks import Callbacks, user_callbacks
from stro.runs.config import RunConfig, RunOptions
from stro.runs.evaluate import require_playable
from stro.runs.folder import RunFolder, RunInfo, package_versions
from stro.runs.logs import is_untrained
from stro.runs.origin import Origin, start_from
from stro.runs.recorder import Progress, Reached, Recorder
from stro.runs.reporting import Notify, silent
from stro.runs.resuming import find_start, whole_model
from stro.runs.signals import StopRequest
from stro.runs.trainee import Trainee
from stro.settings.limits import check_memory
from stro.settings.schemas import validated
from stro.simulation.survey import survey

Watch = Callable[[Progress], None]
WRAPPING = {"wrappers", "frame_stack"}


def train(
    config: RunConfig,
    out: str | os.PathLike[str],
    watch: Watch = silent,
    callbacks: Callbacks = None,
    init: Origin | None = None,
) -> RunInfo:
    """Train in a new run folder. `watch` is called after each iteration, and may raise to stop the run.

    `callbacks` are SB3's, and come after the config's. With `init`, make the config with `init.config`.
    """
    folder = RunFolder(out)
    with folder.locked():
        folder.require_unused()
        info = RunInfo(command=sys.argv, init=init.name if init else None)
        return _run(folder, config, info, None, watch, silent, callbacks, init.model if init else None)


def resume(
    run: str | os.PathLike[str],
    steps: int | None = None,
    cores: int | None = None,
    device: str | None = None,
    watch: Watch = silent,
    notify: Notify = silent,
    callbacks: Callbacks = None,
) -> RunInfo:
    """Carry on from the last checkpoint, to `steps` in all if given. `notify` hears of all that is not routine."""
    folder = RunFolder(run)
    folder.require_run()
    if folder.prune_file.exists():
        raise InputError(f"{folder.path} holds a pruned policy. Resume the run that it came from, then prune again.")
    with folder.locked():
        config, info = folder.read_runnable_config(callbacks=True), folder.read_info()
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
        return _run(folder, config, info, model, watch, notify, callbacks)


def _is_done(config: RunConfig, info: RunInfo) -> bool:
    goal = config.options.stop_at
    reached = info.reached is not None and goal is not None and info.reached >= goal
    return info.status == "done" and (reached or info.steps >= config.options.steps)


def _stored_origin(folder: RunFolder, info: RunInfo) -> STRO | None:
    """A run that stopped before its first checkpoint begins again from the same policy."""
    if info.init and not folder.init_model.exists():
        raise InputError(f"{folder.init_model} is missing, and the run has no checkpoint yet. Restore it.")
    return STRO.load(folder.init_model, device="cpu") if folder.init_model.exists() else None


def _learn(trainee: Trainee, recorder: Recorder, others: list[BaseCallback]) -> None:
    if trainee.model.num_timesteps >= trainee.budget:
        recorder.finish()
        return
    callback = CallbackList([recorder, *others]) if others else recorder
    try:
        trainee.learn(callback)
    except Reached:
        callback.on_training_end()


def _run(
    folder: RunFolder,
    config: RunConfig,
    info: RunInfo,
    model: STRO | None,
    watch: Watch,
    notify: Notify,
    callbacks: Callbacks,
    origin: STRO | None = None,
) -> RunInfo:
    trainee = Trainee(config)
    with closing(trainee.env), StopRequest() as stop, ExitStack() as logs:
        start, steps = find_start(folder, config, trainee, info, model), trainee.model.num_timesteps
        if _is_done(config, info) and not start.lost:
            return info
        others = user_callbacks(config, folder, callbacks)
        if not steps and (origin := origin or _stored_origin(folder, info)):
            start_from(origin, trainee.model)
        for file in start.lost:
            notify(f"{file} is missing or damaged, so it is written again from the checkpoint.")
        if steps < trainee.budget and not start.exact:
            info.fresh_episodes_at = sorted({*info.fresh_episodes_at, steps})
            notify("This environment's state cannot be restored, so the run goes on with fresh episodes.")
        if folder.is_run:
            folder.update_options(config)
        else:
            if origin:
                origin.save(folder.init_model)
            folder.write_config(config)  # before the rest, since it makes the folder a run that can be resumed
        info.status, info.error, info.untrained, info.versions = "running", None, None, package_versions()
        info.seed, info.cores, info.device = config.options.seed, trainee.cores, str(trainee.model.device)
        info.reached, info.needs = None, list(config.options.model_dump(include=WRAPPING, exclude_defaults=True))
        recorder = Recorder(folder, config, trainee, info, start, stop, watch)
        try:
            folder.write_info(info)
            logs.enter_context(recorder.opened(notify))
            _learn(trainee, recorder, others)
        except BaseException as error:
            info.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            info.error = f"{type(error).__name__}: {error}"
            with suppress(OSError):  # a full disk may be the very cause
                folder.write_info(info)
            raise
        info.status, info.reached = "done", config.options.stop_at if recorder.has_reached() else None
        info.untrained = not folder.init_model.exists() and is_untrained(folder, config.options.algo)
        folder.write_info(info)
    return info
