"""SB3's PPO and sb3-contrib's TRPO, on STRO's environments and networks."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticCnnPolicy, BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from stro.agent.algorithm import STRO
from stro.agent.policies.layers import SmallCnn, small_cnns, take_backgrounds
from stro.agent.policies.networks import LOG_STD, LOG_STD_SDE, POLICIES, action_frame, policy_arguments, policy_name
from stro.agent.resources import checked_device, faster_device, prefers_bfloat16, threads
from stro.settings.baselines import BaselineSettings, PpoSettings
from stro.settings.schemas import Settings
from stro.simulation.adapted import adapt
from stro.simulation.checks import CheckedVecEnv
from stro.simulation.spaces import has_images, is_image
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


def _normalized(env: VecEnv, gamma: float) -> VecNormalize:
    def is_vector(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and not is_image(space)

    if isinstance(space := env.observation_space, spaces.Dict):
        keys = [key for key, part in space.items() if is_vector(part)]
        return VecNormalize(env, norm_obs=bool(keys), norm_obs_keys=keys or None, gamma=gamma)
    return VecNormalize(env, norm_obs=is_vector(space), gamma=gamma)


def _matched_policy(settings: Settings, name: str, action_space: spaces.Space) -> dict[str, Any]:
    """The network and initial noise that STRO has with the same settings."""
    arguments = {"features_extractor_class": POLICIES[name].default_extractor} | policy_arguments(settings, name)
    if arguments["features_extractor_class"] is SmallCnn:
        arguments.setdefault("net_arch", [])
    if isinstance(action_space, spaces.Box):
        offset = LOG_STD_SDE if settings.use_sde else LOG_STD
        arguments.setdefault("log_std_init", offset + float(np.log(action_frame(action_space)[1]).mean()))
    return arguments


def make_baseline(settings: BaselineSettings, raw_env: VecEnv, seed: int, device: str) -> OnPolicyAlgorithm:
    from sb3_contrib import TRPO

    env: VecEnv = CheckedVecEnv(adapt(raw_env))
    env = _normalized(env, settings.gamma) if settings.normalize else env
    images = has_images(env.observation_space)
    name = policy_name(env.observation_space, images)
    policy_kwargs = _matched_policy(settings, name, env.action_space)
    arguments = settings.model_dump(exclude=set(BaselineSettings.model_fields) - SHARED_ARGUMENTS)
    for key in {"learning_rate", "clip_range"} & set(arguments) if settings.linear_decay else ():
        arguments[key] = LinearSchedule(arguments[key], 0.0, 1.0)
    if not isinstance(settings, PpoSettings):
        # TRPO's critic leaves shared weights alone, which would make it a linear probe.
        policy_kwargs["share_features_extractor"] = not images
        if name == "MultiInputPolicy":
            arguments["sub_sampling_factor"] = 1  # TRPO cannot subsample a Dict
    chosen = faster_device(env.observation_space, weights=0) if device == "auto" else checked_device(device)
    with threads(1):
        algorithm: Any = PPO if isinstance(settings, PpoSettings) else TRPO
        policy = QuickCnnPolicy if algorithm is PPO and name == "CnnPolicy" else name
        return algorithm(policy, env, policy_kwargs=policy_kwargs, seed=seed, device=chosen, **arguments)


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


class PortableCopy:
    """A baseline's policy as a STRO model, with VecNormalize's statistics inside. So every run has one model format."""

    def __init__(self, baseline: OnPolicyAlgorithm, raw_env: VecEnv, settings: BaselineSettings) -> None:
        self.baseline = baseline
        name = policy_name(baseline.observation_space, has_images(baseline.observation_space))
        shared = settings.model_dump(include=set(Settings.model_fields))
        shared["n_steps"] = 2  # it never collects, so its buffer need not be large
        self._model = STRO(
            name,
            raw_env,
            preset="general",
            policy_kwargs=baseline.policy_kwargs | {"relu_critic": False},
            normalize=settings.normalize,
            device="cpu",
            **shared,
        )
        self._model.adopt(self._model.settings.model_copy(update={"n_steps": settings.n_steps}), self._model.mu)
        self._model.chosen, self._model.seed = set(), baseline.seed

    @torch.no_grad()
    def current(self) -> STRO:
        policy: Any = self._model.policy
        policy.load_state_dict(self.baseline.policy.state_dict(), strict=False)
        if hasattr(policy, "action_scale"):
            policy.action_scale.shift.zero_()
            policy.action_scale.scale.fill_(1)
        if normalizer := self.baseline.get_vec_normalize_env():
            for part in policy.value_net.parameters():
                part *= float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
            for key, moments in policy.normalizer.by_key().items():
                source: Any = normalizer.obs_rms[key] if isinstance(normalizer.obs_rms, dict) else normalizer.obs_rms
                for buffer, value in zip(moments.buffers(), (source.mean, source.var, source.count), strict=True):
                    buffer.copy_(torch.as_tensor(value))
        self._model.num_timesteps = self.baseline.num_timesteps
        return self._model
