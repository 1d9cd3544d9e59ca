"""One of the algorithms, built from a run's config and behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, is_vecenv_wrapped

from stro.agent.algorithm import STRO
from stro.agent.policies.networks import policy_name
from stro.agent.resources import checked_device, default_cores, faster_device, threads
from stro.agent.update import Update
from stro.runs.baselines.environments import wrapped
from stro.runs.baselines.peers import require_peer
from stro.runs.baselines.portable import PortableCopy
from stro.runs.baselines.ppo_trpo import KeepMemory, TakeBackgrounds, make_on_policy
from stro.runs.baselines.sac import InRollouts, make_sac
from stro.runs.config import RunConfig, RunOptions
from stro.settings.baselines import BaselineSettings, SacSettings
from stro.simulation.adapted import adapt
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env, spread_phases
from stro.simulation.masked import MaskedVecEnv
from stro.simulation.spaces import has_images

# The keys under `train/` in each algorithm's log, which are the columns of updates.csv after `step`.
UPDATE_COLUMNS = {
    "stro": [field.name for field in fields(Update)],
    "ppo": ["approx_kl", "clip_fraction", "policy_gradient_loss", "value_loss", "entropy_loss", "explained_variance"],
    "trpo": ["kl_divergence_loss", "policy_objective", "is_line_search_success", "value_loss", "explained_variance"],
    "sac": ["actor_loss", "critic_loss", "ent_coef"],
}


def _make_baseline(settings: BaselineSettings, raw_env: VecEnv, options: RunOptions) -> BaseAlgorithm:
    env, device = wrapped(raw_env, settings), options.device
    require_peer(settings, env.action_space, masked := is_vecenv_wrapped(env, MaskedVecEnv))
    chosen = faster_device(env.observation_space, weights=0) if device == "auto" else checked_device(device)
    with threads(1):
        if isinstance(settings, SacSettings):
            return make_sac(settings, env, options.steps, seed=options.seed, device=chosen)
        return make_on_policy(settings, env, masked, seed=options.seed, device=chosen)


class Trainee:
    def __init__(self, config: RunConfig) -> None:
        options, settings, spec = config.options, config.settings, config.spec
        checked_device(options.device)
        stepping = options.cores or useful_cores(spec, settings.n_envs)
        self.budget, self.cores = options.steps, options.cores or default_cores(stepping, settings)
        self.env = make_vec_env(spec, settings.n_envs, stepping)
        self.images = has_images(self.env.observation_space)
        self.n_steps = settings.n_steps
        self.model: BaseAlgorithm
        if isinstance(settings, BaselineSettings):
            self.model = _make_baseline(settings, self.env, options)
            self._copy = PortableCopy(self.model, self.env, settings)
        else:
            name = policy_name(adapt(self.env).observation_space, self.images)
            run: dict[str, Any] = {"seed": options.seed, "device": options.device, "cores": self.cores}
            self.model = STRO(name, self.env, preset=settings, **run)  # type: ignore[arg-type]
            self.model.anneal_until = self.budget

    @contextmanager
    def accepted(self) -> Iterator[STRO]:
        """The policy that the run stands by, as a model that can be saved or evaluated."""
        if isinstance(self.model, STRO):
            with self.model.accepted_policy():
                yield self.model
        else:
            yield self._copy.current()

    def _with_helpers(self, callback: BaseCallback) -> list[BaseCallback]:
        if isinstance(self.model, SAC):
            return [InRollouts(callback, self.n_steps * self.env.num_envs)]
        helpers: list[BaseCallback] = [KeepMemory()] if isinstance(self.model, RecurrentPPO) else []
        return [*helpers, *([TakeBackgrounds()] if self.images else []), callback]

    def learn(self, callback: BaseCallback) -> None:
        """Train for what is left of the budget. The callback ends a rollout that would overrun it."""
        model = self.model
        if model._last_obs is None:
            spread_phases(self.env, self.n_steps)
        callbacks = callback if isinstance(model, STRO) else self._with_helpers(callback)
        with threads(self.cores if self.images else 1):
            model.learn(self.budget - model.num_timesteps, callbacks, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
