"""Run folders and studies with numbers that the test chooses."""

import numpy as np

from stro.runs.config import stored_config
from stro.runs.folder import RunFolder, RunInfo
from stro.studies.folder import Entry, Manifest, StudyFolder

VARIANTS = {
    "PPO": {"algo": "ppo"},
    "PPO usual": {"algo": "ppo", "preset": "usual", "gamma": 0.99, "log_std_init": 0},
    "TRPO": {"algo": "trpo"},
}


def write_run(path, returns, status="done", updates=(), seconds_an_episode=0.5, info=None, **settings):
    """Each episode takes 10 steps. `updates` are rows of step, radius, ratio and verdict. `info` holds columns."""
    folder, count = RunFolder(path), len(returns)
    folder.write_config(stored_config({"env": "Toy-v0", **settings}))
    extra = {f"info/{key}": values for key, values in (info or {}).items()}
    info = {"steps": 10 * count, "seconds": seconds_an_episode * count, "command": ["/home/me/bin/stro"]}
    folder.write_info(RunInfo(status=status, versions={"stro": "1"}, untrained=False, **info))
    rows = [["step", "return", "length", "seconds", *extra]]
    for i, (value, *more) in enumerate(zip(returns, *extra.values(), strict=True), 1):
        rows.append([10 * i, value, 10, seconds_an_episode * i, *more])
    folder.episodes.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    folder.updates.write_text("step,radius,ratio,verdict\n" + "".join(",".join(map(str, r)) + "\n" for r in updates))
    return folder


def rising_to(score):
    """200 episodes, of which the first 100 return 0. So the curve rises evenly from step 1000 to step 2000."""
    return np.repeat([0.0, score], 100)


def write_study(path, scores, **more):
    """`scores` maps (env, variant) to each seed's score, or None if it has not started."""
    study, entries = StudyFolder(path), []
    for (env, variant), values in scores.items():
        own = VARIANTS.get(variant, {"algo": "stro"})
        for seed, score in enumerate(values):
            entries.append(entry := Entry(env=env, variant=variant, seed=seed))
            if score is not None:
                write_run(study.run(entry).path, rising_to(score), env=env, seed=seed, **own | more)
    study.write_manifest(Manifest(runs=entries))
    return study
