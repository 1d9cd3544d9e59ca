"""`stro compare`, `stro plot` and `stro tune`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from stro.cli.training import Env, Set, Steps
from stro.runs.reporting import UNTRAINED

app = typer.Typer()

Jobs = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Runs at a time. Default: as many as fit the cores.")
]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT.")]


def _notify(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        _notify("Stopped. The same command goes on from the checkpoints.")
        raise typer.Exit(130) if isinstance(stop, KeyboardInterrupt) else stop from None


def _exit_on(failures: dict[Path, str]) -> None:
    for log, cause in failures.items():
        _notify(f"Failed: {log.parent}: {cause}\n  Log: {log}")
    if failures:
        raise typer.Exit(1)


@app.command()
def compare(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study's folder.", show_default=False)],
    study: Annotated[Path | None, typer.Argument(metavar="[STUDY.yaml]", help="Envs, seeds and variants.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="ID", help="An id or module:Id. Repeat for more.")] = None,
    algo: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: stro, ppo, trpo. Or sac.")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Seeds 0 to N-1. Default: 5.")] = None,
    steps: Steps = None,
    assignments: Set = None,
    jobs: Jobs = None,
    ray: Ray = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the command of each run to do.")] = False,
    report_only: Annotated[bool, typer.Option("--report-only", help="Only report on DIR as it stands.")] = False,
) -> None:
    """Compare algorithms over environments and seeds, and write a report. Repeat the command to resume."""
    from stro import studies
    from stro.runs.yaml_input import parse_assignments

    choices: dict[str, Any] = {"out": out, "envs": env or (), "algos": algo or (), "seeds": seeds, "steps": steps}
    choices["settings"] = parse_assignments(assignments or [])
    if dry_run:
        sys.stdout.writelines(f"{command}\n" for command in studies.commands(study, **choices, notify=_notify))
        return
    if report_only:
        summary, failures = studies.report_study(out, _notify), {}
    else:
        with _resumable():
            result = studies.compare(study, **choices, jobs=jobs, ray=ray, notify=_notify)
        summary, failures = result.summary, result.failures
    notes = [*studies.baseline_notes(summary), *studies.untrained_notes(summary)]
    print(studies.TABLES["scores"](summary).to_markdown(), *notes, sep="\n")
    print(f"Report: {out / 'report.html'}", flush=True)
    _exit_on(failures)


@app.command()
def plot(
    sources: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, SB3 Monitor files, or folders that hold them.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .pdf or .svg file.", show_default=False)],
    axis: Annotated[str, typer.Option("--x", metavar="AXIS", help="steps or seconds.")] = "steps",
    column: Annotated[
        str, typer.Option("--y", metavar="COLUMN", help="Of episodes.csv, such as info/is_success.")
    ] = "return",
) -> None:
    """Draw learning curves. Runs that differ only in seed make one curve, with the seeds' range."""
    from stro.studies.report.plots import plot_runs

    for note in plot_runs(sources, out, axis, column):  # type: ignore[arg-type]
        _notify(note)
    print(f"Wrote {out}")


@app.command()
def tune(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The search's folder.", show_default=False)],
    env: Env = None,
    trials: Annotated[int, typer.Option(metavar="N", min=1, help="Trials in all, earlier ones included.")] = 30,
    seeds: Annotated[int, typer.Option(metavar="N", help="Seeds for each trial, from 100 up.")] = 3,
    steps: Steps = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The settings to start from.")] = None,
    assignments: Set = None,
    space: Annotated[Path | None, typer.Option(metavar="FILE", help="Ranges and choices to search.")] = None,
    jobs: Jobs = None,
    ray: Ray = None,
) -> None:
    """Search STRO's settings, and write the best as a file for --config. Repeat the command to resume."""
    from stro import studies
    from stro.runs.extras import require_extra
    from stro.runs.yaml_input import parse_assignments

    require_extra("tune", "optuna")
    start: dict[str, Any] = {"steps": steps, "config": config, "settings": parse_assignments(assignments or [])}
    with _resumable():
        result = studies.tune(
            env, trials=trials, out=out, seeds=seeds, **start, space=space, jobs=jobs, ray=ray, notify=_notify
        )
    if best := result.best:
        first = result.trials[0]
        against = f", against {first.score:.5g} at the start" if best.number and first.state == "complete" else ""
        changes = ", ".join(f"{key}={value}" for key, value in best.settings.items()) or "the starting settings"
        print(f"Best: trial {best.number}, with {best.score:.5g}{against}: {changes}")
        if best.untrained:
            print(f"{UNTRAINED} Search with more --steps.")
        print("The best of many trials is partly luck. Measure it on other seeds before you report it.")
        print(f"Next: stro train --config {shlex.quote(str(result.config))}", flush=True)
    _exit_on(result.failures)
