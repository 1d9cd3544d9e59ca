"""What a checkpoint holds of a baseline, besides what it holds of every algorithm."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import SAC
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_wrapper
from torch.optim import Optimizer

from stro.simulation.masked import MaskedVecEnv

REPLAY_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def _statistics(normalizer: VecNormalize) -> list[RunningMeanStd]:
    observations = normalizer.obs_rms if normalizer.norm_obs else {}
    return [normalizer.ret_rms, *(observations.values() if isinstance(observations, dict) else [observations])]


def _optimizers(model: Any) -> dict[str, Optimizer]:
    if not isinstance(model, SAC):
        return {"optimizer": model.policy.optimizer}
    found = {"actor": model.actor.optimizer, "critic": model.critic.optimizer, "entropy": model.ent_coef_optimizer}
    return {f"{name}_optimizer": optimizer for name, optimizer in found.items() if optimizer}


def _replay_arrays(buffer: Any) -> Iterator[np.ndarray]:
    for array in (getattr(buffer, name) for name in REPLAY_ARRAYS):
        yield from array.values() if isinstance(array, dict) else [array]


def _sac_state(model: Any) -> dict[str, Any]:
    buffer = model.replay_buffer
    return {
        "replay": [array[: buffer.size()] for array in _replay_arrays(buffer)],
        "position": buffer.pos,
        "full": buffer.full,
        "log_ent_coef": model.log_ent_coef,
        "last_raw_observations": model._last_original_obs,
        "action_generator": model.action_space.np_random.bit_generator.state,  # of the first, random actions
    }


def _restore_sac(model: Any, state: dict[str, Any]) -> None:
    buffer = model.replay_buffer
    for array, saved in zip(_replay_arrays(buffer), state["replay"], strict=True):
        array[: len(saved)] = saved
    buffer.pos, buffer.full = state["position"], state["full"]
    if model.log_ent_coef is not None:
        model.log_ent_coef.data.copy_(state["log_ent_coef"])
    model._last_original_obs = state["last_raw_observations"]
    model.action_space.np_random.bit_generator.state = state["action_generator"]


def baseline_state(model: Any) -> dict[str, Any]:
    state: dict[str, Any] = {name: optimizer.state_dict() for name, optimizer in _optimizers(model).items()}
    if normalizer := model.get_vec_normalize_env():
        state |= {"statistics": [vars(each) for each in _statistics(normalizer)], "returns": normalizer.returns}
    if isinstance(masked := unwrap_vec_wrapper(model.env, MaskedVecEnv), MaskedVecEnv):
        state["masks"] = masked.allowed
    if isinstance(model, RecurrentPPO):
        state["memory"] = model._last_lstm_states
    if isinstance(model, SAC):
        state["sac"] = _sac_state(model)
    return state


def restore_baseline_state(model: Any, state: dict[str, Any]) -> None:
    for name, optimizer in _optimizers(model).items():
        optimizer.load_state_dict(state[name])
    if normalizer := model.get_vec_normalize_env():
        normalizer.returns = state["returns"]
        for statistic, saved in zip(_statistics(normalizer), state["statistics"], strict=True):
            statistic.mean, statistic.var, statistic.count = saved["mean"], saved["var"], saved["count"]
    if isinstance(masked := unwrap_vec_wrapper(model.env, MaskedVecEnv), MaskedVecEnv):
        masked.allowed = state["masks"]
    if isinstance(model, RecurrentPPO):
        model._last_lstm_states = RNNStates(*state["memory"])  # type: ignore[assignment]
    if isinstance(model, SAC):
        _restore_sac(model, state["sac"])
