"""Atari on ale-py's vector environment."""

import re
import time
from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, Field, ValidationError

from stro.errors import InputError, suggestion
from stro.simulation.backends.protocol import Backend, Info, Preview, Step

FRAMESKIP = 4
LARGEST_INT = 2**31 - 1
# ale-py's own ids differ in their frame skip, which they leave to the wrappers that this back end stands for.
STOCK_ID = re.compile(r"ALE/(?P<new>\w+)-v5|(?P<old>\w+?)(NoFrameskip)?-v[04]")
# ALE presses FIRE for one frame, which sticky actions drop one time in four. After 8 more, it is 4 times in a million.
FIRE_STEPS = 2


class Options(BaseModel, strict=True):
    """The arguments that this back end honours, with the defaults of ale-py's single environment."""

    game: str
    repeat_action_probability: Annotated[float, Field(ge=0, le=1)] = 0.25
    full_action_space: bool = False
    max_num_frames_per_episode: Annotated[int, Field(ge=0, le=LARGEST_INT)] | None = None
    noop_max: Annotated[int, Field(ge=0, le=LARGEST_INT)] = 30
    use_fire_reset: bool = True


def _checked_options(spec: EnvSpec) -> Options:
    from ale_py import roms

    try:
        options = Options(**{k: v.item() if isinstance(v, np.generic) else v for k, v in spec.kwargs.items()})
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        raise InputError(f"Atari cannot take {name}={spec.kwargs.get(str(name))!r}. {first['msg']}.") from None
    if options.game not in (games := roms.get_all_rom_ids()):
        raise InputError(f"Atari has no game {options.game!r}.{suggestion(options.game, games)}")
    return options


def _registered_arguments(spec: EnvSpec) -> dict[str, Any]:
    return gym.registry.get(spec.id, spec).kwargs


class Atari(Backend):
    """Stacks of four 84x84 frames. `episode` in the infos is always a whole game's raw score.

    In `training`, rewards are clipped to their sign, and a lost life is a done although the game goes on. ALE's life
    options stay off: one restarts the game at the first lost life, and with both off its done is a game over.
    """

    has_single_envs = False

    def __init__(self, spec: EnvSpec, n_envs: int, threads: int = 1, training: bool = True, **screen: Any) -> None:
        import ale_py

        options = self._options(spec)
        frames: dict[str, Any] = {"max_num_frames_per_episode": options.max_num_frames_per_episode or LARGEST_INT}
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.emulators = ale_py.AtariVectorEnv(
            num_envs=n_envs,
            num_threads=min(threads, n_envs),
            reward_clipping=False,
            autoreset_mode="SameStep",
            **dict(options) | frames | screen,
        )
        self.spec, self.n_envs, self.training = spec, n_envs, training
        self.render_mode, self.metadata = None, {"render_modes": ()}
        self.observation_space = self.emulators.single_observation_space
        self.action_space = self.emulators.single_action_space
        self.reset_infos = [{} for _ in range(n_envs)]
        actions = list(self.emulators.ale.get_action_set())
        may_drop_fire = options.use_fire_reset and options.repeat_action_probability and ale_py.Action.FIRE in actions
        self._fire = actions.index(ale_py.Action.FIRE) if may_drop_fire else None
        self._began = time.time()

    @classmethod
    def plays(cls, spec: EnvSpec, training: bool) -> bool:
        """Raises InputError for an argument that no back end could take."""
        if spec.entry_point != "ale_py.env:AtariEnv":
            return False
        game, registered = _checked_options(spec).game, _registered_arguments(spec)
        named = STOCK_ID.fullmatch(spec.id)
        stock = named and (named["new"] or named["old"]) == registered.get("game", game).title().replace("_", "")
        return (
            not (spec.additional_wrappers or spec.max_episode_steps or "obs_type" in spec.kwargs)
            and registered.keys() <= {*Options.model_fields, "frameskip"}
            and bool(stock or registered.get("frameskip", FRAMESKIP) == FRAMESKIP)
        )

    @staticmethod
    def _options(spec: EnvSpec) -> Options:
        registered = _registered_arguments(spec)
        for key, value in spec.kwargs.items():
            if key not in Options.model_fields and (key not in registered or registered[key] != value):
                hint = suggestion(key, Options.model_fields) or " Register an id of your own to play the game with it."
                raise InputError(f"Atari takes no argument {key!r}.{hint}")
        return _checked_options(spec)

    @classmethod
    def open(cls, spec: EnvSpec, n_envs: int, cores: int, render_mode: str | None, training: bool) -> Backend:
        return cls(spec, n_envs, cores, training)

    @classmethod
    def useful_cores(cls, spec: EnvSpec, n_envs: int, available: int) -> int:
        return min(available, n_envs)

    @classmethod
    def preview(cls, spec: EnvSpec) -> Preview:
        """With all of the console's actions: only an emulator, which is slow to load, knows those of a game."""
        cls._options(spec)
        return Preview(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(18), False)

    @classmethod
    def episode_cap(cls, spec: EnvSpec) -> int:
        return 108_000 // FRAMESKIP  # half an hour of play

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> np.ndarray:
        frames, info = self.emulators.reset(seed=None if seeds[0] is None else np.array(seeds))
        self._lives = info["lives"]
        self._scores, self._lengths = np.zeros(self.n_envs), np.zeros(self.n_envs, int)
        self._ended: dict[int, Info] = {}
        self.reset_infos[:] = self.infos()
        return frames

    def step(self, actions: Any) -> Step:
        actions = np.asarray(actions, np.int64).reshape(self.n_envs)
        if self._fire is not None:
            actions = np.where(self._lengths < FIRE_STEPS, self._fire, actions)
        frames, rewards, terminated, truncated, info = self.emulators.step(actions)
        self._scores += rewards
        self._lengths += 1
        lives, over = info["lives"], terminated | truncated
        dones = over | (lives < self._lives) if self.training else over
        self._lives, self._ended = lives, {i: {"lives": int(lives[i])} for i in dones.nonzero()[0].tolist()}
        for i, last in self._ended.items():
            if over[i]:
                self.reset_infos[i] = last.copy()  # ALE reports the new game's lives
                last["episode"] = {"r": float(self._scores[i]), "l": int(self._lengths[i])}
                last["episode"]["t"] = time.time() - self._began
                last["terminal_observation"] = info["final_obs"][i].copy()
                last["TimeLimit.truncated"] = bool(truncated[i] and not terminated[i])
                self._scores[i] = self._lengths[i] = 0
        return frames, np.sign(rewards) if self.training else rewards, self._ended

    def infos(self) -> list[Info]:
        return [self._ended.get(i) or {"lives": lives} for i, lives in enumerate(self._lives.tolist())]

    def state(self) -> None:
        """ALE's vector environment gives no access to an emulator's state."""

    def replay(self, state: Any) -> None:
        return None

    def attribute(self, name: str, indices: Sequence[int]) -> list[Any]:
        return [getattr(self, name) for _ in indices]

    def close(self) -> None:
        self.emulators.close()
