"""What to do with a trained run: `stro eval`, `stro export` and `stro prune`."""

import json
import shlex
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stro.cli.training import Trusted
from stro.errors import InputError
from stro.runs.reporting import decimals, shown

if TYPE_CHECKING:
    from stro.runs.evaluate import Evaluation

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Source = Annotated[
    Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, or a model file.", show_default=False)
]
Env = Annotated[str | None, typer.Option(metavar="ID", help="The environment. Default: the run's own.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change env_kwargs.NAME, wrappers, frame_stack or masks."),
]
Best = Annotated[bool, typer.Option("--best", help="Use best_model.zip, which periodic evaluation keeps.")]
Episodes = Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="Episodes to play.")]
Seed = Annotated[int, typer.Option(min=0, metavar="S", help="Fixes the episodes.")]


def _score(returns: list[float]) -> str:
    mean, spread = fmean(returns), pstdev(returns)
    places = decimals(mean, spread)
    return f"return {mean:.{places}f} ± {spread:.{places}f}"


def _changes(env: str | None, assignments: list[str] | None) -> dict[str, Any]:
    from stro.runs.yaml_input import parse_assignments

    return parse_assignments(assignments or []) | ({"env": env} if env else {})


def _print_infos(result: "Evaluation") -> None:
    from stro.runs.infos import PREFIX, SUCCESS

    for key, mean in result.info_means.items():
        print(f"  success rate: {mean:.1%}" if key == SUCCESS else f"  {PREFIX}{key}: {shown(mean)}")


@app.command("eval")
def evaluate_run(
    run: Source,
    env: Env = None,
    assignments: Set = None,
    episodes: Episodes = 10,
    seed: Seed = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    max_steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Cap on an episode's steps.")] = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show the episodes in a window.")] = False,
    trusted: Trusted = False,
) -> None:
    """Play whole episodes with a trained policy."""
    from stro.runs.evaluate import evaluate
    from stro.runs.infos import SUCCESS
    from stro.runs.opening import open_policy
    from stro.runs.video import evaluate_on_video
    from stro.runs.window import evaluate_in_window

    if watch and video:
        raise InputError("Choose one of --watch and --video.")
    options, model = open_policy(run, best, _changes(env, assignments), trusted)
    if options is None:
        raise InputError(f"{run} is outside a run folder, so name its environment: --env ID.")
    play: Any = partial(evaluate_on_video, video) if video else evaluate_in_window if watch else evaluate
    result = play(model, options.spec, episodes, seed, not stochastic, max_steps or options.eval_max_steps)
    if as_json:
        summary = {"env": options.env, "mean": result.mean, "std": result.std}
        summary |= {"success_rate": result.info_means.get(SUCCESS), "info": result.info_means}
        print(json.dumps(summary | vars(result)))
        return
    kind = "stochastic" if stochastic else "deterministic"
    print(f"{options.env}: {_score(result.returns)} over {episodes} {kind} episodes")
    _print_infos(result)
    if capped := sum(result.capped):
        print(f"{capped} of them reached the cap of {result.max_steps:,} steps (--max-steps) before they ended.")
    if video:
        print(f"{video} shows the first: return {shown(result.returns[0])} in {result.lengths[0]:,} steps.")


@app.command("export")
def export(
    run: Source,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.", show_default=False)],
    best: Best = False,
    env: Env = None,
    assignments: Set = None,
    trusted: Trusted = False,
) -> None:
    """Write a trained policy as ONNX, from raw observation to env-ready action."""
    from stro.runs.export import export_run
    from stro.runs.opening import open_policy

    signature = export_run(*open_policy(run, best, _changes(env, assignments), trusted), onnx)
    print(f"Wrote {onnx}", *signature, sep="\n  ")


@app.command("prune")
def prune_run(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new run folder.", show_default=False)],
    sparsity: Annotated[float, typer.Option(metavar="SHARE", help="Of the actor's weights, to set to zero.")] = 0.8,
    episodes: Episodes = 10,
    seed: Seed = 0,
    best: Best = False,
) -> None:
    """Distil a run's policy into a sparse one, and compare their returns."""
    from rich.console import Console
    from rich.progress import Progress

    from stro.runs.prune import prune

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Pruning", total=1)
        result = prune(run, out, sparsity, seed, episodes, best, lambda done: progress.update(task, completed=done))
    print(f"{result.zeros:,} of the actor's {result.weights:,} weights are zero ({result.zeros / result.weights:.1%}).")
    print(f"Dense:  {_score(result.dense_returns)} over {episodes} deterministic episodes")
    print(f"Sparse: {_score(result.sparse_returns)} from the same starts")
    print(f"Next:   stro eval {shlex.quote(str(out))}")
