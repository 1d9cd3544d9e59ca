"""The search, on runs whose score is a known function of their settings. tests/cli runs it for real."""

import pytest

from stro.errors import InputError
from stro.runs.config import resolve_config
from stro.runs.yaml_input import read_mapping
from stro.studies import tune
from stro.studies.launch.slot import Slot
from tests.studies.synthetic import write_run

SEARCH = {"env": "CartPole-v1", "jobs": 1, "space": {"gae_lambda": {"low": 0, "high": 1}}}


class Started(list):
    stop_at = None


@pytest.fixture
def started(monkeypatch):
    jobs = Started()

    def run(_, job):
        if len(jobs) == jobs.stop_at:
            raise KeyboardInterrupt
        jobs.append(job)
        write_run(job.path, [-abs(job.config.settings.gae_lambda - 0.3)], **job.config.flat())

    monkeypatch.setattr(Slot, "run", run)
    return jobs


def test_it_finds_the_optimum_prunes_and_writes_a_config(tmp_path, started):
    result = tune(**SEARCH, trials=20, out=tmp_path)
    best = resolve_config(read_mapping(result.config))
    assert best.settings.gae_lambda == pytest.approx(0.3, abs=0.03)
    assert result.trials[0].scores == pytest.approx(
        [-abs(resolve_config({"env": "CartPole-v1"}).settings.gae_lambda - 0.3)] * 3
    )
    assert {job.config.options.seed for job in started} == {100, 101, 102} and best.options.seed == 0
    pruned = [trial for trial in result.trials if trial.state == "pruned"]
    assert pruned and all(len(trial.scores) < 3 and trial.score < result.best.score for trial in pruned)
    assert len(started) == sum(len(trial.scores) for trial in result.trials)


def test_an_extended_search_keeps_the_files_that_were_edited(tmp_path, started):
    tune(**SEARCH, trials=2, seeds=1, out=tmp_path)
    edited = {name: (tmp_path / name).read_text() + "# mine\n" for name in ("best.yaml", "trials.csv")}
    for name, text in edited.items():
        (tmp_path / name).write_text(text)
    tune(**SEARCH, trials=4, seeds=1, out=tmp_path)
    assert {file.name: file.read_text() for file in (tmp_path / "kept").iterdir()} == edited


def test_it_resumes_inside_a_trial_and_repeats_no_run_and_no_draw(tmp_path, started):
    started.stop_at = 7
    with pytest.raises(KeyboardInterrupt):
        tune(**SEARCH, trials=4, out=tmp_path)
    started.stop_at = None
    result = tune(**SEARCH, trials=5, out=tmp_path)
    assert started[7].path == tmp_path / "trials/2/101"
    assert started[7].config.settings == started[6].config.settings
    assert len({job.path for job in started}) == len(started)
    assert len({str(trial.settings) for trial in result.trials}) == 5
    with pytest.raises(InputError, match="steps"):
        tune(**SEARCH, trials=6, steps="5k", out=tmp_path)


def test_fixed_settings_stay_and_the_bounds_of_mu_follow_it(tmp_path, started):
    tune("CartPole-v1", trials=4, seeds=1, settings={"gamma": 0.5}, jobs=1, out=tmp_path)
    settings = [job.config.settings for job in started]
    assert {each.gamma for each in settings} == {0.5} and len({each.mu for each in settings}) == 4
    assert len({round(each.mu_max / each.mu, 6) for each in settings}) == 1


def test_choices_and_whole_numbers_and_a_draw_that_is_not_valid(tmp_path, started):
    space = {"net_arch": [[8], [8, 8]], "n_steps": {"low": 8, "high": 64, "log": True}, "gamma": [0.9, 7]}
    result = tune(**SEARCH | {"space": space}, trials=8, seeds=1, out=tmp_path)
    assert {trial.state for trial in result.trials} == {"complete", "failed"}
    assert all((trial.state == "failed") == (trial.settings["gamma"] == 7) for trial in result.trials[1:])
    assert "gamma is 7" in str(result.failures)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"gama": [0.9]}}, "Did you mean gamma"),
        ({"space": {"gamma": 0.9}}, "list of choices"),
        ({"space": {"mu": {"low": 0, "high": 1, "log": True}}}, "above 0 with log"),
        ({"settings": {"gae_lambda": 0.9}}, "nothing to search"),
        ({"trials": 10**6}, "10,000 runs"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        tune(**SEARCH | {"trials": 2} | change, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
