"""Play whole episodes with a fixed policy."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.algorithm import STRO
from stro.agent.playing import Pilot
from stro.agent.resources import threads
from stro.generators import seeded
from stro.runs.config import RunConfig
from stro.runs.fit import require_fit
from stro.runs.folder import RunFolder
from stro.runs.infos import Numbers, means, numbers_in
from stro.runs.opening import locate
from stro.simulation.backends import backend_for
from stro.simulation.checks import require_finite
from stro.simulation.factory import make_vec_env
from stro.simulation.renormalized import renormalized
from stro.simulation.seeds import EVALUATION, derive_seeds

# Episodes that are played side by side, to share the cost of each call of the policy.
WAVE = 10


@dataclass
class Evaluation:
    """Raw returns. `capped` marks the episodes that the step cap ended, and `infos` holds their last numbers."""

    max_steps: int
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capped: list[bool] = field(default_factory=list)
    infos: list[Numbers] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @property
    def info_means(self) -> dict[str, float]:
        return means(self.infos)


def default_cap(spec: EnvSpec) -> int:
    return backend_for(spec, training=False).episode_cap(spec)


def own_randomness(seed: int) -> AbstractContextManager[None]:
    """An evaluation repeats exactly, and leaves the training run around it as it was."""
    return seeded(derive_seeds(seed, 1, EVALUATION)[0])


def playing_envs(spec: EnvSpec, count: int) -> VecEnv:
    """Environments with raw rewards and whole episodes."""
    return make_vec_env(spec, count, training=False)


def require_playable(model: STRO, spec: EnvSpec) -> None:
    with closing(playing_envs(spec, 1)) as env:
        require_fit(model, env, spec.id)


def checked_observations(model: STRO, observations: Any, steps_before: int) -> Any:
    """A batch in the policy's spaces. A NaN is reported here, as torch would fail on it without naming the cause."""
    inner = model.adapter.observation(observations)
    as_rollout = {key: part[None] for key, part in inner.items()} if isinstance(inner, dict) else inner[None]
    require_finite("observation", as_rollout, steps_before)
    return inner


def _play_wave(model: STRO, env: VecEnv, seeds: list[int], deterministic: bool, result: Evaluation) -> None:
    env._seeds = list(seeds)
    pilot, last = Pilot(model, renormalized(env, model.normalizations)), {}
    returns, lengths, playing = np.zeros(len(seeds)), np.zeros(len(seeds), int), np.ones(len(seeds), bool)
    if model.use_sde and not deterministic:
        model.policy.reset_noise(len(seeds))
    for step in range(result.max_steps):
        checked_observations(model, pilot.observations, (step - 1) * len(seeds))
        _, rewards, dones, infos = pilot.step(deterministic)
        require_finite("reward", rewards[None], step * len(seeds))
        returns[playing] += rewards[playing]
        lengths += playing
        for i in np.flatnonzero(dones & playing).tolist():
            returns[i], playing[i] = infos[i]["episode"]["r"], False  # summed in full precision
            last[i] = numbers_in(infos[i])
        if not playing.any():
            break
    result.returns += returns.tolist()
    result.lengths += lengths.tolist()
    result.capped += playing.tolist()
    result.infos += [last[i] if i in last else numbers_in(infos[i]) for i in range(len(seeds))]


def evaluate(
    model: STRO,
    spec: EnvSpec,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    first_envs: Callable[[EnvSpec, int], VecEnv] = playing_envs,
) -> Evaluation:
    """Each episode starts from a seed of its own, which training never uses. `first_envs` makes the first wave."""
    result, seeds = Evaluation(max_steps or default_cap(spec)), derive_seeds(seed, episodes, EVALUATION)
    with own_randomness(seed), threads(1):
        for start in range(0, episodes, WAVE):
            wave = seeds[start : start + WAVE]
            with closing((playing_envs if start else first_envs)(spec, len(wave))) as env:
                require_fit(model, env, spec.id)
                _play_wave(model, env, wave, deterministic, result)
    return result


def evaluate_in(
    env: VecEnv, model: STRO, spec: EnvSpec, episodes: int, seed: int, deterministic: bool, max_steps: int | None
) -> Evaluation:
    """The episodes of `evaluate`, one after another, in a vector environment of one."""
    result = Evaluation(max_steps or default_cap(spec))
    require_fit(model, env, spec.id)
    with own_randomness(seed), threads(1):
        for own_seed in derive_seeds(seed, episodes, EVALUATION):
            _play_wave(model, env, [own_seed], deterministic, result)
    return result


def open_run(run: str | os.PathLike[str], best: bool = False) -> tuple[RunConfig, STRO]:
    """A run's config and its model, on the CPU. `run` is the folder, or a model file inside it."""
    folder, file = locate(run, best)
    return (folder or RunFolder(file.parent)).read_runnable_config(), STRO.load(file, device="cpu")
