import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stro import STRO
from stro.errors import InputError, SimulationError
from stro.runs.config import resolve_config
from stro.runs.evaluate import evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.train import resume, train
from stro.runs.trainee import Trainee
from tests.agent.helpers import weights

each_algo = pytest.mark.parametrize("algo", ["stro", "ppo", "trpo"])
QUICK = {"stro": {}, "ppo": {"n_epochs": 2}, "trpo": {"n_critic_updates": 2, "cg_max_steps": 3}}


def config(env="CartPole-v1", algo="stro", **values):
    env = env if env[-1].isdigit() else f"tests.toy_envs:{env}-v0"
    small = {"steps": 1024, "n_envs": 4, "n_steps": 32, "cores": 1, "checkpoint_seconds": 0}
    return resolve_config({"env": env, "algo": algo} | small | QUICK[algo] | values)


def rows(path, without=("seconds",)):
    return [{key: value for key, value in row.items() if key not in without} for row in csv.DictReader(path.open())]


def crash_at(steps):
    def watch(progress):
        if progress.steps >= steps:
            raise ZeroDivisionError

    return watch


def assert_same_run(one, other):
    assert (one / "model.zip").read_bytes() == (other / "model.zip").read_bytes()
    assert all(rows(one / name) == rows(other / name) != [] for name in ("updates.csv", "episodes.csv"))


@each_algo
def test_the_run_folder_and_the_exact_budget(algo, tmp_path, monkeypatch):
    trainees = []
    monkeypatch.setattr("stro.runs.train.Trainee", lambda config: trainees.append(Trainee(config)) or trainees[0])
    wanted = config(
        "Counter", algo, steps=1000, env_kwargs={"truncate": 3}, **({} if algo == "stro" else {"linear_decay": True})
    )
    train(wanted, out := tmp_path / "mes données v1.2")
    info = json.loads((out / "run.json").read_text())
    assert (info["status"], info["steps"], info["format"]) == ("done", 1000, 1)
    assert sum(trainees[0].env.get_attr("calls")) == 1000
    assert RunFolder(out).read_config() == wanted
    assert [(row["return"], row["length"]) for row in rows(out / "episodes.csv")] == [("3", "3")] * (4 * 83)
    assert [int(row["step"]) for row in rows(out / "updates.csv")] == list(range(128, 1000, 128))
    assert trainees[0].model.policy.optimizer.param_groups[0]["lr"] >= 0
    assert EventAccumulator(str(out / "tensorboard")).Reload().Scalars("rollout/ep_rew_mean")[-1].value == 3


def test_the_command_equals_the_bare_call(tmp_path):
    bare = STRO("MlpPolicy", "Hopper-v5", n_envs=8, seed=3, cores=1).learn(2048)
    # `learn` finishes its last rollout, and a run takes exactly its steps.
    bare = STRO("MlpPolicy", "Hopper-v5", n_envs=8, seed=3, cores=1).learn(steps := bare.num_timesteps)
    train(resolve_config({"env": "Hopper-v5", "steps": steps, "seed": 3, "cores": 2}), tmp_path)
    assert torch.equal(weights(STRO.load(tmp_path)), weights(bare))


@pytest.mark.parametrize(
    ("env", "algo"), [("Hopper-v5", "stro"), ("CartPole-v1", "stro"), ("Blackjack-v1", "ppo"), ("Pendulum-v1", "ppo")]
)
def test_a_resumed_run_equals_the_unbroken_one(env, algo, tmp_path):
    # So strict a test rejects every trial, which puts each break inside a streak.
    wanted = config(env, algo, **({"accept_ratio": 5, "expand_ratio": 5} if algo == "stro" else {"n_steps": 64}))
    train(wanted, tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        train(wanted, tmp_path / "broken", crash_at(512))
    assert RunFolder(tmp_path / "broken").read_info().status == "failed"
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path / "broken", watch=crash_at(896))
    assert resume(tmp_path / "broken").fresh_episodes_at == []
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert algo != "stro" or {row["verdict"] for row in rows(tmp_path / "whole/updates.csv")} >= {"rejected", "forced"}


@each_algo
def test_a_finished_run_is_extended_without_losing_a_row(algo, tmp_path):
    train(config(algo=algo, steps=500), tmp_path)
    before = (tmp_path / "episodes.csv").read_text()
    assert resume(tmp_path).steps == 500
    with pytest.raises(InputError, match="has 500 steps already"):
        resume(tmp_path, 400)
    info = resume(tmp_path, 1000)
    assert (info.status, info.steps, info.fresh_episodes_at) == ("done", 1000, [])
    assert (tmp_path / "episodes.csv").read_text().startswith(before)
    steps, seconds = np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1, usecols=(0, 3)).T
    assert steps[-1] > 500 and (np.diff(steps) >= 0).all() and (np.diff(seconds) >= 0).all()


@pytest.mark.parametrize(("env", "algo"), [("Unseeded", "stro"), *(("ALE/Pong-v5", algo) for algo in QUICK)])
def test_an_env_that_cannot_be_restored_starts_fresh_and_says_so(env, algo, tmp_path):
    train(config(env, algo, steps=16, n_envs=2, n_steps=8, **({} if algo == "stro" else {"batch_size": 8})), tmp_path)
    notices = []
    assert resume(tmp_path, 32, notify=notices.append).fresh_episodes_at == [16]
    assert "fresh episodes" in notices[0]
    assert [row["step"] for row in rows(tmp_path / "updates.csv")] == ["16", "32"]


@each_algo
def test_bad_data_stops_the_run_and_the_checkpoint_survives(algo, tmp_path, monkeypatch):
    with pytest.raises(SimulationError, match="Environment 0 returned nan in its observation at step 200"):
        train(config("Counter", algo, env_kwargs={"fault": "nan", "truncate": 7}), tmp_path)
    assert STRO.load(tmp_path).num_timesteps == RunFolder(tmp_path).read_info().steps == 128
    monkeypatch.setenv("TOY_HEALTHY", "1")
    assert resume(tmp_path).status == "done"


@pytest.mark.parametrize("failing_write", range(13, 19))
def test_a_full_disk_at_any_write_of_a_checkpoint(failing_write, tmp_path, monkeypatch):
    train(config(steps=512), tmp_path / "whole")
    writes = []

    def fsync(_):
        writes.append(1)
        if len(writes) >= failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fsync)
        train(config(steps=512), tmp_path / "broken")
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_used_or_busy_folder_is_refused(tmp_path):
    def intrude(_):
        with pytest.raises(InputError, match="Another process"):
            resume(tmp_path)

    train(config(steps=128), tmp_path, intrude)
    before = (tmp_path / "model.zip").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        train(config(seed=1), tmp_path)
    assert (tmp_path / "model.zip").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("checkpoint.zip", lambda data: data[:-100], "checkpoint.zip is damaged"),
        ("run.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "format 99"),
        ("run.json", lambda data: data[:50], "run.json is damaged"),
        ("episodes.csv", lambda data: data[:30], "episodes.csv has 0 rows"),
        ("config.yaml", lambda data: data.replace(b"n_envs: 4", b"n_envs: 2"), "n_envs"),
    ],
)
def test_damage_is_named_and_nothing_is_touched(name, edit, message, tmp_path):
    train(config(steps=256), tmp_path)
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(InputError, match=message):
        resume(tmp_path, 512)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


@pytest.mark.parametrize("module", ["run.planted", "antigravity", "pip.__main__"])
def test_a_run_cannot_bring_code_to_import(module, tmp_path, monkeypatch):
    train(config(steps=128), run := tmp_path / "run")
    (run / "planted.py").write_text("open('marker', 'w')")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("CartPole-v1", f"{module}:CartPole-v1"))
    monkeypatch.chdir(tmp_path)
    for command in (open_run, resume):
        with pytest.raises(InputError, match="runs no code"):
            command(run)
    assert not (tmp_path / "marker").exists()


@each_algo
def test_periodic_evaluation_keeps_the_best_and_changes_nothing(algo, tmp_path):
    train(config("Offset", algo), tmp_path / "plain")
    with pytest.raises(ZeroDivisionError):
        train(config("Offset", algo, eval_every=256, eval_episodes=3), tmp_path / "evaluated", crash_at(640))
    resume(tmp_path / "evaluated")
    assert_same_run(tmp_path / "plain", tmp_path / "evaluated")
    evaluations = rows(tmp_path / "evaluated/evaluations.csv")
    assert [row["step"] for row in evaluations] == ["256", "512", "768", "1024"]
    stored, best = open_run(tmp_path / "evaluated", best=True)
    assert evaluate(best, stored.spec, 3).mean == pytest.approx(max(float(row["mean"]) for row in evaluations))


@pytest.mark.parametrize("algo", ["ppo", "trpo"])
def test_a_baselines_model_file_acts_as_the_baseline_does(algo):
    trainee = Trainee(config("Pendulum-v1", algo))
    baseline = trainee.model.learn(256)
    raw = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    expected = baseline.predict(baseline.get_vec_normalize_env().normalize_obs(raw), deterministic=True)[0]
    with trainee.accepted() as model:
        np.testing.assert_allclose(model.predict(raw, deterministic=True)[0], expected, atol=1e-5)


@each_algo
def test_shifted_spaces_in_training_and_evaluation(algo, tmp_path):
    train(config("Shifted", algo, gamma=0.3, **({"learning_rate": 0.01} if algo == "ppo" else {})), tmp_path)
    stored, model = open_run(tmp_path)
    assert evaluate(model, stored.spec, 3).returns == [0, 0, 0]


def test_an_endless_episode_is_capped_and_marked(tmp_path):
    train(config("Counter", steps=128), tmp_path)
    stored, model = open_run(tmp_path)
    result = evaluate(model, stored.spec, 2, max_steps=30)
    assert (result.returns, result.capped) == ([30, 30], [True, True])


def test_a_run_saved_in_format_1_opens_whole(tmp_path):
    """Never regenerate this folder: it stands for the runs that users have."""
    run = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    stored, model = open_run(run)
    recorded = float(rows(run / "evaluations.csv")[-1]["mean"])
    assert evaluate(model, stored.spec, stored.options.eval_episodes).mean == pytest.approx(recorded, rel=0.01)
    before = rows(run / "updates.csv")
    assert resume(run, 2 * stored.options.steps).status == "done"
    assert rows(run / "updates.csv")[: len(before)] == before
