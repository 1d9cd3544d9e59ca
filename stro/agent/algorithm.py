"""STRO as a Stable-Baselines3 algorithm."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common import policies as sb3
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from stro.agent.arguments import PPO_DEFAULTS, Setting, ppo_attributes, warn_of_ppo_arguments
from stro.agent.collection import environments
from stro.agent.collection.batch import Rollout
from stro.agent.collection.choice import collector_for
from stro.agent.collection.collector import Collector
from stro.agent.collection.lean import CallbackLocals
from stro.agent.learner import Learner, Role
from stro.agent.logs import log_iteration
from stro.agent.playing import predict
from stro.agent.policies.networks import POLICIES, build_policy, has_memory, is_custom, policy_class
from stro.agent.policies.shortcuts import bridge_for
from stro.agent.resources import default_cores, faster_device, threads, usable_device
from stro.agent.storage.archive import Source
from stro.agent.storage.model_file import is_ours, load_model, located, read_weights, save_model
from stro.agent.surrogates.learned import can_learn
from stro.agent.update import Update, Verdict
from stro.errors import InputError
from stro.settings.limits import check_memory
from stro.settings.schemas import StroSettings, changed
from stro.simulation.checks import require_finite
from stro.simulation.masks import MaskReader, mask_reader
from stro.simulation.normalizations import normalizations_of
from stro.simulation.spaces import has_images
from stro.trust_region.growth import Growth
from stro.trust_region.network import each


class STRO(OnPolicyAlgorithm):
    """Stochastic trust-region policy optimisation.

    It takes PPO's arguments, and warns of those that mean nothing here. `given` are further fields of `StroSettings`,
    such as `mu` or `n_envs`; those left out come from `preset`. `cores` limits the processes and threads. With an id
    for `env`, `env_kwargs` go to its constructor.
    """

    policy_aliases: ClassVar[dict[str, type[sb3.BasePolicy]]] = POLICIES
    _wrap_env = staticmethod(environments.vectorised)
    settings: StroSettings
    masks: Any

    def __init__(
        self,
        policy: str | type[sb3.ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        clip_range: float | Schedule | None = None,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float | None = None,
        max_grad_norm: float | None = None,
        use_sde: bool | None = None,
        sde_sample_freq: int | None = None,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str | StroSettings = "tuned",
        cores: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        **given: Any,
    ) -> None:
        arguments = dict(locals())
        given |= {name: arguments[name] for name in StroSettings.model_fields if arguments.get(name) is not None}
        warn_of_ppo_arguments(idle := {name: arguments[name] for name in PPO_DEFAULTS}, stacklevel=2)
        if env is None and _init_setup_model:
            raise InputError("STRO needs an env. Only a loaded model can do without one.")
        if has_memory(policy := policy_class(policy, given.get("memory", getattr(preset, "memory", None)))):
            given["memory"] = "lstm"
        custom = bool(rollout_buffer_class) or is_custom(policy, policy_kwargs or {})
        env, settings, self.cores = environments.prepare(env, env_kwargs, given, preset, cores, verbose, custom)
        # The names of the settings that the user chose. The others follow them.
        self.chosen = set(given)
        self._learner: Learner | None = None
        self.adopt(settings, settings.mu)
        vars(self).update(ppo_attributes(idle))
        shared = ("learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm", "use_sde")
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            **{name: getattr(self, name) for name in (*shared, "sde_sample_freq")},
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            seed=seed,
            device=usable_device(device),
            _init_setup_model=False,
        )
        self.verbose, self._choose_device = verbose, device == "auto"
        # The step at which the radius has fully annealed. None anneals anew in each call of `learn`.
        self.anneal_until: int | None = None
        self.last_update: Update | None = None
        self.rng = np.random.default_rng(np.random.randint(2**31) if seed is None and _init_setup_model else 0)
        self.adapter: Any = self.env and environments.adapter_of(self.env)
        # What standardised the observations, outside the policy, when it last learnt.
        self.normalizations = self._env_normalizations = normalizations_of(self.env)
        self.carried: dict[str, Any] = {}  # from one step to the next: the policy's memory, and masks from `info`
        self.mask_reader: MaskReader | None = None
        self.learnt_with_masks = False  # which `masks: auto` does not say once the env is gone
        self._collector: Collector | None = None
        self._fresh: tuple[Rollout, float] | None = None
        self.own_attributes = {*vars(self), "own_attributes", "built_policy"}
        if _init_setup_model:
            self.set_random_seed(seed)
            self._setup_model()

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self.rng = np.random.default_rng(np.random.SeedSequence(seed))

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        spaces = self.observation_space, self.action_space
        with threads(1):  # so that the initial weights do not depend on the machine's cores
            self.policy = build_policy(self.policy_class, *spaces, self.lr_schedule, self.settings, self.policy_kwargs)
        if self._choose_device:
            self.device = faster_device(self.observation_space, sum(p.numel() for p in self.policy.parameters()))
        self.built_policy = self.policy.to(self.device)
        if self.use_sde:
            self.policy.reset_noise()
        if self.verbose:
            print(f"Using {self.device} device")
        self._make_buffer()

    def _make_buffer(self) -> None:
        stock = RolloutBuffer if self.observation_space.shape is not None else DictRolloutBuffer
        # A model without an env cannot collect, and need not have room to.
        self.rollout_buffer = (self.rollout_buffer_class or stock)(
            self.n_steps if self.env else 1,
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs if self.env else 1,
            **self.rollout_buffer_kwargs,
        )

    @property
    def rollout_buffer(self) -> RolloutBuffer:
        if self._collector:
            self._collector.fill_buffer()
        return self._buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: RolloutBuffer) -> None:
        self._buffer = buffer

    @property
    def mu(self) -> float:
        """μ as it has adapted. `settings.mu` is where it began."""
        return self._learner.state.mu if self._learner else self._mu

    @mu.setter
    def mu(self, mu: float) -> None:
        self.configure(mu=mu)

    def configure(self, **changes: Any) -> None:
        """Change settings, under the constructor's checks. Assigning to an attribute of the model does the same."""
        if all(repr(vars(self).get(name, Setting)) == repr(value) for name, value in changes.items()):
            return
        if self.env and changes.get("n_envs", self.env.num_envs) != self.env.num_envs:
            raise InputError(f"n_envs is {changes['n_envs']}, but env holds {self.env.num_envs}. Call set_env instead.")
        settings = changed(self.settings, changes, self.chosen)
        check_memory(settings, self.observation_space)
        self.chosen |= set(changes)
        self.adopt(settings, settings.mu if "mu" in changes else self.mu)

    def adopt(self, settings: StroSettings, mu: float) -> None:
        """Take settings that have been checked."""
        self.settings, self._mu = settings, min(max(mu, settings.mu_min), settings.mu_max)
        vars(self).update({name: value for name, value in settings if name != "mu"})
        if self._learner:
            self._learner.state = replace(self._learner.state, mu=self._mu)

    def learner(self, observations: Any, verify: bool = False) -> Learner:
        """Built on first use, and again if the program has replaced the policy or changed its layers.

        With `verify`, also if these observations show that the policy has been misread.
        """
        learner = self._current_learner()
        if not learner or (verify and not learner.bridge.describes(observations)):
            bridge = bridge_for(getattr(self.policy, "_orig_mod", self.policy), observations)
            if self.settings.surrogate == "learned" and not can_learn(bridge):
                raise InputError(
                    "The learned surrogate needs plain Gaussian actions, and a critic with its own weights."
                )
            seed, cores = int(self.rng.integers(2**63)), self.cores or default_cores(1, self.settings)
            self._learner = learner = Learner(bridge, self.settings, self.mu, seed, cores > 1)
        learner.configure(self.settings)
        return learner

    def _current_learner(self) -> Learner | None:
        current = self._learner and self._learner.bridge.is_current(getattr(self.policy, "_orig_mod", self.policy))
        return self._learner if current else None

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        began, self._fresh = time.perf_counter(), None
        rollout_buffer.buffer_size, rollout_buffer.gamma = n_rollout_steps, self.gamma
        rollout_buffer.gae_lambda = self.gae_lambda
        rollout_buffer.reset()
        callback.on_rollout_start()
        self.policy.set_training_mode(False)
        require_finite("observation", each(lambda x: x[None], self._last_obs), self.num_timesteps - env.num_envs)
        learner = self.learner(self._last_obs)
        while True:
            self._collector = collector_for(
                self, learner.bridge, learner.surrogate.settle, env, rollout_buffer, callback
            )
            try:
                rollout = self._collector.play()
                self._fresh = (rollout, time.perf_counter() - began) if rollout else None
                return rollout is not None
            except (FloatingPointError, ValueError):  # torch's distributions raise the second
                self._collector.check_data()
                if learner.bridge.is_finite_at(self._last_obs) or not learner.replace_broken_trial():
                    raise
                rollout_buffer.reset()
            finally:
                self._collector = None

    def train(self) -> None:
        """Judge the trial that played the last rollout, then make the next one."""
        if self._fresh is None:
            return
        (rollout, collect_seconds), self._fresh, began = self._fresh, None, time.perf_counter()
        self.policy.set_training_mode(False)  # dropout and batch statistics would blur the KL
        learner = self.learner(rollout.observations, verify=True)
        record, batch = learner.update(rollout, self._progress(len(rollout.actions)))
        self._n_updates += 1
        self.normalizations = self._env_normalizations
        self.last_update = log_iteration(self.logger, record, learner, batch, self._n_updates)
        self.logger.record("time/collect_seconds", collect_seconds)
        self.logger.record("time/update_seconds", time.perf_counter() - began)

    def _progress(self, rollout_size: int) -> float:
        """From 0 to 1, as it stood when the last rollout began."""
        start, end = (
            (0, self.anneal_until) if self.anneal_until else (self._num_timesteps_at_start, self._total_timesteps)
        )
        return min(max((self.num_timesteps - rollout_size - start) / max(end - start, 1), 0.0), 1.0)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "STRO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train for whole rollouts, as PPO does. However it ends, the model is left with its accepted policy."""
        if self.env is None:
            raise ValueError("This model has no environment. Pass env to STRO.load, or call set_env.")
        total_timesteps, callback = self._setup_learn(
            int(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        iteration, self.mask_reader = 0, mask_reader(self.env, self.adapter, use_masking and self.masks)
        self.learnt_with_masks = self.mask_reader is not None
        callback.on_training_start(CallbackLocals(locals()), globals())
        # One thread is the fastest for an MLP, and makes its results the same on any number of cores.
        with threads((self.cores or torch.get_num_threads()) if has_images(self.observation_space) else 1):
            self._show("trial")
            try:
                while self.num_timesteps < total_timesteps:
                    if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self._rollout_steps()):
                        break
                    iteration += 1
                    self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
                    if log_interval and iteration % log_interval == 0:
                        self.dump_logs(iteration)
                    self.train()
                    if iteration == 1 and self.num_timesteps >= total_timesteps:
                        self._keep_only_step()
            finally:
                self._show("incumbent")
        callback.on_training_end()
        return self

    def _rollout_steps(self) -> int:
        growth = self._learner.growth if self._learner else Growth()
        return growth.steps(self.settings.first_steps or self.n_steps, self.n_steps)

    def _keep_only_step(self) -> None:
        """A `learn` of one rollout must change a fresh policy, as it does under PPO."""
        if self._learner and (last := self.last_update) and last.verdict == Verdict.INITIAL:
            record = self._learner.state.trial.record
            self._learner.start_anew("trial")
            self.last_update = replace(record, entropy=last.entropy, explained_variance=last.explained_variance)
            self.last_update.log(self.logger)

    def _show(self, role: Role) -> None:
        if learner := self._current_learner():
            learner.show(role)

    @contextmanager
    def accepted_policy(self) -> Iterator[None]:
        """Inside a callback, set aside the trial that is playing, so as to save or evaluate the accepted policy."""
        role = self._learner.role if self._learner else "incumbent"
        self._show("incumbent")
        try:
            yield
        finally:
            self._show(role)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """From an observation in the environment's own space to an action in its own space."""
        return predict(self, observation, state, episode_start, deterministic, action_masks)

    def get_env(self) -> VecEnv | None:
        """The environment, in the spaces that `predict` works in."""
        adapted = environments.find_adapted(self.env)
        return adapted.venv if adapted else self.env

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """With another number of environments, the rollout keeps its total size, unless `n_steps` was given."""
        env = self._wrap_env(env, self.verbose)
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        if force_reset or env.num_envs != self.n_envs:
            self._last_obs = None
        self.env, self._vec_normalize_env, self.adapter = env, unwrap_vec_normalize(env), environments.adapter_of(env)
        self._env_normalizations = normalizations_of(env)
        self.normalizations = self.normalizations or self._env_normalizations
        self.configure(n_envs=env.num_envs)
        self._make_buffer()
        if learner := self._current_learner():
            learner.start_anew()
            learner.surrogate.forget()

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        if self._learner:
            self._learner.surrogate.settle()
        return super().get_parameters()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        source = load_path_or_dict
        if not isinstance(source, dict) and is_ours(source := located(source)):
            source = self.get_parameters() | {"policy": read_weights(source)}
        super().set_parameters(source, exact_match, self.device if device == "auto" else device)

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write the policy with its normalisation and settings, as data. A path is replaced atomically."""
        save_model(self, path, set(exclude or ()), set(include or ()))

    @classmethod
    def load(
        cls,
        path: Source,
        env: GymEnv | str | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        trusted: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Open a model file or a run folder. No code from it runs unless `trusted`. `kwargs` override what it holds."""
        if print_system_info:
            get_system_info()
        return load_model(cls, located(path), env, device, force_reset, trusted, custom_objects or {}, kwargs)


for _name in {*StroSettings.model_fields, *PPO_DEFAULTS} - {"mu"}:
    setattr(STRO, _name, Setting(_name))
