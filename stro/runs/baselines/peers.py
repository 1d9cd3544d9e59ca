"""Which library class stands for a baseline on a task, if any does. This module loads without torch."""

from gymnasium import spaces

from stro.errors import InputError
from stro.settings.baselines import BaselineSettings, PpoSettings, SacSettings
from stro.simulation.spaces import MixedBox


class NoPeer(InputError):
    """Neither SB3 nor sb3-contrib has the algorithm in a form that the task needs."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. Use --algo stro.")
        self.reason = reason


def class_name(algo: str, masked: bool, memory: bool) -> str:
    return "MaskablePPO" if masked else "RecurrentPPO" if memory else algo.upper()


def require_peer(settings: BaselineSettings, actions: spaces.Space, masked: bool) -> None:
    """`actions` is the policy's space, after conversion."""
    wanted = {
        "action masks": masked,
        "memory": settings.memory == "lstm",
        "mixed actions": isinstance(actions, MixedBox),
    }
    needs = [need for need, holds in wanted.items() if holds]
    if isinstance(settings, PpoSettings):
        if masked and len(needs) > 1:
            raise NoPeer(f"No PPO in SB3 or sb3-contrib combines action masks with {' and '.join(needs[1:])}")
    elif needs:
        name = "SB3's SAC" if isinstance(settings, SacSettings) else "sb3-contrib's TRPO"
        raise NoPeer(f"{name} does not support {' or '.join(needs)}")
    elif isinstance(settings, SacSettings) and not isinstance(actions, spaces.Box):
        raise NoPeer("SB3's SAC does not support discrete actions")
