"""A setting means the same, and meets the same checks, wherever it comes in."""

import pytest

from stro import STRO
from stro.errors import InputError
from tests.agent.helpers import learn_and_log


def cartpole(**settings):
    return STRO("MlpPolicy", "CartPole-v1", **{"seed": 0, "n_steps": 32} | settings)


def by_load(folder, **settings):
    cartpole().learn(64).save(folder / "model")
    return STRO.load(folder / "model", "CartPole-v1", **settings)


def by_attribute(_, **settings):
    model = cartpole().learn(64)
    for name, value in settings.items():
        setattr(model, name, value)
    return model


ways = pytest.mark.parametrize("make", [lambda _, **settings: cartpole(**settings), by_load, by_attribute])


@ways
def test_a_small_mu_stays_small(make, tmp_path):
    assert max(update.mu for update in learn_and_log(make(tmp_path, mu=0.001), 320)[2:]) <= 0.0021


@ways
@pytest.mark.parametrize(("name", "value"), [("mu", -1), ("gamma", 2), ("n_steps", 0), ("damping", float("nan"))])
def test_a_bad_value_is_named(make, name, value, tmp_path):
    with pytest.raises(InputError, match=f"{name} is {value}"):
        make(tmp_path, **{name: value})


@pytest.mark.parametrize("make", [by_load, by_attribute])
def test_the_layers_of_a_built_model_cannot_change(make, tmp_path):
    with pytest.raises(InputError, match="net_arch cannot change"):
        make(tmp_path, net_arch=[32])


def test_a_removed_setting_is_taken_only_at_the_value_that_holds():
    assert cartpole(step_rule="measured").settings == cartpole().settings
    with pytest.raises(InputError, match="step_rule has been removed"):
        cartpole(step_rule="probabilistic")


def test_a_dict_observation_with_the_wrong_policy_names_the_right_one():
    with pytest.raises(InputError, match="need a MultiInput policy, not MlpPolicy"):
        STRO("MlpPolicy", "envs.inventory:Inventory-v0")
