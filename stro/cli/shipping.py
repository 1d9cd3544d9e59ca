"""What to do with a trained run: `stro eval`, `stro export` and `stro prune`."""

import json
import shlex
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated

import typer

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Best = Annotated[bool, typer.Option("--best", help="Use best_model.zip, which periodic evaluation keeps.")]
Episodes = Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="Episodes to play.")]
Seed = Annotated[int, typer.Option(min=0, metavar="S", help="Fixes the episodes.")]


def _score(returns: list[float]) -> str:
    return f"return {fmean(returns):.1f} ± {pstdev(returns):.1f}"


@app.command("eval")
def evaluate_run(
    run: Run,
    episodes: Episodes = 10,
    seed: Seed = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    max_steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Cap on an episode's steps.")] = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4.")] = None,
) -> None:
    """Play whole episodes with a run's policy."""
    from stro.runs.evaluate import evaluate, open_run
    from stro.runs.video import evaluate_on_video

    config, model = open_run(run, best)
    play = partial(evaluate_on_video, video) if video else evaluate
    result = play(model, config.spec, episodes, seed, not stochastic, max_steps or config.options.eval_max_steps)
    if as_json:
        print(json.dumps({"env": config.options.env, "mean": result.mean, "std": result.std, **vars(result)}))
        return
    kind = "stochastic" if stochastic else "deterministic"
    print(f"{config.options.env}: {_score(result.returns)} over {episodes} {kind} episodes")
    if capped := sum(result.capped):
        print(f"{capped} of them reached the cap of {result.max_steps:,} steps (--max-steps) before they ended.")
    if video:
        print(f"{video} shows the first: return {result.returns[0]:.1f} in {result.lengths[0]:,} steps.")


@app.command("export")
def export(
    run: Run,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.", show_default=False)],
    best: Best = False,
) -> None:
    """Write a run's policy as ONNX, from raw observation to env-ready action."""
    from stro.runs.evaluate import open_run
    from stro.runs.export import export_run

    signature = export_run(*open_run(run, best), onnx)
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
