"""Every recent step, for the learned surrogate: a ring of rows on the CPU, laid out as `Replay`'s are."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stro.agent.collection.batch import Rollout
from stro.agent.storage.archive import Piece
from stro.agent.surrogates.replay import arranged
from stro.errors import InputError

MAX_BYTES = 2**30
PIECE_BYTES = 2**24  # a piece is copied whole as it is saved
FACTS = 3  # the reward, whether the row is a step, and whether the next row follows from it


class Returns(NamedTuple):
    """The return after some rows is `rewards` + `discounts`·(the value of the rows `later`)."""

    rewards: np.ndarray
    discounts: np.ndarray
    later: np.ndarray


class Transitions:
    """A row holds the observation, flat and raw, then the action, then the facts. Rows are numbered from the run's
    first, and never change, so a checkpoint writes only those that are new.
    """

    def __init__(self, space: spaces.Space, n_actions: int, size: int) -> None:
        parts = space.items() if isinstance(space, spaces.Dict) else [("", space)]
        self._shapes = {key: part.shape or () for key, part in parts}
        self._ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        width = self._ends[-1] + n_actions + FACTS
        # Pages of zeros take no memory until they are written.
        self._ring = np.zeros((min(size, MAX_BYTES // (4 * width)), width), np.float32)
        self.written = 0
        self._pieces: list[tuple[int, int, int]] = []  # first row, end and checksum of each that has been saved

    def __len__(self) -> int:
        return min(self.written, len(self._ring))

    def _flat(self, observations: Any) -> np.ndarray:
        parts = [observations[key] if key else observations for key in self._shapes]
        return np.concatenate([part.cpu().numpy().reshape(len(part), -1) for part in parts], 1)

    def add(self, rollout: Rollout, actions: np.ndarray) -> None:
        order, facts = (part.cpu().numpy() for part in arranged(rollout))
        observations = np.concatenate([self._flat(rollout.observations), self._flat(rollout.edge_observations)[:-1]])
        actions = np.pad(actions, ((0, len(facts) - len(actions)), (0, 0)))
        self._append(np.concatenate([observations, actions, facts], 1)[order])

    def _append(self, rows: np.ndarray) -> None:
        self._ring[(self.written + np.arange(len(rows))) % len(self._ring)] = rows
        self.written += len(rows)

    def _rows(self, numbers: np.ndarray) -> np.ndarray:
        return self._ring.take(numbers % len(self._ring), 0)

    def read(self, numbers: np.ndarray) -> tuple[Any, np.ndarray]:
        """The observations and actions of these rows."""
        *columns, actions = np.split(self._rows(numbers)[:, :-FACTS], self._ends, 1)
        parts = {
            key: part.reshape(-1, *shape) for (key, shape), part in zip(self._shapes.items(), columns, strict=True)
        }
        return parts.get("", parts), actions

    def _facts(self, numbers: np.ndarray) -> np.ndarray:
        return self._ring[numbers % len(self._ring), -FACTS:].T

    def draw(self, rng: np.random.Generator, count: int, among: int | np.ndarray) -> np.ndarray:
        """Steps from the last `among` rows. A row that is no step stands for the one before it."""
        numbers = rng.integers(self.written - np.minimum(among, len(self) - 1), self.written, count)
        return numbers - (self._facts(numbers)[1] == 0)

    def returns(self, numbers: np.ndarray, gamma: float, look_ahead: int) -> Returns:
        """Up to `look_ahead` real rewards, or as many as there are before the episode or the rollout ends."""
        rewards, discounts = np.zeros(len(numbers), np.float32), np.ones(len(numbers), np.float32)
        for _ in range(look_ahead):
            reward, is_step, follows = self._facts(numbers)
            rewards += discounts * reward
            discounts *= 1 + is_step * (np.float32(gamma) * follows - 1)
            numbers = numbers + (follows * discounts > 0)
        return Returns(rewards, discounts, numbers)

    def _bytes(self, first: int, end: int) -> bytes:
        return self._rows(np.arange(first, end)).tobytes()

    def state_dict(self) -> dict[str, Any]:
        oldest = self.written - len(self)
        self._pieces = [piece for piece in self._pieces if piece[1] > oldest]
        unsaved, most = max(self._pieces[-1][1] if self._pieces else 0, oldest), PIECE_BYTES // self._ring[0].nbytes + 1
        for first in range(unsaved, self.written, most):
            end = min(first + most, self.written)
            self._pieces.append((first, end, zlib.crc32(self._bytes(first, end))))
        files = [Piece(f"{a}-{b}-{checksum:08x}", partial(self._bytes, a, b)) for a, b, checksum in self._pieces]
        return {"pieces": self._pieces, "files": files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pieces = list(state["pieces"])
        for (self.written, _, checksum), file in zip(self._pieces, state["files"], strict=True):  # noqa: B020
            if zlib.crc32(content := file.read()) != checksum:
                raise InputError(f"{file.place} is damaged, and the checkpoint needs it. Restore it.")
            self._append(np.frombuffer(content, np.float32).reshape(-1, self._ring.shape[1]))
