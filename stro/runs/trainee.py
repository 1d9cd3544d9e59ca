"""One of the three algorithms, built from a run's config and behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from stro.agent.algorithm import STRO
from stro.agent.policies.networks import policy_name
from stro.agent.resources import checked_device, threads
from stro.agent.update import Update
from stro.runs.baselines import PortableCopy, TakeBackgrounds, make_baseline
from stro.runs.config import RunConfig
from stro.settings.baselines import BaselineSettings
from stro.simulation.adapted import adapt
from stro.simulation.cores import useful_cores
from stro.simulation.factory import make_vec_env, spread_phases
from stro.simulation.spaces import has_images

# The keys under `train/` in each algorithm's log, which are the columns of updates.csv after `step`.
UPDATE_COLUMNS = {
    "stro": [field.name for field in fields(Update)],
    "ppo": ["approx_kl", "clip_fraction", "policy_gradient_loss", "value_loss", "entropy_loss", "explained_variance"],
    "trpo": ["kl_divergence_loss", "policy_objective", "is_line_search_success", "value_loss", "explained_variance"],
}


class Trainee:
    def __init__(self, config: RunConfig) -> None:
        options, settings, spec = config.options, config.settings, config.spec
        checked_device(options.device)
        self.budget, self.cores = options.steps, options.cores or useful_cores(spec, settings.n_envs)
        self.env = make_vec_env(spec, settings.n_envs, self.cores)
        self.images = has_images(self.env.observation_space)
        self.model: OnPolicyAlgorithm
        if isinstance(settings, BaselineSettings):
            self.model = make_baseline(settings, self.env, options.seed, options.device)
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

    def learn(self, callback: BaseCallback) -> None:
        """Train for what is left of the budget. The callback ends a rollout that would overrun it."""
        model = self.model
        if model._last_obs is None:
            spread_phases(self.env, model.n_steps)
        callbacks = [TakeBackgrounds(), callback] if self.images and not isinstance(model, STRO) else callback
        with threads(self.cores if self.images else 1):
            model.learn(self.budget - model.num_timesteps, callbacks, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
