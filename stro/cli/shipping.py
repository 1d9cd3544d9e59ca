"""What to do with a trained run: `stro eval`, `stro export` and `stro prune`."""

import json
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Best = Annotated[bool, typer.Option("--best", help="Use best_model.zip, which periodic evaluation keeps.")]


@app.command("eval")
def evaluate_run(
    run: Run,
    episodes: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Fixes the episodes.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    max_steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Cap on an episode's steps.")] = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Play whole episodes with a run's policy."""
    from stro.runs.evaluate import evaluate, open_run

    config, model = open_run(run, best)
    result = evaluate(model, config.spec, episodes, seed, not stochastic, max_steps or config.options.eval_max_steps)
    if as_json:
        print(json.dumps({"env": config.options.env, "mean": result.mean, "std": result.std, **vars(result)}))
        return
    kind = "stochastic" if stochastic else "deterministic"
    print(f"{config.options.env}: return {result.mean:.1f} ± {result.std:.1f} over {episodes} {kind} episodes")
    if capped := sum(result.capped):
        print(f"{capped} of them reached the cap of {result.max_steps:,} steps (--max-steps) before they ended.")
