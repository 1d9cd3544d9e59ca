import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from stro import STRO
from stro.errors import InputError
from stro.runs.config import resolve_config
from stro.runs.train import resume, train
from tests.agent.helpers import Hooks
from tests.toy_envs import Recall, Target

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
IMAGE = spaces.Box(0, 255, (2, 40, 40), np.uint8)


@needs_gpu
@pytest.mark.parametrize(
    ("policy", "observations", "actions", "settings"),
    [
        ("MlpPolicy", None, spaces.Box(-1, 1, (2,)), {}),
        ("MlpPolicy", None, spaces.Box(-1, 1, (2,)), {"surrogate": "learned"}),
        ("MlpPolicy", None, spaces.Box(-1, 1, (2,)), {"surrogate": "sampled", "preconditioner": "auto"}),
        ("MlpPolicy", None, spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)]), {}),
        ("MlpPolicy", None, spaces.Box(-1, 1, (2,)), {"use_sde": True, "sde_sample_freq": 1}),
        ("MlpPolicy", None, spaces.MultiDiscrete([2, 3]), {"preset": "paper"}),
        ("CnnPolicy", IMAGE, None, {}),
        ("MultiInputPolicy", spaces.Dict(a=IMAGE, b=spaces.Discrete(3)), spaces.MultiBinary(2), {}),
    ],
)
def test_learns_on_the_gpu_and_loads_on_the_cpu(policy, observations, actions, settings, tmp_path):
    env = Target(observations, actions)
    STRO(policy, env, seed=0, n_steps=128, gamma=0.3, device="cuda", **settings).learn(3000).save(tmp_path / "model")
    model = STRO.load(tmp_path / "model", device="cpu")
    assert max(env.error(i, model.predict(cue, deterministic=True)[0]) for i, cue in enumerate(env.cues)) < 0.1


@needs_gpu
def test_memory_and_masks_learn_on_the_gpu():
    env = make_vec_env(lambda: Recall(masked=True), 8)
    model = STRO("MlpPolicy", env, n_steps=30, memory="lstm", masks=True, seed=0, device="cuda").learn(6000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.8


@needs_gpu
def test_auto_keeps_small_networks_on_the_cpu():
    assert STRO("MlpPolicy", Target()).device.type == "cpu"
    assert STRO("CnnPolicy", Target(IMAGE)).device.type == "cuda"


@needs_gpu
def test_trips_to_the_host_do_not_grow_with_depth():
    def waits(depth):
        model = STRO("MlpPolicy", Target(), seed=0, n_steps=64, device="cuda", net_arch=[16] * depth).learn(256)
        model.collect_rollouts(model.env, model._init_callback(Hooks()), model.rollout_buffer, 64)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            model.train()
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert 0 < waits(24) < waits(2) + 20


@needs_gpu
@pytest.mark.parametrize("algo", ["stro", "ppo", "trpo", "sac"])
def test_a_run_resumes_on_another_device(algo, tmp_path):
    values = {"env": "Pendulum-v1", "algo": algo, "steps": 1280, "n_steps": 16, "device": "cuda"}
    assert train(resolve_config(values), tmp_path).device == "cuda"
    assert resume(tmp_path, 1536).fresh_episodes_at == []
    assert resume(tmp_path, 1792, device="cpu").steps == 1792


def test_a_missing_gpu_is_an_error_for_a_run(tmp_path):
    with pytest.raises(InputError, match="no such GPU"):
        train(resolve_config({"env": "CartPole-v1", "device": "cuda:99"}), tmp_path)
