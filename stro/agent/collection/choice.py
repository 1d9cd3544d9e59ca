"""Which loop plays a rollout."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.collection.collector import STOCK_BUFFERS, Collector
from stro.agent.collection.lean import CallbackLocals, LeanCollector
from stro.agent.collection.recurrent import RecurrentCollector
from stro.agent.policies.bridge import Bridge
from stro.agent.policies.recurrent import RecurrentBridge
from stro.agent.policies.shortcuts import OwnBridge
from stro.errors import InputError


def collector_for(
    model: Any, bridge: Bridge, settle: Callable[[], None], env: VecEnv, buffer: RolloutBuffer, callback: BaseCallback
) -> Collector:
    """SB3's loop runs the user's policy or buffer as PPO would, but knows nothing of masks or memory."""
    arguments, masks = (model, bridge, model.settings, env, buffer, callback), model.mask_reader
    recurrent, stock = isinstance(bridge, RecurrentBridge), type(buffer) in STOCK_BUFFERS
    if isinstance(bridge, OwnBridge) and stock:
        return LeanCollector(masks, settle, *arguments)
    settle()
    if masks or recurrent:
        if not stock:
            raise InputError("With masks or memory, STRO fills its own buffer. Leave rollout_buffer_class out.")
        return (RecurrentCollector if recurrent else LeanCollector)(masks, settle, *arguments)
    if isinstance(callback.locals, CallbackLocals):
        callback.locals.lazy = {}
    return Collector(*arguments)
