import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stro.cli.main import main
from stro.runs.folder import RunFolder
from stro.runs.train import resume
from tests.runs.test_train import assert_same_run

OWN_ENV = """
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
gym.register("Mine-v0", lambda strength: PendulumEnv(g=strength), max_episode_steps=50)
"""


@pytest.fixture
def stro(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in an empty folder. Returns its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    handler = signal.getsignal(signal.SIGTERM)

    def run(command, *more):
        monkeypatch.setattr(sys, "argv", ["stro", *command.split(), *more])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capfd.readouterr()

    yield run
    signal.signal(signal.SIGTERM, handler)


def test_help_and_imports_load_nothing_heavy():
    code = "import sys, stro, stro.optim, stro.cli.main; print({'torch', 'numpy', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_own_env_from_config_to_eval(stro, tmp_path):
    (tmp_path / "my_env.py").write_text(OWN_ENV)
    _, printed, _ = stro("config --env my_env:Mine-v0 --set env_kwargs.strength=5 --set n_steps=16 --steps 1e6")
    (tmp_path / "mine.yaml").write_text(printed)
    status, out, err = stro("train --config mine.yaml --steps 0.8k --cores 2")
    assert status == 0 and "stro eval runs/Mine-v0-stro-0\n" in out and "untrained" not in out
    assert "800/800 steps" in err and "\x1b" not in err
    assert (tmp_path / "runs/Mine-v0-stro-0/curve.png").read_bytes().startswith(b"\x89PNG")
    assert "1,600 steps" in stro("resume runs/Mine-v0-stro-0 --steps 1600")[1]
    first, again, other = (stro(f"eval runs/Mine-v0-stro-0 --json --stochastic --seed {seed}")[1] for seed in (1, 1, 2))
    assert first == again != other and len(json.loads(first)["returns"]) == 10
    assert "runs/Mine-v0-stro-0-2" in stro("train --config mine.yaml --steps 8")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "Name an environment"),
        ("train --env Hoper-v5", "Did you mean Hopper-v5"),
        ("train --env Hopper-v2", "Cannot make Hopper-v2"),
        ("train --env CartPole-v1 --algo dqn", "'stro', 'ppo', 'trpo' or 'sac'"),
        ("train --env CartPole-v1 --init absent", "not a run folder or a model file"),
        ("train --env CartPole-v1 --init-normalize a.pkl", "goes with --init"),
        ("train --env Hopper-v5 --set env_kwargs.xml_file=./absent.xml", "absent.xml"),
        ("train --env CartPole-v1 --seed -1", "seed is -1"),
        ("train --env CartPole-v1 --seed 1 --set seed=2", "given twice"),
        ("train --env CartPole-v1 --device cuda:99", "no such GPU"),
        ("train --config absent.yaml", "Cannot read absent.yaml"),
        ("resume absent", "not a run folder"),
        ("eval absent", "not a run folder"),
    ],
)
def test_wrong_input_gets_one_line_and_leaves_nothing(stro, tmp_path, command, message):
    status, _, err = stro(command)
    assert status == 2 and message in err and err.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_failing_env_exits_with_1_and_says_how_to_go_on(stro):
    status, _, err = stro("train --env tests.toy_envs:Counter-v0 --set env_kwargs.fault=inf --out", "my run")
    assert status == 1 and "inf in its reward" in err and "stro resume 'my run'" in err


@pytest.mark.parametrize("algo", ["stro", "ppo", "trpo"])
def test_a_run_shorter_than_a_rollout_says_that_its_policy_is_untrained(stro, algo, monkeypatch):
    monkeypatch.setattr("stro.studies.report.plots.plot_runs", lambda *_: [])
    status, out, _ = stro(f"train --env CartPole-v1 --algo {algo} --steps 100 --out run")
    assert status == 0 and "The policy is untrained" in out and RunFolder("run").read_info().untrained


def started(out, arguments):
    """A run in a process of its own, once it has logged a few iterations."""
    process = subprocess.Popen([sys.executable, "-m", "stro", "train", "--out", out, *arguments.split()])
    deadline, log = time.monotonic() + 120, out / "updates.csv"
    while not (log.exists() and log.read_text().count("\n") > 3):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)
    return process, psutil.Process(process.pid).children()


def assert_gone(workers):
    _, alive = psutil.wait_procs(workers, timeout=1)
    assert len(workers) == 1 and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_loses_nothing(number, status, tmp_path):
    arguments = "--env Pendulum-v1 --steps 2500 --set n_steps=16 --cores 2"  # a task that workers step
    process, workers = started(tmp_path / "broken", arguments)
    process.send_signal(number)
    assert process.wait(60) == status
    assert_gone(workers)
    folder = RunFolder(tmp_path / "broken")
    if number != signal.SIGKILL:
        assert folder.read_info().status == "interrupted" and folder.read_info().steps >= 3 * 128
    (whole := RunFolder(tmp_path / "whole")).write_config(folder.read_config())
    for run in (folder, whole):
        resume(run.path, cores=1)
    assert_same_run(folder.path, whole.path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_env_holds_neither_the_run_nor_its_worker(number, tmp_path):
    settings = "--set env_kwargs.fault=hang --set n_steps=16 --set checkpoint_seconds=0 --cores 2"
    process, workers = started(tmp_path, f"--env tests.toy_envs:Counter-v0 {settings}")
    time.sleep(0.5)
    process.send_signal(number)
    assert process.wait(60) != 0
    assert_gone(workers)
