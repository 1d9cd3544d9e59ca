import shlex
from pathlib import Path

import pytest

from stro.errors import InputError
from stro.runs.config import merged, resolve_config
from stro.runs.yaml_input import parse_assignments
from stro.studies import commands, compare
from stro.studies.study import plan_study
from tests.studies.synthetic import write_run, write_study

POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
STUDY = f"""
envs: [{POLE}, {PENDULUM}]
steps: 2k
seeds: 2
gamma: 0.9
per_env:
  {PENDULUM}: {{steps: 3k, gamma: 0.8, env_kwargs: {{g: 9}}}}
variants:
  STRO: {{seeds: [0, 1, 7]}}
  PPO:
  "TRPO (zoo)":
    algo: trpo
    preset: zoo
    envs: {PENDULUM}
    gamma: 0.7
    per_env:
      {PENDULUM}: {{learning_rate: 1e-5, net_arch: [8, 8]}}
"""


@pytest.fixture
def study(tmp_path):
    (file := tmp_path / "study.yaml").write_bytes(STUDY.replace("\n", "\r\n").encode("utf-8-sig"))
    return file


def test_later_layers_win(study):
    configs = {job.path.as_posix(): job.config.flat() for _, job in plan_study(study, Path()).runs}
    assert {path: [c["algo"], c["steps"], c["gamma"]] for path, c in configs.items() if path.endswith("/0")} == {
        f"{POLE}/STRO/0": ["stro", 2000, 0.9],
        f"{POLE}/PPO/0": ["ppo", 2000, 0.9],
        f"{PENDULUM}/STRO/0": ["stro", 3000, 0.8],
        f"{PENDULUM}/PPO/0": ["ppo", 3000, 0.8],
        f"{PENDULUM}/TRPO-zoo/0": ["trpo", 3000, 0.7],
    }
    assert len(configs) == 12 and {c["cores"] for c in configs.values()} == {1}
    [(_, job)] = plan_study(study, Path(), [PENDULUM], ["trpo"], 1, {"gamma": 0.5}).runs
    assert (job.config.settings.gamma, job.config.settings.learning_rate) == (0.5, 1e-5)


def test_commands_go_seed_by_seed_and_give_the_planned_settings(study, tmp_path):
    out = tmp_path / "my study"
    planned, seeds = {str(job.path): job.config for _, job in plan_study(study, out).runs}, []
    for line in commands(study, out=out):
        words = shlex.split(line)[2:]
        pairs = list(zip(words[::2], words[1::2], strict=True))
        flags = {flag[2:]: value for flag, value in pairs if flag != "--set"}
        config = planned.pop(flags.pop("out"))
        assert resolve_config(merged(parse_assignments(v for flag, v in pairs if flag == "--set"), flags)) == config
        seeds.append(config.options.seed)
    assert seeds == [0] * 5 + [1] * 5 + [7] * 2 and not planned and not out.exists()


def test_commands_skip_what_is_done_and_resume_the_rest(tmp_path):
    for seed, status in enumerate(["done", "interrupted"]):
        write_run(
            tmp_path / POLE / "STRO" / str(seed), [1.0], status, **resolve_config({"env": POLE, "cores": 1}).flat()
        )
    lines = commands(out=tmp_path, envs=[POLE], algos=["stro"], seeds=3)
    assert [line.split()[1] for line in lines] == ["resume", "train"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"gamma": 0.5}}, r"gamma 0\.9 \(now 0\.5\)"),
        ({"settings": {"gamma": 0.5}, "seeds": [5]}, "gamma"),
        ({"steps": "2M"}, "steps"),
        ({"steps": "2M", "algos": ["ppo"]}, "steps"),
    ],
)
def test_changed_settings_are_refused_and_nothing_is_touched(tmp_path, change, message):
    settings = resolve_config({"env": POLE, "cores": 1, "gamma": 0.9}).flat()
    folder = write_study(
        tmp_path, {(POLE, "STRO"): [1]}, **{k: settings[k] for k in settings.keys() - {"env", "algo", "seed"}}
    )
    before = folder.manifest_file.read_bytes()
    with pytest.raises(InputError, match=message):
        compare({"envs": POLE, "gamma": 0.9}, out=tmp_path, **{"algos": ["stro"]} | change)
    assert folder.manifest_file.read_bytes() == before


def test_somebody_elses_files_are_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        compare(out=tmp_path, envs=[POLE])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"envs": []}, "Name an environment"),
        ({"variant": {}}, "Did you mean variants"),
        ({"seed": 1}, "use seeds"),
        ({"seeds": 10**9}, "count from 1 to 10,000"),
        ({"seeds": 5000}, "20,000 runs"),
        ({"seeds": [1, 1]}, "none twice"),
        ({"seeds": True}, "should be a count"),
        ({"variants": {"a": {"steps": 5}}}, "same steps"),
        ({"variants": {"a": {"gama": 0.5}}}, "a on CartPole-v1.*Did you mean gamma"),
        ({"variants": {"a": {"envs": ["CartPole-v2"]}}}, "Did you mean CartPole-v1"),
        ({"variants": {"a b": None, "A/b": None}}, "share the folder"),
        ({"baselines": ["SAC"]}, "not one of the study's variants"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        compare({"envs": [POLE]} | values, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../../up", "..", "/abs", "$$$"])
def test_any_name_gets_a_folder_inside_the_study(tmp_path, name):
    [(_, job)] = plan_study({"envs": POLE, "seeds": 1, "variants": {name: None}}, tmp_path).runs
    assert job.path.resolve().parents[2] == tmp_path


@pytest.mark.parametrize(
    "name",
    ["quick", "ablation-learned", "ablation-sampled", "atari", "mujoco", "mujoco-zoo", "preconditioners", "rates"],
)
def test_the_published_studies_are_valid(name):
    assert len(plan_study(Path(__file__).parents[2] / f"configs/{name}.yaml", Path()).runs) > 10


def planned(source=None, out=Path(), **choices):
    plan = plan_study(source, out, seeds=1, **choices)
    return plan, {entry.variant: job.config.flat() for entry, job in plan.runs}


def test_ppo_runs_both_matched_and_as_its_users_run_it():
    plan, configs = planned({"envs": PENDULUM, "baselines": "PPO"}, settings={"preset": "general"})
    assert list(configs) == ["STRO", "PPO", "PPO (SB3 defaults)", "TRPO"] and plan.baselines == list(configs)[1:3]
    assert [(each["gamma"], each["log_std_init"]) for each in configs.values()][1:3] == [(0.98, None), (0.99, 0)]
    assert list(planned({"envs": POLE, "variants": {"PPO": None}})[1]) == ["PPO"]


def test_a_baseline_with_no_peer_is_left_out_and_named(tmp_path):
    assert [each["masks"] for each in planned(envs="Taxi-v4")[1].values()] == [True] * 3
    notes, workshop = [], "envs.workshop:Workshop-v0"
    assert len(commands(out=tmp_path, envs=workshop, seeds=1, notify=notes.append)) == 1
    assert [note.partition(" is left out")[0] for note in notes] == ["PPO", "PPO (SB3 defaults)", "TRPO"]
    with pytest.raises(InputError, match=r"nothing to run.*action masks with mixed actions"):
        planned(envs=workshop, algos="ppo")


def test_a_study_from_before_a_setting_existed_goes_on_as_it_began(tmp_path):
    values = resolve_config({"env": "Taxi-v4", "algo": "trpo", "masks": False, "cores": 1}).flat()
    file = write_run(tmp_path / "Taxi-v4/TRPO/0", [1.0], "interrupted", **values).config_file
    file.write_text("".join(line for line in file.read_text().splitlines(True) if not line.startswith("masks")))
    resume, train = commands(out=tmp_path, envs="Taxi-v4", algos="trpo", seeds=2)
    assert resume.startswith("stro resume") and "masks=false" in train
