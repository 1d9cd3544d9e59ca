import csv
import re
import shutil
from pathlib import Path

import matplotlib
import pytest

from stro.agent.update import Verdict
from stro.errors import InputError
from stro.studies import (
    FIGURES,
    TABLES,
    baseline_notes,
    caveats,
    read_summary,
    report_study,
    save_figure,
    summarise,
    write_report,
    write_summary,
)
from stro.studies.folder import Entry
from tests.studies.synthetic import rising_to, write_run, write_study

UPDATES = [(10, 9, 9, "initial"), (20, 0.1, 1, "accepted"), (30, 0.3, "-inf", "rejected"), (2000, 0.01, -1, "forced")]
AWKWARD = r"=<b>$\x$|_&"


def test_tables_hold_what_can_be_worked_out_by_hand(tmp_path):
    scores = {("A-v0", "STRO"): [100, 200, 400], ("A-v0", "PPO"): [50, 150], ("A-v0", "weak"): [10, 20, 100]}
    summary = summarise(write_study(tmp_path, scores, updates=UPDATES).path)
    assert TABLES["scores"](summary).rows[1][3:7] == pytest.approx([100, 70.7107, -535.31, 735.31], rel=1e-5)
    assert [row[3:] for row in TABLES["reach"](summary).rows] == [
        ["STRO", "3 of 3", 1429, pytest.approx(71.43, abs=0.01)],
        ["PPO", "1 of 2", 2000, 100],
        ["weak", "1 of 3", "never", "never"],
    ]
    assert [row[:4] for row in TABLES["improvement"](summary).rows] == [
        ["STRO", "PPO", 1, 0.833],
        ["weak", "PPO", 1, 0.167],
    ]
    assert TABLES["normalisation"](summary).rows == [["A-v0", 0, 400]]
    assert TABLES["iqm"](summary).rows[1][:4] == ["PPO", 1, 2, 0.25]
    assert TABLES["verdicts"](summary).rows[0] == ["A-v0", "STRO", 3, 9, 33.3, 33.3, 33.3]
    region = summary.cells[0].runs[0].trust_region
    assert (region.radius[0], region.ratio[0], region.radius[1], region.forced[-1]) == (0.2, 1, None, 1)


def test_a_partial_study_counts_only_finished_runs_and_names_the_rest(tmp_path):
    study = write_study(tmp_path, {("A-v0", "STRO"): [7, 1, 1, 1, 1, 1, None]})
    runs = [study.run(Entry(env="A-v0", variant="STRO", seed=seed)) for seed in range(6)]
    write_run(runs[1].path, rising_to(1e6), "running", env="A-v0")
    runs[2].write_info(runs[2].read_info().model_copy(update={"status": "failed", "error": "OSError: /home/me/a.xml"}))
    write_run(runs[3].path, [], env="A-v0")
    runs[4].episodes.write_text("step,return,length,seconds\n1,oops,1,1\n")
    write_run(runs[5].path, rising_to(1e6), env="A-v0", gamma=0.5)
    summary = summarise(tmp_path)
    assert TABLES["scores"](summary).rows[0][2:7] == ["1 of 7", 7, None, None, None]
    assert TABLES["iqm"](summary).rows[0][-2:] == [None, None]
    text = "\n".join(caveats(summary))
    for expected in (
        "1 unfinished, 3 failed, 1 not started",
        "single seed has no interval",
        "seed 2, failed: OSError: a.xml (see A-v0/STRO/2/run.log)",
        "seed 3, ended no episode",
        "seed 4, failed: episodes.csv is damaged",
        "gamma 0.5 (now 0.995)",
    ):
        assert expected in text
    assert not FIGURES["curves_steps"](summary).axes[0].collections
    assert "/home" not in summary.model_dump_json() and str(tmp_path) not in summary.model_dump_json()


def test_variants_on_fewer_environments_stay_out_of_the_pooled_statistics(tmp_path):
    scores = {(env, name): [1, 2] for env in ("A-v0", "B-v0") for name in ("STRO", "PPO")}
    summary = summarise(write_study(tmp_path, scores | {("A-v0", "ablation"): [3, 4], ("C-v0", "STRO"): [1, 2]}).path)
    assert [row[:2] for row in TABLES["iqm"](summary).rows] == [["STRO", 2], ["PPO", 2]]
    assert [row[:4] for row in TABLES["improvement"](summary).rows] == [
        ["STRO", "PPO", 2, 0.5],
        ["ablation", "PPO", 1, 1],
    ]
    assert sum(note.endswith((": ablation.", ": C-v0.")) for note in caveats(summary)) == 2
    assert summary.select(variants=["STRO", "ablation"]).baselines == ["STRO"]


def test_the_report_comes_from_the_summary_alone_and_names_stay_text(tmp_path):
    scores = {("A-v0", AWKWARD): [3, 4], ("A-v0", "_b"): [1, 2]} | {
        ("B-v0", name): [1] for name in (AWKWARD, "_b", "PPO")
    }
    study = write_study(tmp_path / "study", scores, updates=UPDATES, info={"is_success": [1] * 200, AWKWARD: [2] * 200})
    write_summary(original := summarise(study.path), file := tmp_path / "summary.json")
    shutil.rmtree(study.path)
    summary = read_summary(file)
    assert summary == original and file.stat().st_size < 7 * 6000
    write_report(summary, tmp_path)
    page, files = (tmp_path / "report.html").read_text(), tmp_path / "report"
    assert "=<b>" not in page and "=&lt;b&gt;$" in page and "<script" not in page
    assert all(link.startswith("data:") for link in re.findall(r'src="(.*?)"', page))
    expected = {f"{n}.{s}" for n in FIGURES for s in ("png", "pdf")} | {
        f"{n}.{s}" for n in TABLES for s in ("csv", "md")
    }
    assert {file.name for file in files.iterdir()} == expected == set(re.findall(r'href="report/(.*?)"', page))
    assert list(csv.reader((files / "scores.csv").read_text().splitlines()))[1][1] == f"'{AWKWARD}"
    assert r"| =\<b\>\$\\x\$\|\_\& |" in (files / "scores.md").read_text()
    save_figure(figure := FIGURES["curves_steps"](summary), tmp_path / "curves.svg")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        f"{AWKWARD} (n = 1–2)",
        "_b (n = 1–2)",
        "PPO (n = 1)",
    ]
    assert matplotlib.rcParams["text.parse_math"]

    write_report(summarise(write_study(tmp_path, {("A-v0", "STRO"): [None]}).path), tmp_path)
    assert {file.stem for file in files.iterdir()} == {"scores", "runs"}
    assert "0 of 1 runs are finished" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("verdicts", "untrained"),
    [([], True), (["initial", " Rejected", "skipped"], True), (["initial", "accepted"], False)],
)
def test_an_untrained_run_of_format_1_is_named(verdicts, untrained, tmp_path):
    study = write_study(tmp_path, {("A-v0", "STRO"): [1]}, updates=[(10, 0.1, 1, verdict) for verdict in verdicts])
    run = study.run(study.read_manifest().runs[0])
    run.write_info(run.read_info().model_copy(update={"untrained": None}))
    assert caveats(summarise(tmp_path))[0].startswith("STRO on A-v0 is untrained in 1 of 1 runs") == untrained


def test_verdicts_count_however_they_are_typed_and_an_unknown_one_is_named(tmp_path):
    def summary(name, verdicts):
        write_study(tmp_path / name, {("A-v0", "STRO"): [1]}, updates=[(10, 0.1, 1, each) for each in verdicts])
        return summarise(tmp_path / name).cells[0].runs[0]

    typed = summary("typed", [*Verdict, " accepted ", "Forced"]).trust_region
    assert [sum(counts) for counts in (typed.accepted, typed.rejected, typed.forced)] == [2, 1, 2]
    assert "updates.csv has the unknown verdict 'acepted'" in summary("typo", ["acepted"]).error


def test_a_new_report_loses_neither_edits_nor_the_results_of_deleted_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("stro.studies.report.page.FIGURES", {"iqm": lambda _: None})
    write_study(tmp_path, {("A-v0", "STRO"): [1, 2]})
    first = report_study(tmp_path)
    report_study(tmp_path)
    assert not (tmp_path / "kept").exists()
    for name in ("scores.csv", "iqm.png"):
        (tmp_path / "report" / name).write_text("mine")
    shutil.rmtree(tmp_path / "A-v0")
    notices = []
    report_study(tmp_path, notices.append)
    assert (tmp_path / "kept/scores.csv").read_text() == (tmp_path / "report/iqm.png").read_text() == "mine"
    assert read_summary(tmp_path / "kept/summary.json") == first and len(notices) == 2


def test_a_summary_from_a_newer_version_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 2, "cells": []}')
    with pytest.raises(InputError, match="newer stro: format"):
        read_summary(tmp_path / "summary.json")


def test_stro_is_measured_against_the_better_ppo_of_each_environment(tmp_path):
    scores = {"STRO": ([4, 5], [4, 5]), "PPO": ([1, 2], [8, 9]), "PPO usual": ([6, 7], [1, 2])}
    cells = {(env, name): each[i] for i, env in enumerate(["A-v0", "B-v0"]) for name, each in scores.items()}
    summary = summarise(write_study(tmp_path, cells).path)
    assert [row[:4] for row in TABLES["improvement"](summary).rows] == [["STRO", "the better PPO", 2, 0]]
    assert [row[:3] + row[5:6] for row in TABLES["reach"](summary).rows if row[3] == "STRO"] == [
        ["A-v0", "PPO usual", 6.5, "never"],
        ["B-v0", "PPO", 8.5, "never"],
    ]
    assert list(baseline_notes(summary)) == [
        'On A-v0, the better PPO is the variant "PPO usual".',
        'On B-v0, the better PPO is the variant "PPO".',
    ]
    stated = {row[0]: row[2:] for row in TABLES["baselines"](summary).rows}
    assert (stated["initial std"], stated["gamma"]) == (["a quarter of the range", "1"], ["0.995", "0.99"])
    warned = [
        any("preset: usual" in note for note in caveats(each))
        for each in (summary, summary.select(None, ["STRO", "PPO"]))
    ]
    assert warned == [False, True]


def test_one_environment_has_no_pooled_figures_and_a_band_is_the_seeds_range(tmp_path):
    verdicts = [(step, 0.1, 1, "rejected" if step % 100 else "accepted") for step in range(25, 2000, 25)]
    summary = summarise(write_study(tmp_path, {("A-v0", "STRO"): [1, 9], ("A-v0", "PPO"): [2]}, updates=verdicts).path)
    assert [FIGURES[name](summary) for name in ("iqm", "improvement", "profiles", "curves_success")] == [None] * 4
    x, y = FIGURES["curves_steps"](summary).axes[0].collections[0].get_paths()[0].vertices.T
    assert set(y[x == 2000]) == {1, 9}
    rejected = FIGURES["trust_region"](summary).axes[2].lines[0].get_ydata()  # a span has a half, or all
    assert rejected == pytest.approx([0.75] * 40, abs=0.1)


def test_numbers_in_info_are_averaged_over_the_episodes_that_have_them(tmp_path):
    info = {"is_success": [0] * 150 + [1] * 50, "Cost": [3, ""] * 100, "never": [""] * 200}
    summary = summarise(write_study(tmp_path, {("A-v0", "STRO"): [1, 2]}, info=info).path)
    assert TABLES["info"](summary).rows == [["A-v0", "is_success", 0.5], ["A-v0", "Cost", 3]]
    assert FIGURES["curves_success"](summary).axes[0].lines[0].get_xydata()[-1].tolist() == [2000, 0.5]


@pytest.mark.parametrize("name", ["mujoco", "mujoco-zoo", "atari", "control"])
def test_a_published_baseline_reaches_its_own_score(name):
    summary = read_summary(Path(__file__).parents[2] / f"docs/results/{name}.json")
    own = [row[5] for row in TABLES["reach"](summary).rows if row[1] == row[3]]
    assert own and "never" not in own and TABLES["baselines"](summary).rows
