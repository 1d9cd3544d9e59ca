"""Make a run folder that holds a sparse copy of another run's policy."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from pydantic import BaseModel

from stro.agent.policies.networks import has_memory
from stro.agent.resources import threads
from stro.errors import InputError
from stro.files import write_text
from stro.runs.distil import Lessons, distil
from stro.runs.evaluate import evaluate, open_run, own_randomness, playing_envs, require_playable
from stro.runs.folder import RunFolder, RunInfo, package_versions
from stro.simulation.factory import spread_phases

N_ENVS = 16


class Pruning(BaseModel):
    """prune.json. The returns are those of `stro eval --seed SEED`, on episodes that the fit never saw."""

    weights: int
    zeros: int
    seed: int
    dense_returns: list[float]
    sparse_returns: list[float]


def prune(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    sparsity: float = 0.8,
    seed: int = 0,
    episodes: int = 10,
    best: bool = False,
    watch: Callable[[float], None] = lambda _: None,
) -> Pruning:
    """Set `sparsity` of the actor's weights to zero, then play `episodes` with each policy. `run` is only read."""
    if not 0 < sparsity < 1:
        raise InputError(f"--sparsity is the share of weights to remove, above 0 and below 1, not {sparsity:g}.")
    (config, teacher), (_, student) = open_run(run, best), open_run(run, best)
    if has_memory(teacher.policy):
        raise InputError(
            f"{run} holds a policy with memory, which cannot be pruned: the sparse copy is fitted one state at a "
            "time, and an LSTM's action depends on the whole episode."
        )
    spec, folder = config.spec, RunFolder(out)
    require_playable(teacher, spec)
    with folder.locked():
        try:
            folder.require_unused()
        except InputError:
            raise InputError(f"{folder.path} already holds a run. Choose another --out.") from None
        began = time.perf_counter()
        with own_randomness(seed), threads(1), ExitStack() as stack:
            env, opening_env = (stack.enter_context(closing(playing_envs(spec, N_ENVS))) for _ in range(2))
            env.seed(seed)
            opening_env.seed(seed + N_ENVS)
            spread_phases(env, 0)
            zeros, weights = distil(student, Lessons(teacher, env, opening_env), sparsity, watch)
        seconds = round(time.perf_counter() - began, 3)
        dense, sparse = (
            evaluate(model, spec, episodes, seed, max_steps=config.options.eval_max_steps).returns
            for model in (teacher, student)
        )
        result = Pruning(weights=weights, zeros=zeros, seed=seed, dense_returns=dense, sparse_returns=sparse)
        info = RunInfo(status="done", steps=teacher.num_timesteps, seconds=seconds, seed=config.options.seed)
        info.command, info.versions = sys.argv, package_versions()
        student.save(folder.model)
        write_text(folder.prune_file, result.model_dump_json(indent=2) + "\n")
        folder.write_info(info)
        folder.write_config(config)  # last, since it is what makes the folder a run
    return result
