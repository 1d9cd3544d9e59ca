"""A baseline's policy as a STRO model, with VecNormalize's statistics inside. So every run has one model format."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from stro.agent.algorithm import STRO
from stro.agent.policies.networks import policy_name
from stro.agent.policies.squashed import SquashedPolicy
from stro.runs.baselines.environments import standardised_keys
from stro.settings.baselines import BaselineSettings
from stro.settings.schemas import Settings
from stro.simulation.spaces import SpaceAdapter, has_images

SAC_LAYERS = {"latent_pi": "mlp_extractor.policy_net", "mu": "action_net", "log_std": "log_std_net"}


def _policy(baseline: BaseAlgorithm) -> tuple[Any, dict[str, Any]]:
    """The class, and the arguments that give it the baseline's network."""
    if not isinstance(baseline, SAC):
        return policy_name(baseline.observation_space, has_images(baseline.observation_space)), baseline.policy_kwargs
    return SquashedPolicy, {
        "features_extractor_class": type(baseline.actor.features_extractor),
        "net_arch": {"pi": baseline.actor.net_arch, "vf": []},
        "activation_fn": baseline.actor.activation_fn,
    }


def _weights(baseline: BaseAlgorithm) -> dict[str, Tensor]:
    """Under the names that the copy has for them."""
    if isinstance(baseline, SAC):
        named = ((name.partition("."), value) for name, value in baseline.actor.state_dict().items())
        return {f"{SAC_LAYERS.get(layer, layer)}.{rest}": value for (layer, _, rest), value in named}
    weights = baseline.policy.state_dict()
    if isinstance(baseline, MaskablePPO) and isinstance(baseline.action_space, spaces.MultiBinary):
        for name in ("action_net.weight", "action_net.bias"):  # it has a logit for each value of a bit
            weights[name] = weights[name][1::2] - weights[name][::2]
    return weights


class PortableCopy:
    def __init__(self, baseline: BaseAlgorithm, raw_env: VecEnv, settings: BaselineSettings) -> None:
        self.baseline = baseline
        kind, arguments = _policy(baseline)
        keys = standardised_keys(settings, SpaceAdapter(raw_env.observation_space, raw_env.action_space))
        shared = settings.model_dump(include=set(Settings.model_fields))
        shared["n_steps"] = 2  # it never collects, so its buffer need not be large
        self._model = STRO(
            kind,
            raw_env,
            preset="general",
            policy_kwargs=arguments | {"relu_critic": False} | ({"normalize": keys} if any(keys) else {}),
            normalize=bool(keys),
            device="cpu",
            **shared,
        )
        self._model.adopt(self._model.settings.model_copy(update={"n_steps": settings.n_steps}), self._model.mu)
        self._model.chosen, self._model.seed = set(), baseline.seed

    @torch.no_grad()
    def current(self) -> STRO:
        policy: Any = self._model.policy
        policy.value_net.weight.zero_()  # which it stays for SAC, whose critics value actions and not states
        policy.load_state_dict(_weights(self.baseline), strict=False)
        if hasattr(policy, "action_scale"):
            policy.action_scale.shift.zero_()
            policy.action_scale.scale.fill_(1)
        if normalizer := self.baseline.get_vec_normalize_env():
            for part in policy.value_net.parameters():
                part *= float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
            measured: Any = normalizer.obs_rms if normalizer.norm_obs else {}
            for key, source in measured.items() if isinstance(measured, dict) else [("", measured)]:
                buffers = policy.normalizer.by_key()[key].buffers()
                for buffer, value in zip(
                    buffers, (source.mean, source.var + normalizer.epsilon, source.count), strict=True
                ):
                    buffer.copy_(torch.as_tensor(value))
        self._model.num_timesteps = self.baseline.num_timesteps
        return self._model
