"""Everything that a model between two rollouts needs to carry on exactly, for any of the algorithms."""

from collections import deque
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from stro.agent.algorithm import STRO
from stro.agent.storage.baseline_state import baseline_state, restore_baseline_state
from stro.generators import random_state, set_random_state
from stro.simulation.checks import CheckedVecEnv


def training_state(model: BaseAlgorithm) -> dict[str, Any]:
    """For STRO, call this while the accepted policy is in place. Tensors are not copied."""
    env: Any = model.env
    state = {
        "policy": dict(model.policy.state_dict()),
        "steps": model.num_timesteps,
        "updates": model._n_updates,
        "recent_episodes": list(model.ep_info_buffer or ()),
        "recent_successes": list(model.ep_success_buffer or ()),
        "last_observations": model._last_obs,
        "last_starts": model._last_episode_starts,
        "envs": env.unwrapped.state(),
        "random": random_state(),
    }
    if isinstance(model, STRO):
        learner = model.learner(model._last_obs).state_dict()
        return state | {"learner": learner, "generator": model.rng.bit_generator.state, "carried": model.carried}
    return state | baseline_state(model)


def restore_training_state(model: BaseAlgorithm, state: dict[str, Any]) -> bool:
    """Returns whether the episodes under way could be restored too. If not, `learn` begins new ones."""
    env: Any = model.env
    model.policy.load_state_dict(state["policy"])
    model.num_timesteps, model._n_updates = state["steps"], state["updates"]
    model.ep_info_buffer = deque(state["recent_episodes"], maxlen=model._stats_window_size)
    model.ep_success_buffer = deque(state.get("recent_successes", ()), maxlen=model._stats_window_size)
    if isinstance(model, STRO):
        model.learner(state["last_observations"]).load_state_dict(state["learner"])
        model.rng.bit_generator.state, model.carried = state["generator"], state.get("carried", {})
    else:
        restore_baseline_state(model, state)
    if isinstance(checker := unwrap_vec_wrapper(env, CheckedVecEnv), CheckedVecEnv):
        checker.steps = model.num_timesteps

    if restored := env.unwrapped.restore(state["envs"]):
        model._last_obs, model._last_episode_starts = state["last_observations"], state["last_starts"]
    else:
        env.seed(int(np.random.SeedSequence([model.seed or 0, model.num_timesteps]).generate_state(1)[0]))
    set_random_state(state["random"])
    return restored
