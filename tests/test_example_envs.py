import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.integrate import solve_ivp

from envs import inventory, regulator
from stro import STRO


def mean_cost(env_id, policy, episodes=50):
    """Every policy meets the same starts and the same noise."""
    envs = gym.make_vec(env_id, episodes, vectorization_mode="sync", disable_env_checker=True)
    observations, total = envs.reset(seed=123)[0], 0.0
    for _ in range(gym.spec(env_id).max_episode_steps):
        observations, rewards, *_ = envs.step(policy(observations))
        total -= rewards.mean()
    return total


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize("env", [regulator.Regulator(), inventory.Inventory(lead_time=2, mean_demand=2.5)])
def test_the_examples_follow_the_gymnasium_api(env):
    check_env(env, skip_render_check=True)


def test_the_matrices_follow_the_motion_of_a_crane():
    def motion(_, x):
        return [x[1], 0.1, x[3], -(regulator.GRAVITY * np.sin(x[2]) + 0.1 * np.cos(x[2])) / regulator.ROPE]

    start = np.array([1.0, -0.5, 0.02, 0.01])
    end = solve_ivp(motion, (0, regulator.STEP_SECONDS), start, rtol=1e-9).y[:, -1]
    np.testing.assert_allclose(regulator.A @ start + regulator.B @ [0.1], end, atol=1e-5)


def test_the_riccati_gain_beats_its_neighbours_and_stays_within_the_bounds():
    gain = regulator.riccati_gain()
    costs = [mean_cost("Regulator-v0", lambda x, k=factor * gain: -x @ k.T) for factor in (1, 0.8, 1.25)]
    assert costs[0] == min(costs)
    assert np.abs(gain) @ regulator.START_RANGE < regulator.MAX_ACCELERATION


def test_stro_comes_within_5_percent_of_the_riccati_optimum():
    model = STRO("MlpPolicy", "envs.regulator:Regulator-v0", n_envs=8, seed=0).learn(150_000)
    gain = regulator.riccati_gain()
    optimum = mean_cost("Regulator-v0", lambda x: -x @ gain.T)
    assert 0.99 < mean_cost("Regulator-v0", lambda x: model.predict(x, deterministic=True)[0]) / optimum < 1.05


@pytest.mark.parametrize("lead_time", [2, 5])
def test_an_order_arrives_after_the_lead_time(lead_time):
    env = inventory.Inventory(lead_time, mean_demand=1e-9, holding_cost=3.0)
    env.reset(seed=0)
    for _ in range(lead_time):
        stock = env.step(0)[0]["on_shelf"][0]
    days = [env.step(int(day == 0)) for day in range(lead_time + 1)]
    assert [day[0]["on_shelf"][0] - stock for day in days] == [0] * (lead_time - 1) + [1, 1]
    assert days[-1][1] == -3 * (stock + 1)


def test_an_empty_shop_pays_for_all_demand():
    env = inventory.Inventory()
    env.reset(seed=0)
    assert np.mean([env.step(0)[1] for _ in range(3000)][100:]) == pytest.approx(-4 * 5, rel=0.03)


def test_base_stock_orders_up_to_its_level():
    batch = {"on_shelf": np.array([[3], [30], [0]]), "on_order": np.array([[5, 10], [0, 0], [0, 1]])}
    assert inventory.base_stock(batch, 25, largest_order=10).tolist() == [7, 0, 10]
