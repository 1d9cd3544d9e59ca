"""Run folders and studies with numbers that the test chooses."""

import numpy as np

from stro.runs.config import stored_config
from stro.runs.folder import RunFolder, RunInfo
from stro.studies.folder import Entry, Manifest, StudyFolder


def write_run(path, returns, status="done", updates=(), seconds_an_episode=0.5, **settings):
    """Each episode takes 10 steps. `updates` are rows of step, radius, ratio and verdict."""
    folder, count = RunFolder(path), len(returns)
    folder.write_config(stored_config({"env": "Toy-v0", **settings}))
    info = {"steps": 10 * count, "seconds": seconds_an_episode * count, "command": ["/home/me/bin/stro"]}
    folder.write_info(RunInfo(status=status, versions={"stro": "1"}, untrained=False, **info))
    rows = [f"{10 * i},{value},10,{seconds_an_episode * i}\n" for i, value in enumerate(returns, 1)]
    folder.episodes.write_text("step,return,length,seconds\n" + "".join(rows))
    folder.updates.write_text("step,radius,ratio,verdict\n" + "".join(",".join(map(str, r)) + "\n" for r in updates))
    return folder


def rising_to(score):
    """200 episodes, of which the first 100 return 0. So the curve rises evenly from step 1000 to step 2000."""
    return np.repeat([0.0, score], 100)


def write_study(path, scores, **more):
    """`scores` maps (env, variant) to each seed's score, or None if it has not started."""
    study, entries = StudyFolder(path), []
    for (env, variant), values in scores.items():
        algo = variant.lower() if variant in ("PPO", "TRPO") else "stro"
        for seed, score in enumerate(values):
            entries.append(entry := Entry(env=env, variant=variant, seed=seed))
            if score is not None:
                write_run(study.run(entry).path, rising_to(score), env=env, algo=algo, seed=seed, **more)
    study.write_manifest(Manifest(runs=entries))
    return study
