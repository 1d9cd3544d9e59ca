"""`stro train`, `stro resume` and `stro config`."""

import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stro.errors import InputError

if TYPE_CHECKING:
    from stro.cli.progress import ProgressDisplay
    from stro.runs.config import RunConfig
    from stro.runs.folder import RunInfo
    from stro.runs.origin import Origin

app = typer.Typer()

Env = Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium id, or module:Id for your own.")]
Algo = Annotated[str | None, typer.Option(metavar="NAME", help="stro (the default), ppo, trpo or sac.")]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Environment steps in all, such as 500k. Default: 1M.")]
Seed = Annotated[int | None, typer.Option(metavar="S", help="Default: 0.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="YAML settings, as `stro config` prints them.")]
Preset = Annotated[
    str | None, typer.Option(metavar="NAME", help="tuned (the default), general, paper, zoo, usual or stock.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting; env_kwargs.NAME=VALUE goes to the environment."),
]
Cores = Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: more than one only where it pays.")]
Device = Annotated[str | None, typer.Option(metavar="D", help="auto (the default), cpu or cuda.")]
Init = Annotated[
    Path | None, typer.Option(metavar="RUN_OR_MODEL", help="Start from a run, a model file or an SB3 PPO model.")
]
InitNormalize = Annotated[Path | None, typer.Option(metavar="FILE", help="That SB3 model's VecNormalize file.")]
Trusted = Annotated[bool, typer.Option("--trusted", help="Open pickles, such as SB3's files. They can run any code.")]


def _values(file: Path | None, assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    from stro.runs.config import merged
    from stro.runs.yaml_input import parse_assignments, read_mapping

    given, assigned = {k: v for k, v in flags.items() if v is not None}, parse_assignments(assignments or [])
    if twice := sorted(given.keys() & assigned.keys()):
        raise InputError(f"{twice[0]} is given twice, as --{twice[0]} and with --set. Keep one of them.")
    return merged(read_mapping(file) if file else {}, assigned, given)


def _resolve(
    values: dict[str, Any], init: Path | None, normalize: Path | None, trusted: bool
) -> tuple["RunConfig", "Origin | None"]:
    from stro.runs.config import resolve_config

    if not init:
        if normalize:
            raise InputError("--init-normalize goes with --init, which names the model.")
        return resolve_config(values), None
    from stro.runs.origin import open_origin

    origin = open_origin(init, normalize, trusted)
    return origin.config(values), origin


def _supervise(out: Path, run: Callable[["ProgressDisplay"], "RunInfo"]) -> None:
    """Show the run's progress, and at its end what became of it and what to do next."""
    from stro.cli.progress import ProgressDisplay, duration
    from stro.runs.folder import RunFolder
    from stro.runs.reporting import UNTRAINED, shown
    from stro.runs.signals import Interrupted
    from stro.studies.report.plots import plot_runs

    folder, quoted = RunFolder(out), shlex.quote(str(out))
    try:
        with ProgressDisplay() as display:
            info = run(display)
    except BaseException as error:
        if display.last:
            saved = folder.read_info().steps
            print(f"Stopped, with a checkpoint at {saved:,} steps. Go on with: stro resume {quoted}", file=sys.stderr)
        if isinstance(error, Interrupted):
            raise typer.Exit(error.exit_status) from None
        raise
    if info.reached is not None:
        print(f"{out} has reached stop_at: {info.reached:g}. To go on, change that line in its config.yaml and resume.")
        if display.last is None:
            return
    if display.last is None:
        print(f"{out} is done, at {info.steps:,} steps. Extend it with: stro resume {quoted} --steps {2 * info.steps}")
        return
    print(
        f"Done: {info.steps:,} steps in {duration(info.seconds)} ({info.steps / max(info.seconds, 1e-3):,.0f} steps/s)."
    )
    if info.reached is None and info.steps < display.last.budget:
        print(f"A callback ended the run before its {display.last.budget:,} steps.")
    if info.untrained:
        settings = folder.read_config().settings
        rollout = settings.n_steps * settings.n_envs
        print(f"{UNTRAINED} Each update takes a rollout of {rollout:,} steps.")
        print(f"More:   stro resume {quoted} --steps {info.steps + 10 * rollout}")
    if display.last.recent_return is None:
        print("No episode ended, so there is no return to report.")
    else:
        print(f"Return: {shown(display.last.recent_return)}, the mean of up to 100 last training episodes.")
        plot_runs([out], folder.curve)
        print(f"Curve:  {folder.curve}")
    print(f"Logs:   tensorboard --logdir {quoted}")
    print(f"Next:   stro eval {quoted}")


@app.command()
def train(
    env: Env = None,
    algo: Algo = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    config: Config = None,
    preset: Preset = None,
    assignments: Set = None,
    cores: Cores = None,
    device: Device = None,
    init: Init = None,
    init_normalize: InitNormalize = None,
    trusted: Trusted = False,
) -> None:
    """Train a policy, in a new run folder."""
    values = _values(
        config, assignments, env=env, algo=algo, steps=steps, seed=seed, preset=preset, cores=cores, device=device
    )
    resolved, origin = _resolve(values, init, init_normalize, trusted)
    from stro.agent.resources import checked_device
    from stro.runs import train as runs
    from stro.runs.folder import unused_folder

    options = resolved.options
    checked_device(options.device)  # before a folder is made
    name = re.sub(r"[^\w.-]", "-", options.env.rpartition(":")[2])
    folder = out or unused_folder(Path("runs"), f"{name}-{options.algo}-{options.seed}")

    def run(display: "ProgressDisplay") -> "RunInfo":
        print(
            f"{options.algo.upper()} on {options.env}, {options.steps:,} steps, seed {options.seed}: {folder}",
            flush=True,
        )
        return runs.train(resolved, folder, display, init=origin)

    _supervise(folder, run)


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    steps: Annotated[str | None, typer.Option(metavar="N", help="A new total, to extend the run.")] = None,
    cores: Cores = None,
    device: Device = None,
) -> None:
    """Carry a run on from its last checkpoint."""
    from stro.runs import train as runs
    from stro.runs.config import parse_steps

    total = None if steps is None else parse_steps(steps)
    _supervise(run, lambda display: runs.resume(run, total, cores, device, display, print))


@app.command("config")
def show_config(
    env: Env = None,
    algo: Algo = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(hidden=True)] = None,  # so that a train command can be reused as it is
    config: Config = None,
    preset: Preset = None,
    assignments: Set = None,
    cores: Cores = None,
    device: Device = None,
    init: Init = None,
    init_normalize: InitNormalize = None,
    trusted: Trusted = False,
    everything: Annotated[bool, typer.Option("--all", help="Print every setting, not only the main ones.")] = False,
) -> None:
    """Print the settings that `train` would use, as a file that --config accepts."""
    values = _values(
        config, assignments, env=env, algo=algo, steps=steps, seed=seed, preset=preset, cores=cores, device=device
    )
    resolved, _ = _resolve(values, init, init_normalize, trusted)
    sys.stdout.buffer.write(resolved.to_yaml(None if everything else resolved.main_keys()).encode())
