import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from stro import STRO
from stro.agent.storage import archive
from stro.errors import InputError
from tests.agent.helpers import weights
from tests.toy_envs import Offset, shifted


class Wide(BaseFeaturesExtractor):
    def __init__(self, space, sizes=(8,), activation=nn.ELU):
        super().__init__(space, sizes[0])
        self.layers = nn.Sequential(nn.Linear(4, sizes[0]), activation())

    def forward(self, observations):
        return self.layers(observations)


def with_extractor(**arguments):
    kwargs = {"features_extractor_class": Wide, "features_extractor_kwargs": arguments}
    return STRO("MlpPolicy", "CartPole-v1", n_steps=32, seed=0, policy_kwargs=kwargs).learn(64)


@pytest.fixture
def saved(tmp_path):
    STRO("MlpPolicy", "CartPole-v1", n_steps=32, seed=0).learn(64).save(tmp_path / "model")
    return tmp_path / "model.zip"


def rewrite(path, edit):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    members["tree.json"] = edit(members["tree.json"].decode())
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def test_statistics_and_settings_travel_with_the_model(tmp_path):
    model = STRO("MlpPolicy", Offset(), seed=0, gamma=0.97).learn(6000)
    model.save(path := tmp_path / "été 1.5" / "my model")
    loaded = STRO.load(path)
    observations = model.rollout_buffer.observations[:, 0]
    actions = loaded.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(actions, model.predict(observations, deterministic=True)[0])
    assert set(actions) == {0, 1}
    assert (loaded.settings, loaded.mu, loaded.num_timesteps) == (model.settings, model.mu, model.num_timesteps)


def test_converted_spaces_survive_a_file_object():
    env, file = shifted(), io.BytesIO()
    STRO("MlpPolicy", env, n_steps=64, gamma=0.3, seed=0).learn(1000).save(file)
    assert [STRO.load(file).predict(cue, deterministic=True)[0] for cue in env.cues] == list(env.best)


def test_loading_with_other_envs_and_settings_goes_on_learning(saved):
    model = STRO.load(saved, make_vec_env("CartPole-v1", 2), gamma=0.9, custom_objects={"clip_range": 0.0}, verbose=0)
    before = weights(model)
    model.learn(64, reset_num_timesteps=False)
    assert (model.num_timesteps, model.gamma, model.n_envs, model.n_steps) == (128, 0.9, 2, 32)
    assert not torch.equal(weights(model), before)
    with pytest.raises(InputError, match="gamma is 7"):
        STRO.load(saved, gamma=7)
    with pytest.raises(ValueError, match="no environment"):
        STRO.load(saved).learn(64)


def test_loading_leaves_the_programs_randomness_alone(saved):
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    STRO.load(saved)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state()[1:3], before[1])


def test_a_compiled_policy_saves(tmp_path):
    model = STRO("MlpPolicy", "CartPole-v1", n_steps=32, seed=0)
    model.policy = torch.compile(model.policy, backend="eager")
    model.learn(64).save(tmp_path / "model")
    assert torch.equal(weights(STRO.load(tmp_path / "model")), weights(model))


def test_an_imported_extractor_class_needs_no_trust(tmp_path):
    (model := with_extractor(sizes=(5,), activation=nn.SiLU)).save(tmp_path / "model")
    loaded = STRO.load(tmp_path / "model")
    assert loaded.policy_kwargs == model.policy_kwargs
    assert torch.equal(weights(loaded), weights(model))


def test_a_class_that_is_not_imported_is_named(tmp_path):
    with_extractor().save(path := tmp_path / "model.zip")
    rewrite(path, lambda text: text.replace('"Wide"', '"Absent"'))
    with pytest.raises(InputError, match=r"Absent\. Import that class first, or pass trusted=True"):
        STRO.load(path)


class Marking:
    """Unpickling it makes a file."""

    def __init__(self, marker):
        self.marker = marker

    def __call__(self):
        return nn.ELU()

    def __reduce__(self):
        return _mark, (self.marker,)


def _mark(marker):
    marker.touch()
    return nn.ELU


def test_a_pickle_opens_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("cloudpickle.dumps", pickle.dumps)
    with_extractor(activation=Marking(marker := tmp_path / "marker")).save(tmp_path / "model")
    with pytest.raises(InputError, match=r"activation .* trusted=True"):
        STRO.load(tmp_path / "model")
    assert not marker.exists()
    STRO.load(tmp_path / "model", trusted=True)
    assert marker.exists()


def test_sb3s_own_file_is_not_unpickled(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1")
    model.extra = Marking(marker := tmp_path / "marker")
    model.save(tmp_path / "ppo")
    with pytest.raises(InputError, match="It is SB3's"):
        STRO.load(tmp_path / "ppo")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: json.dumps(json.loads(text) | {"format": 99}), "format 99.*Upgrade"),
        (lambda text: text.replace('"generator"', '"other"'), "damaged: it lacks 'generator'"),
        (lambda text: text.replace('["gamma", 0.995]', '["gamma", "x"]'), "damaged: gamma"),
        (lambda text: text.replace("normalizer.moments.0.mean", "other"), "damaged.*normalizer.moments.0.mean"),
        (lambda text: text[:100], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_damage_is_named(saved, edit, message):
    rewrite(saved, edit)
    with pytest.raises(InputError, match=message):
        STRO.load(saved)


def test_a_flipped_or_cut_file_is_refused_or_whole(saved):
    data, expected, rng = saved.read_bytes(), weights(STRO.load(saved)), np.random.default_rng(0)
    refused = 0
    for place in [*rng.integers(len(data), size=20), *range(len(data) - 1200, len(data), 37)]:
        for broken in (data[:place], data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :]):
            try:
                assert torch.equal(weights(STRO.load(io.BytesIO(broken))), expected)
            except InputError:
                refused += 1
    assert refused > 60


def test_the_unpacked_size_is_limited(saved, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UNPACKED", 1000)
    with pytest.raises(InputError, match="The limit is"):
        STRO.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        STRO("MlpPolicy", "Pendulum-v1").save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(ATOMS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text() | st.integers(), x)))
def test_an_archive_returns_what_went_in(tree):
    archive.write_archive(file := io.BytesIO(), "model", {"tree": tree})
    assert archive.read_archive(file, "model") == {"tree": tree}
