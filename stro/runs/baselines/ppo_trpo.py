"""PPO in its three forms and TRPO, on STRO's environments and networks."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticCnnPolicy, BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.policies.layers import SmallCnn, small_cnns, take_backgrounds
from stro.agent.policies.networks import (
    LOG_STD,
    LOG_STD_SDE,
    POLICIES,
    TakesMixedActions,
    action_frame,
    policy_arguments,
    policy_name,
)
from stro.agent.resources import prefers_bfloat16
from stro.settings.baselines import BaselineSettings, PpoSettings
from stro.settings.schemas import Settings
from stro.simulation.spaces import MixedBox, has_images
from stro.trust_region.network import each

# What the constructors take under the same name, besides each algorithm's own settings.
SHARED_ARGUMENTS = {"n_steps", "gamma", "gae_lambda", "use_sde", "sde_sample_freq"}


class _ReadsBytes(BasePolicy):
    def extract_features(self, obs: Any, features_extractor: Any) -> torch.Tensor:
        # `take_backgrounds` needs the plain pass of a blank network.
        if type(features_extractor) is SmallCnn and prefers_bfloat16(obs.device) and not features_extractor.is_blank:
            return features_extractor.forward_bytes(obs)
        return super().extract_features(obs, features_extractor)


class QuickCnnPolicy(ActorCriticCnnPolicy, _ReadsBytes):  # type: ignore[misc]
    """SB3's policy with STRO's bfloat16 pass. It is for PPO: TRPO's conjugate gradients need float32."""

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class MixedLstmPolicy(TakesMixedActions, RecurrentActorCriticPolicy):
    """sb3-contrib's recurrent policy with STRO's distribution for mixed actions."""


def _matched_policy(settings: Settings, name: str, action_space: spaces.Space) -> dict[str, Any]:
    """The network and initial noise that STRO has with the same settings."""
    arguments = {"features_extractor_class": POLICIES[name].default_extractor} | policy_arguments(settings, name)
    if arguments["features_extractor_class"] is SmallCnn:
        arguments.setdefault("net_arch", [])
    if isinstance(action_space, spaces.Box):
        offset = LOG_STD_SDE if settings.use_sde else LOG_STD
        arguments.setdefault("log_std_init", offset + float(np.log(action_frame(action_space)[1]).mean()))
    return arguments


def _ppo_form(settings: PpoSettings, name: str, mixed: bool, masked: bool) -> tuple[Any, Any]:
    """The algorithm and its policy."""
    if masked:
        return MaskablePPO, name
    if settings.memory == "lstm":
        return RecurrentPPO, MixedLstmPolicy if mixed else name.replace("Policy", "LstmPolicy")
    return PPO, TakesMixedActions if mixed else QuickCnnPolicy if name == "CnnPolicy" else name


def make_on_policy(settings: BaselineSettings, env: VecEnv, masked: bool, **run: Any) -> OnPolicyAlgorithm:
    """`run` holds the seed and the device."""
    images = has_images(env.observation_space)
    name = policy_name(env.observation_space, images)
    policy_kwargs = _matched_policy(settings, name, env.action_space)
    arguments = settings.model_dump(exclude=set(BaselineSettings.model_fields) - SHARED_ARGUMENTS | {"lstm_size"})
    for key in {"learning_rate", "clip_range"} & set(arguments) if settings.linear_decay else ():
        arguments[key] = LinearSchedule(arguments[key], 0.0, 1.0)
    if isinstance(settings, PpoSettings):
        algorithm, policy = _ppo_form(settings, name, isinstance(env.action_space, MixedBox), masked)
        if algorithm is MaskablePPO:
            del arguments["use_sde"], arguments["sde_sample_freq"]
            policy_kwargs.pop("log_std_init", None)
        if algorithm is RecurrentPPO:
            policy_kwargs["lstm_hidden_size"] = settings.lstm_size
    else:
        algorithm, policy = TRPO, name
        # TRPO's critic leaves shared weights alone, which would make it a linear probe.
        policy_kwargs["share_features_extractor"] = not images
        if name == "MultiInputPolicy":
            arguments["sub_sampling_factor"] = 1  # TRPO cannot subsample a Dict
    return algorithm(policy, env, policy_kwargs=policy_kwargs, **run, **arguments)


class TakeBackgrounds(BaseCallback):
    """Centres a baseline's images on its first rollout, as STRO centres its own."""

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        if any(cnn.is_blank for cnn in small_cnns(model.policy)):
            frames = each(
                lambda x: torch.as_tensor(x).flatten(0, 1).to(model.device), model.rollout_buffer.observations
            )
            take_backgrounds(model.policy, frames)


class KeepMemory(BaseCallback):
    """A stop inside a rollout leaves RecurrentPPO's memory a step behind the environments. This moves it on."""

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        model: Any = self.model
        model._last_lstm_states = self.locals.get("lstm_states", model._last_lstm_states)
