"""The user's SB3 callbacks in a run."""

from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from stro.errors import InputError
from stro.runs.class_lists import with_arguments
from stro.runs.config import RunConfig
from stro.simulation.importing import load_class

if TYPE_CHECKING:
    from stro.runs.folder import RunFolder

Callbacks = BaseCallback | Iterable[BaseCallback] | None


class RunCallback(BaseCallback):
    """A callback that is told the run's `config` and `folder` before training starts."""

    config: RunConfig
    folder: "RunFolder"

    def _on_step(self) -> bool:
        return True


class UserCallbacks(CallbackList):
    def _on_step(self) -> bool:
        if not (go_on := super()._on_step()):
            # SB3 would leave these a step behind the environments, and the last checkpoint with them.
            self.model._last_obs, self.model._last_episode_starts = self.locals["new_obs"], self.locals["dones"]
        return go_on


def user_callbacks(config: RunConfig, folder: "RunFolder", given: Callbacks) -> list[BaseCallback]:
    """Those of the config, then those `given`, as a list of one callback or of none."""
    callbacks: list[Any] = []
    for name, arguments in with_arguments(config.options.callbacks):
        kind = load_class(name, BaseCallback, arguments)
        try:
            callbacks.append(kind(**deepcopy(arguments)))
        except Exception as error:
            raise InputError(f"Cannot make the callback {name}: {error}") from error
    callbacks += list(given) if isinstance(given, Iterable) else [given] * (given is not None)
    for callback in callbacks:
        if not isinstance(callback, BaseCallback):
            raise InputError(f"callbacks takes instances of SB3's BaseCallback, not {callback!r}.")
        if isinstance(callback, RunCallback):
            callback.config, callback.folder = config, folder
    return [UserCallbacks(callbacks)] if callbacks else []
