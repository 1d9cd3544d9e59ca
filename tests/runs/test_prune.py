import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stable_baselines3.common.vec_env import DummyVecEnv
from typer.testing import CliRunner

from stro import STRO
from stro.cli.main import app
from stro.errors import InputError, SimulationError
from stro.runs import distil
from stro.runs.config import resolve_config
from stro.runs.evaluate import evaluate, open_run, playing_envs
from stro.runs.export import export_onnx
from stro.runs.prune import prune
from stro.runs.train import resume, train
from tests.toy_envs import Counter

VECTOR, IMAGE = Box(-1, 1, (3,)), Box(0, 255, (8, 8, 3), np.uint8)
KINDS = {
    "dict": (Dict(a=VECTOR, b=Discrete(3, start=5)), Discrete(3, start=-1), {"algo": "ppo"}),
    "image": (IMAGE, MultiBinary(2), {}),
    "gsde": (VECTOR, VECTOR, {"use_sde": True}),
}


class Noise(gym.Env):
    def __init__(self, kind):
        self.observation_space, self.action_space, _ = KINDS[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, False, {}


gym.register("PruneNoise-v0", Noise, max_episode_steps=5)


def noise_run(kind, folder):
    values = {"env": "PruneNoise-v0", "env_kwargs": {"kind": kind}, "steps": 128, "n_envs": 2, "n_steps": 32}
    train(resolve_config(values | KINDS[kind][2]), folder)
    return folder


def actor_weights(run):
    weights = STRO.load(run).policy.named_parameters()
    return torch.cat([p.flatten() for name, p in weights if name.endswith("weight") and "value" not in name])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(distil, "VECTOR_EFFORT", (16, 1, 8))
    monkeypatch.setattr(distil, "IMAGE_EFFORT", (16, 1, 8))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    train(resolve_config({"env": "envs.regulator:Regulator-v0", "steps": 20_000, "gamma": 0.95}), folder)
    return folder


@pytest.fixture(scope="module")
def sparse(dense, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("sparse"), contents(dense)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distil, "VECTOR_EFFORT", (512, 25, 128))
        result = CliRunner().invoke(app, ["prune", str(dense), "--sparsity", "0.9", "--out", str(folder)])
    assert "weights are zero (90.0%)" in result.output
    assert contents(dense) == before
    return folder


def test_the_sparse_policy_keeps_the_return_where_dropping_small_weights_does_not(dense, sparse):
    assert (actor_weights(sparse) == 0).float().mean() >= 0.9
    (config, teacher), (_, student), (_, cut) = open_run(dense), open_run(sparse), open_run(dense)
    threshold = actor_weights(dense).abs().quantile(0.9)
    for weight in (p for p in cut.policy.parameters() if p.ndim > 1):
        weight.data[weight.abs() < threshold] = 0
    costs = [-evaluate(model, config.spec, 20, seed=1).mean for model in (teacher, student, cut)]
    assert costs[1] < 1.05 * costs[0] < costs[2]


def test_eval_repeats_the_recorded_returns(dense, sparse):
    record = json.loads((sparse / "prune.json").read_text())
    assert (record["zeros"], record["weights"]) == ((actor_weights(sparse) == 0).sum(), len(actor_weights(sparse)))
    for run, key in (dense, "dense_returns"), (sparse, "sparse_returns"):
        assert json.loads(CliRunner().invoke(app, ["eval", str(run), "--json"]).output)["returns"] == record[key]


def test_the_export_keeps_the_zeros(sparse, tmp_path):
    onnx = pytest.importorskip("onnx")
    export_onnx(open_run(sparse)[1], tmp_path / "a.onnx")
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "a.onnx").graph.initializer)
    assert sum((array == 0).sum() for array in arrays if array.ndim == 2) == (actor_weights(sparse) == 0).sum()


def test_resume_refuses_a_pruned_run(sparse):
    before = contents(sparse)
    with pytest.raises(InputError, match=r"pruned|not resumed"):
        resume(sparse, steps=50_000)
    assert contents(sparse) == before


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_policy_gets_its_zeros(kind, tmp_path, brief):
    prune(noise_run(kind, tmp_path / "dense"), tmp_path / "sparse", 0.7, episodes=1)
    assert (actor_weights(tmp_path / "sparse") == 0).float().mean() == pytest.approx(0.7, abs=1e-3)


def test_the_seed_fixes_the_result(dense, tmp_path, brief):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        prune(dense, tmp_path / name, seed=seed, episodes=1)
    a, b, c = (actor_weights(tmp_path / name) for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_the_kept_states_are_bounded_and_keep_their_labels(dense, monkeypatch):
    monkeypatch.setattr(distil, "MAX_STATE_BYTES", 20 * 4 * 8)
    config, model = open_run(dense)
    lessons = distil.Lessons(model, playing_envs(config.spec, 2), playing_envs(config.spec, 2))
    for count in 8, 100, 6:
        lessons.play(model, count, deterministic=False)
    assert len(lessons.states) == 20
    torch.testing.assert_close(lessons.targets[:, :1], model.policy.get_distribution(lessons.states).mode())


def test_lessons_hold_many_openings_and_late_states_too():
    model, envs = STRO("MlpPolicy", Counter()), [DummyVecEnv([Counter]) for _ in range(2)]
    lessons = distil.Lessons(model, *envs)
    for _ in range(3):
        lessons.play(model, 4 * distil.OPENING_STEPS, deterministic=True)
    ages = lessons.states[:, 0]
    assert ((ages == 0).sum(), ages.max()) == (4, 12 * distil.OPENING_STEPS - 1)


@pytest.mark.parametrize("sparsity", [0, 1, 80, float("nan")])
def test_a_sparsity_out_of_range_is_refused(sparsity, dense, tmp_path):
    with pytest.raises(InputError, match="above 0 and below 1"):
        prune(dense, tmp_path / "out", sparsity)
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_not_overwritten(dense):
    before = contents(dense)
    with pytest.raises(InputError, match="already holds a run"):
        prune(dense, dense)
    assert contents(dense) == before


def test_a_nan_from_the_environment_is_named_and_leaves_no_run(tmp_path, monkeypatch):
    run = noise_run("gsde", tmp_path / "dense")
    monkeypatch.setattr(Noise, "step", lambda self, action: (np.full(3, np.nan), 0.0, False, False, {}))
    with pytest.raises(SimulationError, match="nan in its observation"):
        prune(run, tmp_path / "sparse")
    assert set(contents(tmp_path / "sparse")) <= {".lock"}
    config, model = open_run(run)
    with pytest.raises(SimulationError, match="nan in its observation"):
        evaluate(model, config.spec)
