"""The environments of one process, when several processes hold them."""

import io
import pickle
from collections.abc import Callable
from typing import Any, Self

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from stro.simulation.backends.gymnasium import EnvGroup
from stro.simulation.backends.protocol import Info


class _StatePickler(cloudpickle.Pickler):
    """Gymnasium's EzPickle keeps only a constructor's arguments. This keeps the state that the object is in."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, EzPickle):
            return object.__new__, (type(item),), vars(item), None, None, _set_state
        return super().reducer_override(item)


def _set_state(item: Any, state: dict[str, Any]) -> None:
    vars(item).update(state)


class Share(EnvGroup):
    @classmethod
    def of(cls, make: Callable[[], gym.Env], n_envs: int) -> Self:
        return cls([make() for _ in range(n_envs)])

    def latest_reset_infos(self) -> list[Info]:
        return self.reset_infos

    def pickled(self) -> bytes:
        with io.BytesIO() as file:
            _StatePickler(file, pickle.HIGHEST_PROTOCOL).dump(self)
            return file.getvalue()

    def disown(self) -> None:
        """The environments live on in their pickles, so closing these must not end what they share, such as files."""
        self.envs = []
