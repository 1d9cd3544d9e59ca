"""Make one actor-critic policy act as another does, whether each is stro's or SB3's."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from stro.agent.policies.layers import EPSILON
from stro.errors import InputError
from stro.simulation.normalizations import Normalization

CRITIC = ("mlp_extractor.value_net.", "value_net.", "lstm_critic.", "critic.", "vf_features_extractor.")
UNITS = ("normalizer.", "action_scale.")

Statistics = dict[str, RunningMeanStd]


def statistics_of(policy: Any, outside: list[Normalization]) -> Statistics:
    """By the observation's key, the one standardisation that does what those `outside` and the policy's own do."""
    if blocker := next((step.behind for step in outside if step.behind), None):
        raise InputError(f"The policy's observations were normalised and then passed through {blocker}.")
    stages = [(key, m.mean, m.var + step.epsilon, m.count) for step in outside for key, m in step.pooled().items()]
    for key, own in policy.normalizer.by_key().items() if hasattr(policy, "normalizer") else ():
        mean, variance, count = (buffer.double().cpu().numpy() for buffer in own.buffers())
        stages.append((key, mean, variance + EPSILON, count))
    totals: Statistics = {}
    for key, mean, variance, count in stages:
        total = totals.setdefault(key, RunningMeanStd(shape=np.shape(mean)))
        total.mean, total.var, total.count = total.mean + np.sqrt(total.var) * mean, total.var * variance, float(count)
    for total in totals.values():
        total.var = np.maximum(total.var - EPSILON, 0)
    return totals


@torch.no_grad()
def put_statistics(statistics: Statistics, policy: Any, wrapper: VecNormalize | None = None) -> None:
    """Into `wrapper`, for a policy of SB3's, and otherwise into the policy."""
    places: Any = policy.normalizer.by_key() if hasattr(policy, "normalizer") else {}
    if wrapper and wrapper.norm_obs:
        places = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {"": wrapper.obs_rms}
    have, need = ({key: tuple(part.mean.shape) for key, part in parts.items()} for parts in (statistics, places))
    if have != need:
        raise InputError(
            f"The observation statistics have the shapes {have}, by key, and the policy needs {need}. They must "
            "cover each Box that is no image, just as the policy sees it."
        )
    for key, place in places.items():
        source = statistics[key]
        if isinstance(place, RunningMeanStd):
            place.mean, place.var, place.count = source.mean.copy(), source.var.copy(), source.count
        else:
            for buffer, value in zip(place.buffers(), (source.mean, source.var, source.count), strict=True):
                buffer.copy_(torch.as_tensor(value))


def _part(policy: Any, critic: bool) -> dict[str, torch.Tensor]:
    weights = policy.state_dict()
    return {name: weights[name] for name in weights if name.startswith(CRITIC) == critic and not name.startswith(UNITS)}


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def _action_units(policy: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if hasattr(policy, "action_scale"):
        return policy.action_scale.shift.cpu(), policy.action_scale.scale.cpu()
    return torch.zeros(1), torch.ones(1)


def copy_actor(source: Any, target: Any) -> None:
    """The last layer is rescaled, since stro's policies count actions in half ranges, and SB3's do not."""
    weights = {name: tensor.cpu() for name, tensor in _part(source, critic=False).items()}
    have, need = _shapes(weights), _shapes(_part(target, critic=False))
    if name := next((name for name in have | need if have.get(name) != need.get(name)), None):
        raise InputError(
            f"The policy to start from has {have.get(name, 'nothing')} at {name}, where the new one has "
            f"{need.get(name, 'nothing')}. No setting makes that network, so go on from it in Python."
        )
    (shift, scale), (new_shift, new_scale) = _action_units(source), _action_units(target)
    weights["action_net.weight"] = weights["action_net.weight"] * (scale / new_scale)[:, None]
    weights["action_net.bias"] = weights["action_net.bias"] * (scale / new_scale) + (shift - new_shift) / new_scale
    target.load_state_dict(weights, strict=False)


def copy_critic(source: Any, target: Any, unit: float = 1.0) -> None:
    """If the two have the same layers. The source's value of 1 stands for a return of `unit`."""
    weights = _part(source, critic=True)
    relus = [[type(layer) is torch.nn.ReLU for layer in policy.mlp_extractor.value_net] for policy in (source, target)]
    if relus[0] == relus[1] and _shapes(weights) == _shapes(_part(target, critic=True)):
        scaled = {name: tensor * unit for name, tensor in weights.items() if name.startswith("value_net.")}
        target.load_state_dict(weights | scaled, strict=False)
