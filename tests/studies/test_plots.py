import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor

from stro.errors import InputError
from stro.runs.logs import read_episodes
from stro.studies.logs import read_monitors
from stro.studies.report import plots
from tests.studies.synthetic import write_run, write_study

MONITOR = '#{"t_start": %s, "env_id": "Toy-v0"}\nr,l,t\n'


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Returns the figure that `plot_runs` would save, its legend, and the notes."""
    figures = []
    monkeypatch.setattr(plots, "save_figure", lambda figure, _: figures.append(figure))

    def draw(sources, **options):
        notes = plots.plot_runs(sources, tmp_path / "out.png", **options)
        return figures[-1], [text.get_text() for each in figures[-1].legends for text in each.get_texts()], notes

    return draw


def test_unequal_runs_share_an_axis_and_nothing_is_extrapolated(tmp_path, drawn):
    write_run(tmp_path / "long", [1.0] * 400, seed=0, steps=4000)
    write_run(tmp_path / "short", [3.0] * 200, seed=1, steps=2000)
    write_run(tmp_path / "crashed", [50.0] * 30, "failed", seed=2)
    write_run(tmp_path / "empty", [], seed=3)
    figure, legend, notes = drawn(tmp_path)
    lines = {line.get_ydata()[0]: line.get_xdata() for line in figure.axes[0].lines}
    assert {level: x[-1] for level, x in lines.items()} == {2: 2000, 1: 4000, 50: 300}
    assert lines[2][0] == 20  # where both have ended an episode
    assert legend == ["STRO (n = 2)"] and len(figure.axes[0].collections) == 1
    assert notes == [f"{tmp_path / 'crashed'}: failed", f"{tmp_path / 'empty'}: no episode has ended"]
    assert "failed" in figure.get_suptitle()


def test_one_run_has_no_band_and_counts_once(tmp_path, drawn):
    write_run(tmp_path / "run", np.arange(300.0))
    figure, legend, _ = drawn([tmp_path / "run", tmp_path], axis="seconds")
    assert legend == ["STRO (n = 1)"] and not figure.axes[0].collections
    assert figure.axes[0].lines[0].get_xydata()[-1].tolist() == [150, np.arange(200, 300).mean()]


def test_different_settings_are_not_averaged(tmp_path, drawn):
    for name, settings in {"a": {"gamma": 0.9}, "b": {"gamma": 0.8}, "c": {"algo": "ppo"}}.items():
        write_run(tmp_path / name, [1.0] * 5, **settings)
    assert drawn(tmp_path)[1] == ["STRO, gamma=0.9 (n = 1)", "STRO, gamma=0.8 (n = 1)", "PPO (n = 1)"]


def test_the_runs_of_a_study_keep_their_names(tmp_path, drawn):
    write_study(tmp_path, {("A-v0", "no test (a/b)"): [1, 2], ("A-v0", "PPO"): [1]})
    assert drawn(tmp_path / "A-v0")[1] == ["PPO (n = 1)", "no test (a/b) (n = 2)"]


def test_real_monitor_files(tmp_path, drawn):
    for seed in range(2):
        with Monitor(gym.make("CartPole-v1"), str(tmp_path / f"ppo_{seed}" / "0")) as env:
            for episode in range(5):
                env.reset(seed=seed + episode)
                while not env.step(0)[2]:
                    pass
    figure, legend, _ = drawn(tmp_path)
    assert legend == ["ppo (n = 2)"] and figure.axes[0].get_title() == "CartPole-v1"
    end = drawn(tmp_path / "ppo_1/0.monitor.csv")[0].axes[0].lines[0].get_xydata()[-1]
    assert end == pytest.approx([sum(env.get_episode_lengths()), np.mean(env.get_episode_rewards())])


def test_monitors_of_one_run_merge_in_time_however_they_were_saved(tmp_path):
    first, second = tmp_path / "0.monitor.csv", tmp_path / "1.monitor.csv"
    first.write_text((MONITOR % 100).replace("l,t", "l,t,") + "1,10,1,\n3,30,5,")
    second.write_bytes((MONITOR % 102 + "2,20,1\n\n9,").replace("\n", "\r\n").encode("utf-8-sig"))
    assert np.array(read_monitors([first, second])[1]).tolist() == [[10, 30, 60], [1, 2, 3], [1, 3, 5]]


def test_a_sorted_monitor_file_is_put_back_in_order_and_an_appended_one_is_not(tmp_path):
    file = tmp_path / "monitor.csv"
    file.write_text(MONITOR % 0 + "9,10,2\n5,10,1\n3,10,3\n")
    assert read_monitors([file])[1].returns.tolist() == [5, 9, 3]
    file.write_text(MONITOR % 0 + "5,10,2\n9,10,3\n3,10,1\n")
    assert read_monitors([file])[1].returns.tolist() == [5, 9, 3]


def test_episodes_sorted_by_return_give_the_clean_curve(tmp_path, drawn):
    folder = write_run(tmp_path, np.arange(300.0))
    header, *rows = folder.episodes.read_text().splitlines(keepends=True)
    folder.episodes.write_text("".join([header, *reversed(rows)]))
    steps, returns = drawn(tmp_path)[0].axes[0].lines[0].get_xydata().T
    assert (np.diff(returns) >= 0).all() and (steps[-1], returns[-1]) == (3000, np.arange(200, 300).mean())


def test_a_row_that_is_being_written_is_left_out(tmp_path):
    folder = write_run(tmp_path, [1.0, 2.0])
    folder.episodes.write_text(folder.episodes.read_text() + "30,12")
    assert read_episodes(folder).returns.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "not a Monitor file"),
        (MONITOR % 1 + "#N/A,1,1\n", "damaged"),
        (MONITOR % 1 + "nan,1,1\n", "not finite"),
        (MONITOR % 1 + "1,5,10,0,5\n", "damaged"),
        ((MONITOR % 1).replace("r,l,t", "r,l"), "no header with the column 't'"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "monitor.csv").write_text(text)
    with pytest.raises(InputError, match=f"monitor.csv.*{message}"):
        plots.plot_runs(tmp_path, tmp_path / "out.png")


def test_a_picture_is_never_written_over_a_log(tmp_path):
    folder = write_run(tmp_path, [1.0])
    with pytest.raises(InputError, match=r"ends in \.png"):
        plots.plot_runs(tmp_path, folder.episodes)


def test_a_run_without_episodes_is_drawn_and_neither_torch_nor_scipy_loads(tmp_path):
    folder = write_run(tmp_path, [])
    code = "import sys; from stro.studies import plot_runs; plot_runs('.', 'curve.png'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"torch", "scipy", "matplotlib.pyplot"} & set(loaded)
    assert folder.curve.read_bytes().startswith(b"\x89PNG")


def test_periodic_evaluations_are_drawn_beside_the_return(tmp_path, drawn):
    folder = write_run(tmp_path, [1.0] * 200)
    folder.evaluations.write_text("step,mean,std,capped\n1000,5,0,0\n2000,7,0,0\n")
    figure, legend, _ = drawn(tmp_path, axis="seconds")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[50, 5], [100, 7]] and figure.axes[0].get_ylim()[1] > 7
    assert legend == ["STRO (n = 1)", "Evaluation, without noise"]
    assert drawn(tmp_path, column="length")[1] == ["STRO (n = 1)"]


def test_any_column_can_be_drawn_and_runs_that_lack_it_are_named(tmp_path, drawn):
    write_run(tmp_path / "a", [1.0] * 4, info={"is_success": [0, 1, "", 1], "Cost": [2] * 4})
    write_run(tmp_path / "b", [1.0] * 4, algo="ppo")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/monitor.csv").write_text(
        (MONITOR % 0).replace("l,t", "l,t,is_success") + "1,5,1,True\n1,5,2,False\n"
    )
    for column, ends in {"is_success": [0.5, 0.5], "info/cost": [2], "length": [10, 10, 5]}.items():
        figure, _, notes = drawn(tmp_path, column=column)
        assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == ends and len(notes) == 3 - len(ends)
    with pytest.raises(InputError, match=r"Did you mean info/Cost\? They have: return, length, info/is_success"):
        drawn(tmp_path, column="info/cots")
