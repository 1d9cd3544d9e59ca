"""What `stro prune` keeps of a policy's return, beside setting the smallest weights to zero.

python scripts/benchmark_prune.py agents/HalfCheetah-v5 agents/Hopper-v5
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stro import STRO
from stro.files import write_text
from stro.runs.evaluate import evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.prune import prune

FRESH_SEED = 1000  # of evaluation episodes that no fit, and no choice of prune's constants, has seen


def without_small_weights(model: STRO, sparsity: float) -> STRO:
    layers = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    threshold = torch.cat([layer.weight.abs().flatten() for layer in layers]).quantile(sparsity)
    for layer in layers:
        layer.weight.data[layer.weight.abs() <= threshold] = 0
    return model


def measure(run: Path, sparsity: float, seeds: int, episodes: int) -> dict[str, Any]:
    config, teacher = open_run(run)

    def score(model: STRO) -> dict[str, float]:
        result = evaluate(model, config.spec, episodes, FRESH_SEED)
        return {"mean": round(result.mean, 1), "std": round(result.std, 1)}

    fits = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            result = prune(run, out, sparsity, seed, episodes=1)
            facts = {"zeros": result.zeros, "weights": result.weights, "seconds": RunFolder(out).read_info().seconds}
            fits.append(facts | score(open_run(out)[1]))
    row = {"env": config.options.env, "steps": teacher.num_timesteps, "dense": score(teacher), "pruned": fits}
    return row | {"smallest_dropped": score(without_small_weights(teacher, sparsity))}


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Task | Dense | Zeros | Pruned, by seed | Return kept | Smallest weights dropped | Fit |"]
    lines.append("|---" * 7 + "|")
    for row in rows:
        fits = row["pruned"]
        dense, dropped, *pruned = (
            f"{each['mean']:.0f} ± {each['std']:.0f}" for each in (row["dense"], row["smallest_dropped"], *fits)
        )
        kept = ", ".join(f"{fit['mean'] / row['dense']['mean']:.1%}" for fit in fits)
        zeros = min(fit["zeros"] / fit["weights"] for fit in fits)
        seconds = np.median([fit["seconds"] for fit in fits])
        lines.append(
            f"| {row['env']} | {dense} | {zeros:.1%} | {', '.join(pruned)} | {kept} | {dropped} | {seconds:.0f} s |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="run folders with MLP policies and positive returns")
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/results/prune.json")
    options = parser.parse_args()
    rows = [measure(run, options.sparsity, options.seeds, options.episodes) for run in options.runs]
    record = {"sparsity": options.sparsity, "episodes": options.episodes, "seed": FRESH_SEED, "runs": rows}
    write_text(options.out, json.dumps(record, indent=1) + "\n")
    print(table(rows))


if __name__ == "__main__":
    main()
