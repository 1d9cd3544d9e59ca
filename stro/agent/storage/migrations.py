"""Bring the content of an older model file or checkpoint to the present format."""

import re
from typing import Any

import numpy as np

from stro.settings.schemas import REMOVED

FORMAT = 2
# Where format 1 found stro's classes, in its index and in its pickles.
MOVED_MODULES = {
    "stro.agent.policies": "stro.agent.policies.networks",
    "stro.agent.layers": "stro.agent.policies.layers",
}
Tree = dict[str, Any]


def _without_value_scale(weights: Tree) -> float:
    """The value's unit was a buffer of the policy. It goes into the last layer, and is returned."""
    unit = float(weights.pop("value_scale.scale", 1.0))
    weights.pop("value_scale.shift", None)
    last = [name.rpartition(".")[0] for name in weights if name.startswith("value_net.")][-1:]
    weights.update({name: tensor * unit for name, tensor in weights.items() if name.rpartition(".")[0] in last})
    return unit


def _with_epsilon(weights: Tree) -> Tree:
    """The normaliser added 1e-8 to each variance."""
    return weights | {name: weights[name] + 1e-8 for name in weights if re.fullmatch(r"normalizer\..*variance", name)}


def _settings(values: Tree) -> Tree:
    return {key: value for key, value in values.items() if key not in REMOVED}


def _model(tree: Tree) -> Tree:
    _without_value_scale(tree["weights"])
    numbers = tree.pop("numbers")
    attributes = {name: numbers[name] for name in ("num_timesteps", "seed", "verbose", "mu")}
    attributes |= {"_n_updates": numbers["n_updates"], "_stats_window_size": numbers["stats_window_size"]}
    return tree | {
        "weights": _with_epsilon(tree["weights"]),
        "settings": _settings(tree["settings"]),
        "chosen": ["n_steps"] * numbers["keeps_n_steps"],
        "attributes": {"items": attributes | {"tensorboard_log": tree["tensorboard_log"]}},
        "normalizations": [],
    }


def _learner(old: Tree, policy: Tree, unit: float, generator: Tree) -> Tree:
    """A run's policy is one of stro's. Its snapshots were lists: actor, a shared value, then the statistics."""
    proposer = old["proposer"]
    own = [name for name in policy if not name.startswith(("pi_features", "vf_features"))]
    buffers = [name for name in own if name.startswith("normalizer.")]
    buffers += [name for name in own if name.startswith("features_extractor") and name.endswith((".shift", ".gain"))]
    moved = [name for name in own if name not in buffers and not name.startswith("action_scale.")]
    acting = [name for name in moved if "value_net." not in name]
    names = acting + [name for name in moved if name not in acting and not proposer["critic"]] + buffers
    fixed = {name: policy[name] for name in own if name.startswith("action_scale.")}

    def weights(snapshot: list[Any]) -> Tree:
        return _with_epsilon(fixed | dict(zip(names, snapshot, strict=True)))

    def batch(saved: Tree) -> Tree:
        # Loading computes the last two again.
        return {key: value for key, value in saved.items() if key != "broken"} | {"weights": None, "advantages": None}

    best, (last_radius, *shared_value), (calibration, solves) = old["best"], proposer["numbers"], proposer["subproblem"]
    no_curvature = {"kfac": {"refreshes": 0, "factors": [], "diagonals": []}}  # it is measured again at once
    seeds = np.random.SeedSequence(generator["state"]["state"]).spawn(4)
    return {
        "mu": old["mu"],
        "incumbent": {"weights": weights(old["incumbent"]), "batches": list(map(batch, old["pool"]))},
        "trial": {"weights": weights(old["trial"] or old["incumbent"]), "record": old["pending"]},
        "best": best
        and {"actual": best["actual"], "weights": weights(best["weights"]), "batches": [batch(best["batch"])]},
        "generators": [np.random.PCG64(seed).state for seed in seeds],
        "largest_rewards": [],
        "growth": {},
        "solver": {"last_radius": last_radius, "calibration": calibration, "solves": solves, **no_curvature},
        "surrogate": {
            "shared_value": shared_value,
            "walk": proposer.get("walk", (False, False)),
            "novelty": None,
            "critic": proposer["critic"] and proposer["critic"] | {"origin": 0.0, "unit": unit, **no_curvature},
        },
    }


def _checkpoint(tree: Tree) -> Tree:
    tree["recorder"]["config"] = _settings(tree["recorder"]["config"])
    if "learner" in tree:
        unit = _without_value_scale(tree["policy"])
        tree["learner"] = _learner(tree["learner"], tree["policy"], unit, tree["generator"])
        tree["policy"] = _with_epsilon(tree["policy"])
    return tree


def upgraded(tree: Tree, kind: str, saved_format: int) -> Tree:
    return tree if saved_format == FORMAT else {"model": _model, "checkpoint": _checkpoint}[kind](tree)
