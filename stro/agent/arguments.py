"""The model's settings as attributes, and the arguments of PPO's that mean nothing here."""

import warnings
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.utils import FloatSchedule

from stro.settings.schemas import PPO_COUNTERPARTS

PPO_DEFAULTS: dict[str, Any] = {
    "learning_rate": 3e-4,
    "batch_size": 64,
    "n_epochs": 10,
    "clip_range": 0.2,
    "clip_range_vf": None,
    "normalize_advantage": True,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "target_kl": None,
}


def warn_of_ppo_arguments(arguments: Mapping[str, Any], stacklevel: int) -> None:
    # Advantages are always normalised, so asking for that changes nothing.
    idle = [name for name, value in arguments.items() if value is not None and value is not True]
    if idle:
        advice = "".join(f"\n  {name}: its counterpart is {PPO_COUNTERPARTS[name]}." for name in idle)
        warnings.warn(f"STRO ignores these arguments of PPO's:{advice}", stacklevel=stacklevel + 1)


def ppo_attributes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What PPO would hold, for programs that read it back."""
    values = PPO_DEFAULTS | {name: value for name, value in arguments.items() if value is not None}
    return values | {name: FloatSchedule(values[name]) for name in ("clip_range", "clip_range_vf") if values[name]}


class Setting:
    """Assigning to it checks the value as the constructor would. Reading finds the model's own attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: Any, value: Any) -> None:
        if self.name not in PPO_DEFAULTS:
            model.configure(**{self.name: value})
            return
        if vars(model).get(self.name, value) != value:
            warn_of_ppo_arguments({self.name: value}, stacklevel=2)
        vars(model)[self.name] = value
