"""Policies with an LSTM."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

from stro import STRO
from stro.agent.playing import Pilot
from stro.agent.policies.recurrent import MAX_CHAIN, chains_of
from stro.errors import InputError
from stro.trust_region.module_network import ModuleNetwork
from tests.agent.helpers import Hooks
from tests.toy_envs import Recall


class Subclass(RecurrentActorCriticPolicy):
    pass


SMALL = {"lstm_hidden_size": 16}
VARIANTS = [
    ("MlpLstmPolicy", {}),
    ("MlpLstmPolicy", SMALL | {"n_lstm_layers": 2, "net_arch": []}),
    ("MlpLstmPolicy", SMALL | {"shared_lstm": True, "enable_critic_lstm": False}),
    (Subclass, SMALL),
]


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
def test_a_recurrent_ppo_program_learns_to_remember(seed, variant, tmp_path):
    model = STRO(variant[0], make_vec_env(Recall, 8), n_steps=30, policy_kwargs=variant[1], seed=seed)
    model.learn(4000).save(tmp_path / "model")
    assert evaluate_policy(STRO.load(tmp_path / "model"), make_vec_env(Recall, 2), 20)[0] == 1


def test_memory_and_masks_combine():
    env = make_vec_env(lambda: Recall(masked=True), 8)
    pilot = Pilot(STRO("MlpPolicy", env, n_steps=30, memory="lstm", masks=True, seed=0).learn(2500), env)
    assert sum(pilot.step(deterministic=True)[1] for _ in range(12)).tolist() == [3] * 8


def test_the_rollout_holds_what_the_policy_gives_step_by_step():
    def check(callback):
        buffer, policy = callback.model.rollout_buffer, callback.model.policy
        pi = vf = (torch.zeros(1, 3, 64),) * 2
        for step in range(buffer.buffer_size):
            seen, starts = torch.tensor(buffer.observations[step]), torch.tensor(buffer.episode_starts[step])
            with torch.no_grad():
                _, values, _, (after, vf) = policy(seen, RNNStates(pi, vf), starts)
                log_probs = policy.get_distribution(seen, pi, starts)[0].log_prob(
                    torch.tensor(buffer.actions[step, :, 0])
                )
            pi = after
            np.testing.assert_allclose(
                [buffer.values[step], buffer.log_probs[step]], [values[:, 0], log_probs], atol=1e-5
            )

    model = STRO("MlpLstmPolicy", make_vec_env(lambda: Recall(length=37), 3), n_steps=50, seed=0).learn(600)
    model.learn(1, Hooks(end=check))
    assert model.num_timesteps == 150


@given(st.lists(st.integers(0, 80), min_size=1, max_size=150))
def test_chains_hold_every_row_after_its_predecessor(numbers):
    serials = torch.tensor(numbers)
    rows, places = chains_of(serials)
    assert serials[rows].flatten()[places].tolist() == numbers and rows.shape[1] <= MAX_CHAIN
    later = places[places % rows.shape[1] > 0]
    assert (serials[rows].flatten()[later] - serials[rows].flatten()[later - 1] == 1).all()


def test_an_lstms_kronecker_signals_multiply_out_to_its_gradient():
    torch.manual_seed(0)
    lstm, inputs, state = nn.LSTM(3, 4, 2), torch.randn(10, 3), (torch.randn(2, 2, 4), torch.randn(2, 2, 4))
    network = ModuleNetwork(lambda x: lstm(x.view(5, 2, 3), state)[0].view(10, 4), lstm, [*lstm.parameters()], inputs)
    slopes = torch.randn(10, 4)
    layers, loose = network.signals(inputs, lambda _: slopes)
    assert len(layers) == 2 and not loose
    found = torch.cat([(signals.T @ read).flatten() for read, signals in layers])
    torch.testing.assert_close(found, network.linearize(inputs)[1](slopes))


def test_memory_must_fit_the_policy():
    with pytest.raises(InputError, match="memory is none"):
        STRO("MlpLstmPolicy", Recall(), memory="none")
