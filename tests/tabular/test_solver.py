from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from stro import solve_tabular
from stro.tabular import evaluation
from stro.tabular.solver import solve_subproblem

seeds = st.integers(0, 2**32 - 1)


def random_mdp(seed, full_start=True):
    """From nearly deterministic to well mixed; half have whole-number rewards, and so ties."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(1, 9), rng.integers(2, 5)
    P = rng.dirichlet(np.full(states, rng.choice([0.01, 0.2, 2])), (states, actions))
    R = rng.normal(size=(states, actions)).round(rng.choice([0, 9]))
    start = 0.5 * rng.dirichlet(np.ones(states)) + 0.5 / states if full_start else np.eye(states)[0]
    return P, R, start, rng.choice([0.0, 0.3, 0.9, 0.99])


def evaluate(P, R, start, gamma, policy):
    """The return, advantages and visitation, by dense algebra."""
    inverse = np.linalg.inv(np.eye(len(R)) - gamma * np.einsum("sa,sat->st", policy, P))
    values = inverse @ (policy * R).sum(1)
    return start @ values, R + gamma * P @ values - values[:, None], start @ inverse


def value_iteration(P, R, gamma):
    values = np.zeros(len(R))
    for _ in range(int(30 / (1 - gamma))):
        values = (R + gamma * (P @ values).reshape(R.shape)).max(1)
    return values


def random_step(seed):
    mdp = random_mdp(seed)
    rng = np.random.default_rng([seed, 1])
    policy = rng.dirichlet(np.full(mdp[1].shape[1], rng.choice([0.1, 1])), len(mdp[1]))
    radius = 10 ** rng.uniform(-5, 0.3) / (1 - mdp[3])
    _, advantages, visitation = evaluate(*mdp, policy)
    trial, _ = solve_subproblem(policy, advantages.max(1, keepdims=True) - advantages, visitation, radius)
    return mdp, policy, radius, trial


@given(seeds)
@settings(max_examples=60)
def test_subproblem_matches_a_linear_programme(seed):
    mdp, policy, radius, trial = random_step(seed)
    _, advantages, visitation = evaluate(*mdp, policy)
    # The variables are the probability added to, then taken from, each action.
    gain = (visitation[:, None] * advantages).ravel()
    sums = np.kron(np.eye(len(policy)), np.ones(policy.shape[1]))
    best = linprog(
        np.r_[-gain, gain],
        A_ub=[np.tile(visitation @ sums / 2, 2)],
        b_ub=[radius],
        A_eq=np.c_[sums, -sums],
        b_eq=np.zeros(len(policy)),
        bounds=[(0, None)] * policy.size + [(0, p) for p in policy.ravel()],
        options={"primal_feasibility_tolerance": 1e-10},
    )
    assert gain @ (trial - policy).ravel() == pytest.approx(-best.fun, rel=1e-6, abs=1e-8)
    assert visitation @ abs(trial - policy).sum(1) / 2 <= radius + 1e-12
    assert trial.min() >= 0
    np.testing.assert_allclose(trial.sum(1), 1)


@given(seeds)
@settings(max_examples=300)
def test_both_lower_bounds_hold(seed):
    mdp, policy, radius, trial = random_step(seed)
    start, gamma = mdp[2:]
    before, advantages, visitation = evaluate(*mdp, policy)
    best = visitation @ advantages.max(1)
    predicted = visitation @ ((trial - policy) * advantages).sum(1)
    assert predicted >= min(1, (1 - gamma) * radius) * best - 1e-10
    if predicted > 1e-8:
        factor = 4 * abs(advantages).max() * gamma / (start.min() ** 2 * (1 - gamma) ** 2 * best)
        bound = min(1 - factor * radius**2, 1 - factor * radius / (1 - gamma))
        assert (evaluate(*mdp, trial)[0] - before) / predicted >= bound - 1e-6


@given(seeds, st.booleans())
@settings(max_examples=60)
def test_the_return_rises_to_the_optimum(seed, full_start):
    P, R, _, gamma = mdp = random_mdp(seed, full_start)
    result = solve_tabular(*mdp)
    assert result.converged
    assert result.error_bound < 1e-8
    assert (np.diff(result.objectives) >= -1e-11).all()
    assert result.objective == result.objectives[-1] == pytest.approx(evaluate(*mdp, result.policy)[0], abs=1e-9)
    np.testing.assert_allclose(result.values, value_iteration(P, R, gamma), atol=1e-8)
    if full_start:
        gains = [step.actual * step.accepted for step in result.steps]
        np.testing.assert_allclose(np.diff(result.objectives), gains, atol=1e-9)


def test_a_step_that_promises_far_too_much_is_rejected():
    # The surrogate counts the penalty saved once per visit to state 0, but leaving it ends the visits.
    P = np.zeros((2, 201, 2))
    P[0, :, 0] = P[1, :, 1] = 1
    P[0, 0] = [0, 1]
    R = np.zeros((2, 201))
    R[0, 1:] = -1
    result = solve_tabular(P, R, [1, 0], 0.9999)
    rejected = [i for i, step in enumerate(result.steps) if not step.accepted]
    assert rejected
    assert all(result.objectives[i + 1] == result.objectives[i] for i in rejected)
    assert all(result.steps[i + 1].radius < result.steps[i].radius for i in rejected)
    assert result.objective == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("scale", [0.0, 1e-200, 1e200])
def test_the_scale_of_rewards_does_not_matter(scale):
    P, R, start, _ = random_mdp(4)
    assert solve_tabular(P, scale * R, start).objective == pytest.approx(
        scale * solve_tabular(P, R, start).objective, abs=0, rel=1e-9
    )


def test_a_huge_penalty_does_not_hide_small_differences():
    P, R, start, _ = random_mdp(4)
    R[:, 0] = -1e12
    np.testing.assert_allclose(solve_tabular(P, R, start, 0.9).values, value_iteration(P, R, 0.9), atol=1e-8)


def test_the_iteration_limit_does_not_look_like_success():
    P, R, start, _ = random_mdp(4)
    with pytest.warns(RuntimeWarning, match="max_iterations"):
        result = solve_tabular(P, R, start, 0.9, max_iterations=2)
    assert not result.converged
    assert len(result.objectives) == 2
    assert 0 < (value_iteration(P, R, 0.9) - result.values).max() <= result.error_bound


@pytest.mark.parametrize(
    "form",
    [
        sparse.coo_array,
        lambda P: sparse.csr_matrix(P.reshape(-1, len(P))),
        lambda P: [sparse.csr_array(matrix) for matrix in P.swapaxes(0, 1)],
        lambda P: P.astype(np.float32),
        np.ndarray.tolist,
    ],
)
def test_every_form_of_transitions_gives_one_answer(form):
    P, R, start, _ = random_mdp(4)
    np.testing.assert_allclose(solve_tabular(form(P), R, start, 0.9).values, value_iteration(P, R, 0.9), atol=1e-6)


def test_the_callers_matrix_is_left_alone():
    P = sparse.csr_array([[0.999999]])
    solve_tabular(P, [[1.0]], [1.0])
    assert P[0, 0] == 0.999999


@pytest.mark.parametrize(("reach", "factorised"), [(2000, False), (2, True)])
def test_large_problems_pick_the_solver_that_suits_them(reach, factorised, monkeypatch):
    rng, states, calls, splu = np.random.default_rng(0), 2000, [], evaluation.splu
    monkeypatch.setattr(evaluation, "splu", lambda matrix: calls.append(1) or splu(matrix))
    rows = np.repeat(np.arange(2 * states), 3)
    columns = (rows // 2 + rng.integers(0, reach, len(rows))) % states
    P, R = sparse.csr_array((np.full(len(rows), 1 / 3), (rows, columns))), rng.normal(size=(states, 2))
    result = solve_tabular(P, R, np.eye(1, states)[0], 0.99)
    np.testing.assert_allclose(result.values, value_iteration(P, R, 0.99), atol=1e-7)
    assert bool(calls) == factorised


def test_a_slowly_mixing_graph_with_shortcuts_is_not_factorised(monkeypatch):
    monkeypatch.setattr(evaluation, "splu", lambda _: pytest.fail("an LU would fill in"))
    rng, states = np.random.default_rng(0), 6000
    shortcuts = sparse.eye_array(states, format="csr")[rng.permutation(states)]
    P = 0.95 * (sparse.eye_array(states, k=1) + sparse.eye_array(states, k=1 - states)) + 0.05 * shortcuts
    R = rng.normal(size=(states, 1))
    values = solve_tabular(P, R, np.eye(1, states)[0], 0.999).values
    np.testing.assert_allclose(values, R[:, 0] + 0.999 * (P @ values), atol=1e-9)


def test_cliff_walking_takes_the_thirteen_step_path():
    assert solve_tabular(gym.make("CliffWalking-v1"), gamma=0.9).objective == pytest.approx(-(1 - 0.9**13) / 0.1)


@pytest.mark.parametrize(("name", "episodes"), [("FrozenLake-v1", 1500), ("Taxi-v4", 200)])
def test_the_objective_is_what_the_policy_earns_in_the_environment(name, episodes):
    env = gym.make(name).unwrapped
    result, returns = solve_tabular(env, gamma=0.95), []
    env.reset(seed=0)
    for _ in range(episodes):
        state, rewards, ended = env.reset()[0], [], False
        while not ended:
            state, reward, ended, *_ = env.step(result.policy[state].argmax())
            rewards.append(reward)
        returns.append(np.polyval(rewards[::-1], 0.95))
    assert result.objective == pytest.approx(np.mean(returns), abs=4 * np.std(returns) / episodes**0.5)


def test_nothing_is_earned_after_a_terminal_transition():
    env = SimpleNamespace(P={0: {0: [(0.5, 0, 1.0, True), (0.25, 0, 1.0, False), (0.25, 0, 1.0, False)]}})
    assert solve_tabular(env, start=[1.0], gamma=0.9).objective == pytest.approx(1 / (1 - 0.45))


def spoiled(index, value):
    P = np.full((3, 2, 3), 1 / 3)
    P[index] = value
    return P


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": np.full((2, 3, 3), 1 / 3)}, r"shape \(3, 2, 3\).*not \(2, 3, 3\)"),
        ({"P": sparse.eye_array(3)}, r"\(6, 3\)"),
        ({"P": [sparse.eye_array(3)]}, "per action"),
        ({"P": [[1.0], [0.5, 0.5]]}, "P must be a rectangular"),
        ({"P": spoiled((2, 1, 0), 0.5)}, r"P\[2, 1\] sums to 1.16"),
        ({"P": spoiled((1, 0), 0)}, "terminal state"),
        ({"P": spoiled((1, 1), [1.5, -0.5, 0])}, r"P\[1, 1, 1\] is -0.5"),
        ({"P": spoiled((0, 1, 2), np.nan)}, r"P\[0, 1, 2\] is nan"),
        ({"R": np.zeros(3)}, "R must have shape"),
        ({"R": [[0, 0], [0, -np.inf], [0, 0]]}, r"R\[1, 1\] is -inf"),
        ({"start": 0}, "one probability per state"),
        ({"start": [1, 1, 0]}, "start sums to 2"),
        ({"start": [2, -1, 0]}, r"start\[1\]"),
        ({"start": None}, "pass P, R and start"),
        ({"gamma": 1.0}, "gamma"),
        ({"gamma": np.nan}, "gamma"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        solve_tabular(**{"P": np.full((3, 2, 3), 1 / 3), "R": np.zeros((3, 2)), "start": [1, 0, 0]} | change)


def test_environments_that_cannot_be_solved_are_refused():
    with pytest.raises(ValueError, match="no transition table"):
        solve_tabular(gym.make("Blackjack-v1"))
    with pytest.raises(ValueError, match="fickle"):
        solve_tabular(gym.make("Taxi-v4", fickle_passenger=True))
    with pytest.raises(ValueError, match="gamma="):
        solve_tabular(gym.make("FrozenLake-v1"), 0.9)
