"""Masks, and actions with both discrete and continuous parts."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from envs.workshop import Workshop, least_cost
from stro import STRO
from stro.errors import InputError, SimulationError
from tests.toy_envs import Target

# Each space with its options' sizes.
SPACES = {
    "discrete": (spaces.Discrete(5, start=2), [5]),
    "multi": (spaces.MultiDiscrete([3, 4]), [3, 4]),
    "bits": (spaces.MultiBinary(3), [2, 2, 2]),
}


class Dearest(gym.Env):
    """Pays for the index of each choice, and fails on one that its random mask forbids."""

    def __init__(self, kind="discrete", source="method"):
        (self.action_space, self.sizes), self.source = SPACES[kind], source
        self.observation_space = spaces.MultiBinary(sum(self.sizes))
        if source == "observation":
            self.observation_space = spaces.Dict(action_mask=self.observation_space)
        if source == "method":
            self.action_masks = lambda: self.mask

    def _draw(self):
        self.parts = [self.np_random.random(size) < 0.5 for size in self.sizes]
        for part in self.parts:
            part[self.np_random.integers(len(part))] = True
        self.mask = np.concatenate(self.parts).astype(np.int8)
        observation = {"action_mask": self.mask} if self.source == "observation" else self.mask
        return observation, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._draw()

    def step(self, action):
        chosen = np.ravel(action).astype(int) - getattr(self.action_space, "start", 0)
        assert all(part[i] for part, i in zip(self.parts, chosen, strict=True))
        regret = sum(np.flatnonzero(part)[-1] - i for part, i in zip(self.parts, chosen, strict=True))
        self.age += 1
        observation, info = self._draw()
        return observation, -float(regret), self.age == 10, False, info


class Subclass(MaskableActorCriticPolicy):
    pass


class Plain(ActorCriticPolicy):
    pass


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(("policy", "seed"), [(MaskableActorCriticPolicy, 0), (Subclass, 1), (Plain, 2)])
def test_a_maskable_ppo_program_learns_and_plays_only_what_is_allowed(kind, policy, seed, tmp_path):
    env, judge = make_vec_env(lambda: Dearest(kind), 4), make_vec_env(lambda: Dearest(kind))
    model = STRO(policy, env, n_steps=32, gamma=0.1, seed=seed)
    model.learn(2000, MaskableEvalCallback(judge, eval_freq=400, n_eval_episodes=1, verbose=0)).save(tmp_path / "model")
    assert evaluate_policy(STRO.load(tmp_path / "model"), judge, 5)[0] > -1
    assert evaluate_policy(model, judge, 5, deterministic=False)[0] > -3


@pytest.mark.parametrize("source", ["info", "observation"])
def test_masks_in_data_count_only_when_asked_for(source):
    name, env = (
        "MultiInputPolicy" if source == "observation" else "MlpPolicy",
        make_vec_env(lambda: Dearest(source=source), 3),
    )
    assert STRO(name, env, n_steps=16, masks=True, seed=0).learn(200).num_timesteps == 240
    with pytest.raises(AssertionError):
        STRO(name, env, n_steps=16, seed=0).learn(200)


@pytest.mark.parametrize("preconditioner", ["kfac", "cg"])
def test_the_kl_and_the_entropy_count_only_allowed_actions(preconditioner):
    model = STRO("MlpPolicy", Dearest(), n_steps=256, fixed_radius=0.05, preconditioner=preconditioner, seed=0)
    model.learn(256)
    allowed = torch.tensor(model.rollout_buffer.observations[:, 0]).bool()
    logits = model.policy.get_distribution(allowed).distribution.logits.detach()
    uniform, stepped = (torch.distributions.Categorical(logits=x.where(allowed, -1e9)) for x in (0 * logits, logits))
    assert model.last_update.kl == pytest.approx(
        torch.distributions.kl_divergence(uniform, stepped).mean().item(), rel=0.1
    )
    assert model.last_update.kl > 0.03
    assert model.last_update.entropy == pytest.approx(allowed.sum(1).log().mean().item(), abs=1e-3)


def test_bad_masks_are_named():
    def learn(allowed, **settings):
        STRO("MlpPolicy", ActionMasker(Target(), allowed), n_steps=16, **settings).learn(16)

    with pytest.raises(SimulationError, match="environment 0 allows no action at step 5"):
        learn(lambda env: [env.age < 5] * 3)
    with pytest.raises(InputError, match=r"has 2 entries, and Discrete\(3\) needs 3"):
        learn(lambda env: [True, True])
    learn(lambda env: [False] * 3, masks=False)
    with pytest.raises(InputError, match="gives none"):
        STRO("MlpPolicy", Target(), n_steps=16, masks=True).learn(16)


@pytest.mark.parametrize(("policy", "seed"), [("MlpPolicy", 0), ("MlpPolicy", 1), ("MlpLstmPolicy", 2)])
def test_mixed_actions_learn(policy, seed):
    parts = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 10, (2,)), spaces.MultiBinary(2)])
    env = Target(action_space=parts, length=2)
    model = STRO(
        policy, make_vec_env(lambda: Target(action_space=parts, length=2), 4), n_steps=32, gamma=0.1, seed=seed
    ).learn(3000)
    assert max(env.error(i, model.predict(cue, deterministic=True)[0]) for i, cue in enumerate(env.cues)) < 0.02


@pytest.mark.parametrize("seed", range(2))
def test_the_workshop_comes_near_the_best_schedule(seed):
    model, env = STRO("MlpPolicy", "envs.workshop:Workshop-v0", n_envs=8, seed=seed).learn(25_000), Workshop()
    paid = least = 0
    for episode in range(30):
        observation, done = env.reset(seed=episode)[0], False
        least += least_cost(*observation)
        while not done:
            action = model.predict(observation, deterministic=True, action_masks=env.action_masks())[0]
            observation, reward, done, _, _ = env.step(action)
            paid -= reward
    assert least <= paid < 1.03 * least
