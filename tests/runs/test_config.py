import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO

from stro.errors import InputError
from stro.runs.config import merged, parse_steps, resolve_config
from stro.runs.yaml_input import parse_assignments, parse_yaml, read_mapping
from stro.settings.algorithms import SETTINGS, resolve
from stro.settings.presets import _read, preset_names
from stro.simulation.survey import Task

CLEAN = "env: CartPole-v1\nsteps: 1000000\ndamping: 0.0001\nn_steps: 100\n"


def load(tmp_path, content):
    (path := tmp_path / "réglages v1.2.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_config(read_mapping(path))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n# réglages\n\n" + CLEAN.replace("\n", "   # a comment\n"),
        CLEAN.replace("0.0001", "1e-4").replace("1000000", "1e6").replace("100\n", "1e2\n"),
        CLEAN.replace("1000000", "1M").replace("0.0001", "'1.0E-4'") + "fixed_radius: None",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("gama: 0.9", "no setting 'gama'. Did you mean gamma"),
        ("sed: 1", "Did you mean seed"),
        ("damping: 2", "repeats the key damping on line 5"),
        ("gamma: 0,99", "comma in gamma: 0,99"),
        ("gamma: 1.5", "gamma is 1.5: input should be less than or equal to 1"),
        ("gamma: .nan", "gamma is nan"),
        ("gamma: true", "gamma is True: should be a number"),
        ("gamma: 1 - 1/100", "valid number"),
        ("mu_max: 0.001", "between mu_min"),
        ("learning_rate: 3e-4", "counterpart is mu"),
        ("preset: papr", "Did you mean paper"),
        ("preset: zoo", "is for ppo and trpo"),
        ("use_sde: true", "needs continuous actions"),
        ("env_kwargs: {size: 3}", "Cannot make CartPole-v1: .*size"),
        ("n_envs: 5000", "4096"),
        (f"net_arch: {[16384] * 32}", "Lower net_arch"),
        ("gamma:\xa00.9\nseed: 1", "non-breaking space"),
        ("gamma: [0.9", "not valid YAML on line"),
        ("x: " + "[" * 5000, "nested more than 16"),
        ("x: &x [*x]", "nested more than 16"),
        (BOMB, "more than 10,000 values"),
        ("#" * 70_000, "larger than 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, CLEAN + extra)


def test_rollouts_that_cannot_fit_are_refused():
    with pytest.raises(InputError, match="Lower n_steps or n_envs"):
        resolve_config({"env": "ALE/Pong-v5", "n_steps": 10**7})


@pytest.mark.parametrize("value", ["!!python/object/apply:os.mkdir ['{}']", "__import__('os').mkdir('{}')"])
def test_no_text_is_evaluated(tmp_path, value):
    with pytest.raises(InputError):
        load(tmp_path, CLEAN + "gamma: " + value.format(tmp_path / "marker"))
    assert not (tmp_path / "marker").exists()


@given(st.text(st.sampled_from("a1.,e-:[]{}&*!|>?#'\"<= \n\t"), max_size=30))
def test_any_text_gives_values_or_an_input_error(text):
    for parse in (lambda: parse_yaml(text, "text"), lambda: parse_assignments([f"key={text}"])):
        try:
            parse()
        except InputError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize("text", ["1000000", "1e6", "1_000_000", "1M", "1000k", "1.0E6", " 1m "])
def test_steps(text):
    assert parse_steps(text) == 1_000_000


@pytest.mark.parametrize("text", ["1,5M", "100.000", "0", "-5", "1.5", "many", "1e99", "inf", ""])
def test_wrong_steps(text):
    with pytest.raises(InputError, match="steps is"):
        parse_steps(text)


def test_assignments():
    texts = ["\ufeffgamma = 1e-4\r", "net_arch=[32,32]", "env_kwargs.g=9.8 # m/s²", "env_kwargs.name=a=b"]
    assert parse_assignments(texts) == {"gamma": 1e-4, "net_arch": [32, 32], "env_kwargs": {"g": 9.8, "name": "a=b"}}
    for texts, message in [(["a=1", "a=2"], "repeats"), (["gamma"], "KEY=VALUE"), (["gamma=0,9"], "comma")]:
        with pytest.raises(InputError, match=message):
            parse_assignments(texts)


def test_dotted_keys_nest_at_any_depth():
    file = {"env_kwargs": {"config": {"lanes": 3, "cars": 9}}, "env_kwargs.config.speed": 1}
    assigned = parse_assignments(["env_kwargs.config.cars=5", "env_kwargs.config.rules={steps: 2}"])
    assert merged(file, assigned) == {
        "env_kwargs": {"config": {"lanes": 3, "cars": 5, "speed": 1, "rules": {"steps": 2}}}
    }
    for texts, message in [(["a.b=1", "a.b.c=2"], "repeats"), (["a..b=1"], "between its dots")]:
        with pytest.raises(InputError, match=message):
            parse_assignments(texts)


def test_later_layers_win_and_what_is_not_given_follows():
    file, flags = {"env": "Swimmer-v5", "mu": 1, "n_envs": 1, "env_kwargs": {"ctrl_cost_weight": 0}}, {"mu": 2}
    config = resolve_config(merged(file, flags, {"env_kwargs": {"reset_noise_scale": 0}}))
    preset = resolve_config({"env": "Swimmer-v5"}).settings
    assert (config.settings.gamma, config.settings.mu, len(config.options.env_kwargs)) == (0.9999, 2, 2)
    assert config.settings.n_steps == preset.n_steps * preset.n_envs
    assert config.settings.mu_max == pytest.approx(2 * preset.mu_max / preset.mu)


@pytest.mark.parametrize("algo", SETTINGS)
def test_the_printed_config_reads_back_the_same(tmp_path, algo):
    config = resolve_config({"env": "Pendulum-v1", "algo": algo, "env_kwargs": {"g": 1e-5}, "net_arch": [8]})
    assert load(tmp_path, config.to_yaml()) == config


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_is_valid(name):
    for algo in _read(name).get("only", SETTINGS):
        for env_name in [None, *_read(name).get("envs", ())]:
            for trait in ["none", *_read("general")["when"]]:
                assert isinstance(resolve(algo, {}, name, Task(env_name, {trait})), SETTINGS[algo])


def test_baselines_match_what_the_default_preset_gives_stro():
    shared = {"gamma", "gae_lambda", "log_std_init", "net_arch", "critic_arch", "activation"}
    for env_name in _read("tuned")["envs"]:
        first, *others = (
            resolve(algo, {}, "tuned", Task(env_name, {"large"})).model_dump(include=shared)
            for algo in ("stro", "ppo", "trpo")
        )
        assert others == [first, first]


@pytest.mark.parametrize("trait", sorted(set(_read("general")["when"]) - {"images"}))
def test_the_zoos_ppo_is_sb3s_on_a_task_that_it_has_not_tuned(trait):
    settings = resolve("ppo", {}, "zoo", Task("Ant", {trait})).model_dump()
    defaults = {name: part.default for name, part in inspect.signature(PPO).parameters.items() if name in settings}
    assert settings | defaults == settings and "gae_lambda" in defaults
    assert (settings["net_arch"], settings["critic_arch"]) == (None, None)
