"""The commands as a user runs them, with real processes."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stro.runs.folder import RunFolder
from stro.simulation.cores import available_cores
from stro.studies import read_summary

# Records its reset seeds and thread counts. The files that a test creates make one run raise, die or go slowly.
OWN_ENV = """
import json, os, signal, sys, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

RUN = "-".join(sys.argv[-1].split(os.sep)[-2:]) if sys.argv[:2] == ["stro", "train"] else None

class Pole(CartPoleEnv):
    calls = 0

    def reset(self, *, seed=None, options=None):
        if RUN and seed is not None:
            import threadpoolctl, torch
            threads = max(torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
            with open(f"{RUN}.resets", "a") as file:
                print(json.dumps([seed, threads]), file=file)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        Pole.calls += 1
        if Pole.calls == 100 and os.path.exists(f"{RUN}.raise"):
            raise RuntimeError("the pole snapped")
        if Pole.calls == 100 and os.path.exists(f"{RUN}.die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if Pole.calls > 150 and os.path.exists(f"{RUN}.slow"):
            open("waiting", "w").close()
            time.sleep(0.02)
        return super().step(action)

gymnasium.register("Pole-v0", Pole, max_episode_steps=12)
"""
SMALL = "--env my_env:Pole-v0 --steps 300 --set n_envs=4 --set n_steps=16"


@pytest.fixture
def stro(tmp_path):
    (tmp_path / "my_env.py").write_text(OWN_ENV)

    def start(command):
        environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
        return subprocess.Popen([sys.executable, "-P", "-m", "stro", *command.split()], cwd=tmp_path, **options)

    return start


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def history(run):
    episodes = [line.rpartition(",")[0] for line in (run / "episodes.csv").read_text().splitlines()]
    return episodes, (run / "updates.csv").read_text()


def test_failures_stop_no_other_run_and_the_same_command_mends_them(stro, tmp_path):
    faults = [tmp_path / "STRO-1.raise", tmp_path / "PPO-1.die"]
    for fault in faults:
        fault.touch()
    (tmp_path / "study.yaml").write_text("variants: {STRO: {}, PPO: {}, TRPO: {}}")
    command, env = f"compare study.yaml {SMALL} --algo stro --algo ppo --out study", tmp_path / "study/my_env-Pole-v0"
    status, out, err = finish(stro(f"{command} --seeds 2 --jobs {available_cores() + 1}"))
    assert status == 1 and "Traceback" not in err and out.count("1 of 2") == 2
    assert f"Running {available_cores()} at a time" in err
    assert "STRO/1/run.log" in err and "the pole snapped" in err and "PPO/1: killed by SIGKILL" in err
    assert 'my_env.py", line' in (env / "STRO/1/run.log").read_text()
    assert "killed by SIGKILL" in (tmp_path / "study/report.html").read_text()

    for fault in faults:
        fault.unlink()
        fault.with_suffix(".resets").unlink()
    finished_at = (env / "STRO/0/run.json").stat().st_mtime_ns
    status, out, err = finish(stro(f"{command} --seeds 3 --jobs 1"))
    assert status == 0 and "2 finished, 4 to do" in err and out.count("3 of 3") == 2
    assert (env / "STRO/0/run.json").stat().st_mtime_ns == finished_at
    runs = [run for cell in read_summary(tmp_path / "study/summary.json").cells for run in cell.runs]
    assert {(run.steps, run.cores, run.error) for run in runs} == {(300, 1, None)} and all(r.evaluation for r in runs)

    training, evaluation, threads = {"STRO": set(), "PPO": set()}, set(), set()
    for file in tmp_path.glob("*.resets"):
        seeds, counts = zip(*map(json.loads, file.read_text().splitlines()), strict=True)
        training[file.name.partition("-")[0]] |= set(seeds[-14:-10])
        evaluation |= set(seeds[-10:])
        threads |= set(counts)
    assert len(training["STRO"]) == 12 and training["STRO"] == training["PPO"]
    assert len(evaluation) == 30 and not evaluation & training["STRO"]
    assert threads == {1}

    assert finish(stro("plot study --out curves.pdf"))[0] == 0
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")


def test_an_interrupted_study_leaves_no_process_and_ends_as_its_dry_run_command_does(stro, tmp_path):
    command, run = f"compare {SMALL} --algo stro --seeds 1", "my_env-Pole-v0/STRO/0"
    (slow := tmp_path / "STRO-0.slow").touch()
    study = stro(f"{command} --out study")
    while not (tmp_path / "waiting").exists():
        assert study.poll() is None, finish(study)
        time.sleep(0.02)
    children = psutil.Process(study.pid).children(recursive=True)
    study.send_signal(signal.SIGINT)
    status, _, err = finish(study)
    assert status == 130 and "Traceback" not in err and not any(child.is_running() for child in children)
    info = RunFolder(tmp_path / "study" / run).read_info()
    assert info.status == "interrupted" and 0 < info.steps < 300

    slow.unlink()
    assert finish(stro(f"{command} --out study"))[0] == 0
    [line] = finish(stro(f"{command} --out other --dry-run"))[1].splitlines()
    assert finish(stro(line.removeprefix("stro ")))[0] == 0
    assert history(tmp_path / "study" / run) == history(tmp_path / "other" / run)


def test_tune_writes_a_file_that_config_accepts(stro):
    status, out, _ = finish(stro(f"tune {SMALL} --trials 2 --seeds 2 --jobs 1 --out search"))
    assert status == 0 and "stro train --config search/best.yaml" in out
    status, out, _ = finish(stro("config --config search/best.yaml"))
    assert status == 0 and "n_steps: 16 " in out
