"""Whatever was done to a run's folder, a command gives the clean result, or names the file and changes nothing."""

import csv
import io
import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from stro import STRO
from stro.errors import InputError
from stro.runs.evaluate import Evaluation, evaluate, open_run
from stro.runs.folder import RunFolder
from stro.runs.prune import prune
from stro.runs.train import resume, train
from stro.studies.report import plots
from tests.agent.helpers import weights
from tests.runs.test_train import assert_same_run, config, crash_at, rows
from tests.toy_envs import Target

LOGS = ("episodes.csv", "updates.csv", "evaluations.csv")
FILES = (*LOGS, "config.yaml", "run.json", "model.zip", "best_model.zip", "checkpoint.zip")
TOTAL = 256


def small(**values):
    """Over 100 episodes, many of which end at the same step."""
    task = {"env_kwargs": {"length": 2}, "steps": TOTAL, "n_steps": 16, "net_arch": [4], "eval_episodes": 2}
    return config("tests.runs.test_damage:Cues-v0", **task | values)


gym.register("Cues-v0", Target)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished run, and its twin that crashed with rows after its checkpoint."""
    root = tmp_path_factory.mktemp("runs")
    train(small(eval_every=128), root / "done")
    with pytest.raises(ZeroDivisionError):
        train(small(eval_every=128), root / "crashed", crash_at(TOTAL))
    return root


@pytest.fixture
def crashed(runs, tmp_path):
    return shutil.copytree(runs / "crashed", tmp_path / "run")


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def refused(run, message, command, *arguments):
    before = contents(run)
    with pytest.raises(InputError, match=message):
        command(run, *arguments)
    assert contents(run) == before


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def resave(file, change=lambda table: table, encoding="utf-8", **dialect):
    table, text = list(csv.reader(io.StringIO(file.read_text()))), io.StringIO()
    csv.writer(text, **dialect).writerows(change(table))
    file.write_bytes(text.getvalue().encode(encoding))


def with_notes(table):
    return [["note", *table[0]], *([f'café, "{i}"\nmore', *row] for i, row in enumerate(table[1:]))]


def in_german(table):
    return [[cell.replace(".", ",") for cell in row] for row in table]


def reorder(file, rng):
    if file.suffix == ".csv":
        resave(file, lambda table: [table[0], *rng.sample(table[1:], len(table) - 1)])
    elif file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    else:
        edit(file, lambda data: b"".join(rng.sample(lines := data.splitlines(keepends=True), len(lines))))


DAMAGES = {
    "delete": lambda file, rng: file.unlink(),
    "truncate": lambda file, rng: edit(file, lambda data: data[: rng.randrange(len(data))]),
    "clip": lambda file, rng: edit(file, lambda data: data[: -rng.randrange(2, 6)]),
}
TEXT_EDITS = {
    "windows": lambda file, rng: edit(file, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n").rstrip()),
    "reorder": reorder,
}
SHEET_EDITS = {
    "quote": lambda file, rng: resave(file, quoting=csv.QUOTE_ALL),
    "notes": lambda file, rng: resave(file, with_notes, "cp1252"),
    "german": lambda file, rng: resave(file, in_german, delimiter=";"),
    "columns": lambda file, rng: resave(file, lambda table: [["My run"], *(row[::-1] for row in table)]),
}
EDITS = DAMAGES | TEXT_EDITS | SHEET_EDITS


def ways(name):
    return list(DAMAGES if name.endswith(".zip") else EDITS if name in LOGS else DAMAGES | TEXT_EDITS)


def logged(file):
    """A log's own cells without the times, as a set of rows. It reads each layout that the edits make."""
    text = file.read_bytes().decode("latin-1").removeprefix("ï»¿").removeprefix("My run\r\n")
    table = csv.DictReader(io.StringIO(text, newline=""), delimiter=";" if ";" in text else ",")
    own = (
        {key: cell.replace(",", ".") for key, cell in row.items() if key not in ("note", "seconds")} for row in table
    )
    return sorted(sorted(row.items()) for row in own)


def resumed(run):
    assert resume(run).status == "done"
    return [(run / name).read_bytes() for name in ("model.zip", "best_model.zip")], [logged(run / log) for log in LOGS]


def evaluated(run):
    stored, model = open_run(run)
    return evaluate(model, stored.spec, 2, max_steps=stored.options.eval_max_steps)


def plotted(run):
    drawn = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "curves_figure", lambda envs, *_: drawn.append(envs))
        patch.setattr(plots, "save_figure", lambda *_: None)
        assert plots.plot_runs(run, "unused.png") == []
    (curve,) = drawn[0]["tests.runs.test_damage:Cues-v0"]["STRO"].pooled
    return curve.steps.tolist(), curve.returns.tolist()


@pytest.fixture(scope="module")
def clean(runs):
    return {command: command(runs / "done") for command in (resumed, evaluated, plotted)}


@pytest.mark.parametrize("seed", range(48))
def test_any_change_to_any_file_gives_the_clean_result_or_a_refusal(seed, runs, clean, tmp_path):
    rng = random.Random(seed)
    state = rng.choice(["done", "crashed"])
    run = shutil.copytree(runs / state, tmp_path / "run")
    changes = {name: rng.choice(ways(name)) for name in {FILES[seed % len(FILES)]: 0, rng.choice(FILES): 0}}
    for name, way in changes.items():
        EDITS[way](run / name, rng)
    damaged = [name for name, way in changes.items() if way in DAMAGES]
    finished = state == "done"
    resumable = not finished or (run / "checkpoint.zip").exists()  # a finished run may do without its checkpoint
    for command in (evaluated, plotted) * finished + (resumed, evaluated, plotted) * resumable:
        before = contents(run)
        try:
            assert command(run) == clean[command], changes
        except InputError as refusal:
            assert any(name in str(refusal) for name in damaged), (changes, refusal)
            assert contents(run) == before
            if not finished:
                break


@pytest.mark.parametrize("way", TEXT_EDITS | SHEET_EDITS)
def test_logs_that_were_saved_again_keep_their_bytes_and_their_layout(way, crashed, clean):
    saved_at = RunFolder(crashed).read_info().steps
    for name in LOGS:
        resave(crashed / name, lambda table: [row for row in table if row[0] == "step" or int(row[0]) <= saved_at])
        EDITS[way](crashed / name, random.Random(0))
    before = {name: (crashed / name).read_bytes() for name in LOGS}
    assert resumed(crashed) == clean[resumed] and plotted(crashed) == clean[plotted]
    assert all((crashed / name).read_bytes().startswith(data) for name, data in before.items())
    assert not (crashed / "kept").exists()


def test_notes_in_rows_after_the_checkpoint_are_kept_aside(crashed):
    resave(crashed / "episodes.csv", with_notes)
    before, notices = (crashed / "episodes.csv").read_bytes(), []
    resume(crashed, notify=notices.append)
    assert (crashed / "kept/episodes.csv").read_bytes() == before and "kept" in notices[0]


@pytest.mark.parametrize("way", [*TEXT_EDITS, "german", "rounded"])
def test_a_run_of_format_1_resumes_with_logs_that_were_saved_again(way, tmp_path):
    def rounded(table):
        return [[f"{float(cell):.2f}" if "." in cell else cell for cell in row] for row in table]

    run = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    for name in LOGS:
        EDITS.get(way, lambda file, _: resave(file, rounded, lineterminator="\n"))(run / name, random.Random(0))
    before = {name: logged(run / name) for name in LOGS}
    assert resume(run, 640).steps == 640
    assert all(row in logged(run / name) for name in LOGS for row in before[name])
    assert len(logged(run / "updates.csv")) == 10


@pytest.mark.parametrize("name", LOGS)
def test_a_run_of_format_1_that_has_lost_a_row_is_refused(name, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    resave(run / name, lambda table: table[:-1], lineterminator="\n")
    refused(run, f"{name} lacks rows", resume, 640)


def test_evaluation_switched_off_and_on_keeps_its_rows_and_its_best_model(runs, tmp_path):
    run = shutil.copytree(runs / "done", tmp_path / "run")
    before = rows(run / "evaluations.csv")
    edit(run / "config.yaml", lambda data: data.replace(b"eval_every: 128", b"eval_every: null"))
    resume(run, 320)
    edit(run / "config.yaml", lambda data: data.replace(b"eval_every: null", b"eval_every: 128"))
    resume(run, 384)
    after = rows(run / "evaluations.csv")
    assert after[:2] == before and [row["step"] for row in after] == ["128", "256", "384"]
    assert evaluated(run / "best_model.zip").mean == pytest.approx(max(float(row["mean"]) for row in after))


def test_a_crash_while_the_best_model_is_saved_lets_no_worse_one_in(tmp_path, monkeypatch):
    scores, save = iter([5.0, 9.0, 7.0, 1.0]), STRO.save
    monkeypatch.setattr("stro.runs.recorder.evaluate", lambda *_: Evaluation(1, [next(scores)]))

    def save_and_crash(model, path):
        save(model, path)
        if path.name == "best_model.zip" and model.num_timesteps == 128:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(STRO, "save", save_and_crash)
        train(small(eval_every=64), tmp_path)
    resume(tmp_path)
    assert STRO.load(tmp_path / "best_model.zip").num_timesteps == 128


@pytest.mark.parametrize("others", [(), ("model.zip", "best_model.zip"), LOGS])
def test_a_run_without_its_checkpoint_and_run_json_does_not_start_over(others, crashed):
    for name in ("run.json", "checkpoint.zip", *others):
        (crashed / name).unlink()
    refused(crashed, "checkpoint.zip is missing", resume)


def test_an_earlier_checkpoint_does_not_undo_a_run(runs, tmp_path):
    run = shutil.copytree(runs / "done", tmp_path / "run")
    shutil.copy(runs / "crashed/checkpoint.zip", run)
    refused(run, "checkpoint.zip is from step 192", resume, 512)
    (run / "run.json").unlink()
    refused(run, "model.zip is not the policy of checkpoint.zip", resume, 512)


@pytest.mark.parametrize("name", ["model.zip", "best_model.zip"])
def test_a_model_of_the_users_own_is_not_replaced(name, crashed):
    model = STRO.load(crashed / "model.zip")
    with torch.no_grad():
        next(model.policy.parameters()).add_(1)
    model.save(crashed / name)
    refused(crashed, f"/{name} is not the", resume)


@pytest.mark.parametrize("algo", ["stro", "ppo", "trpo"])
def test_a_truncated_model_is_written_again_from_the_checkpoint(algo, tmp_path):
    train(small(algo=algo, steps=128, n_steps=32), run := tmp_path / "run")
    shutil.copytree(run, tmp_path / "whole")
    edit(run / "model.zip", lambda data: data[:-100])
    assert resume(run).status == "done"
    assert_same_run(run, tmp_path / "whole")
    assert (run / "checkpoint.zip").read_bytes() == (tmp_path / "whole/checkpoint.zip").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_resume_keeps_what_the_user_added_to_the_folder(encoding, crashed):
    text = "# für Anna\r\n" + (crashed / "config.yaml").read_text().replace("cores:", "# cores:")
    (crashed / "config.yaml").write_bytes(text.encode(encoding))
    edit(crashed / "run.json", lambda data: data.replace(b"{", b'{"owner": "me",', 1))
    for name in (".thesis.partial", ".model.zip.old.partial", ".model.zip.123.partial"):
        (crashed / name).touch()
    resume(crashed, 320, cores=1)
    expected = text.replace("steps: 256", "steps: 320") + "cores: 1"
    assert (crashed / "config.yaml").read_text("utf-8").split() == expected.split()
    assert json.loads((crashed / "run.json").read_text())["owner"] == "me"
    assert {file.name for file in crashed.glob(".*.partial")} == {".thesis.partial", ".model.zip.old.partial"}


@pytest.mark.parametrize("name", ["prune.json", "tensorboard/events.out.tfevents.1"])
def test_train_does_not_bury_the_files_of_another_program(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    refused(tmp_path, "already holds", lambda run: train(small(), run))


def change_env(monkeypatch, **changed):
    monkeypatch.setattr(gym.registry["Cues-v0"], "entry_point", lambda length: Target(length=length, **changed))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"observation_space": spaces.Box(-1, 1, (5,))}, r"observation space Box.*\(3,\).* now has Box.*\(5,\)"),
        ({"observation_space": spaces.Dict(x=spaces.Box(-1, 1, (3,)))}, "observation space Box.* now has Dict"),
        ({"action_space": spaces.Discrete(4)}, r"action space Discrete\(3\).* now has Discrete\(4\)"),
        ({"action_space": spaces.Discrete(3, start=1)}, r"now has Discrete\(3, start=1\)"),
    ],
)
def test_a_changed_space_is_named_by_every_command(changed, message, crashed, tmp_path, monkeypatch):
    change_env(monkeypatch, **changed)
    for command in (resume, evaluated, lambda run: prune(run, tmp_path / "pruned")):
        refused(crashed, message, command)
    assert not (tmp_path / "pruned").exists()


def test_the_bounds_of_actions_matter_and_those_of_observations_do_not(tmp_path, monkeypatch):
    change_env(monkeypatch, action_space=spaces.Box(-1, 1, (1,)))
    train(small(steps=64), tmp_path)
    first = weights(STRO.load(tmp_path))
    change_env(monkeypatch, action_space=spaces.Box(-2, 2, (1,)))
    refused(tmp_path, r"action space Box\(-1.0, 1.0.* now has Box\(-2.0, 2.0", resume, 256)
    wider = spaces.Box(-9, 9, (3,), np.float64)
    change_env(monkeypatch, action_space=spaces.Box(-1, 1, (1,)), observation_space=wider)
    assert len(evaluated(tmp_path).returns) == 2
    assert resume(tmp_path, 256).status == "done" and not torch.equal(weights(STRO.load(tmp_path)), first)


def test_a_trial_that_was_never_tested_leaves_the_policy_untrained(tmp_path):
    def state(run):
        untrained = RunFolder(run).read_info().untrained
        return untrained, torch.equal(*(STRO.load(each).policy.action_net.weight for each in (run, tmp_path / "first")))

    train(small(steps=1), tmp_path / "first")
    train(small(steps=100), run := tmp_path / "later")
    assert state(run) == (True, True)
    resume(run, 512)
    assert state(run) == (False, False)
