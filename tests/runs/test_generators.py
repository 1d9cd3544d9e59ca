import shutil

import pytest
import torch

from stro.runs.evaluate import evaluate, open_run
from stro.runs.train import resume, train
from tests.runs.test_train import config


@pytest.fixture
def gpu(monkeypatch):
    """The generator of a pretended GPU, on which CUDA has started."""
    generator = torch.Generator().manual_seed(123)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.manual_seed_all", generator.manual_seed)
    monkeypatch.setattr("torch.cuda.get_rng_state_all", lambda: [generator.get_state()])
    monkeypatch.setattr("torch.cuda.set_rng_state_all", lambda states: [generator.set_state(each) for each in states])
    return generator


def test_the_gpus_generator_is_in_the_checkpoint_and_evaluation_leaves_it_alone(gpu, tmp_path, monkeypatch):
    def draws(command, *arguments):
        drawn = []
        command(*arguments, watch=lambda _: drawn.append(torch.rand(1, generator=gpu).item()))
        return drawn

    plain = draws(train, config(steps=512, device="cpu"), tmp_path / "plain")
    assert draws(train, config(steps=512, device="cpu", eval_every=128, eval_episodes=1), tmp_path / "seen") == plain
    draws(train, config(steps=256, device="cpu"), tmp_path / "half")
    shutil.copytree(tmp_path / "half", tmp_path / "moved")
    assert draws(resume, tmp_path / "half", 512)[:2] == plain[3:]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert resume(tmp_path / "moved", 384).status == "done"


def test_evaluation_does_not_reseed_a_gpu_that_has_yet_to_start(tmp_path, monkeypatch):
    train(config(steps=128, device="cpu"), tmp_path)
    stored, model = open_run(tmp_path)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.manual_seed_all", lambda seed: pytest.fail("The GPU was reseeded."))
    assert evaluate(model, stored.spec, 1).returns
