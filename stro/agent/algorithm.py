"""STRO as a Stable-Baselines3 algorithm."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common import policies as sb3
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from stro.agent.collection import environments
from stro.agent.collection.batch import Batch
from stro.agent.collection.rollout import CallbackLocals, Rollout
from stro.agent.heads import Heads
from stro.agent.learner import Learner
from stro.agent.policies import POLICIES, MlpPolicy, equip, policy_arguments
from stro.agent.resources import checked_device, faster_device, threads, torch_threads
from stro.agent.storage.archive import Source, read_archive
from stro.agent.storage.model_file import is_ours, load_model, located, save_model
from stro.agent.update import Update, Verdict
from stro.settings.schemas import StroSettings, steps_for, validated
from stro.simulation.factory import spread_phases
from stro.simulation.seeds import AGENT, derive_seeds
from stro.simulation.spaces import SpaceAdapter, has_images

SB3_POLICIES: dict[Any, str] = {
    sb3.ActorCriticPolicy: "MlpPolicy",
    sb3.ActorCriticCnnPolicy: "CnnPolicy",
    sb3.MultiInputActorCriticPolicy: "MultiInputPolicy",
}
# Settings that SB3 keeps as attributes of the model, where programs and callbacks may change them.
ATTRIBUTES = ("n_envs", "n_steps", "gamma", "gae_lambda", "ent_coef", "use_sde", "sde_sample_freq")


class STRO(OnPolicyAlgorithm):
    """Stochastic trust-region policy optimisation.

    Arguments that PPO shares mean what they mean there. `settings` are the fields of `StroSettings`, such as
    `n_steps`, `gamma`, `ent_coef` or `mu`; those left out come from `preset`. `cores` limits the processes and
    threads. With an id for `env`, `env_kwargs` go to its constructor, and it is copied `n_envs` times: by default 8,
    or 1 as in PPO if `n_steps` is given.
    """

    policy_aliases: ClassVar[dict[str, type[sb3.BasePolicy]]] = POLICIES
    _wrap_env = staticmethod(environments.vectorised)

    def __init__(
        self,
        policy: str | type[sb3.ActorCriticPolicy],
        env: GymEnv | str | None,
        *,
        preset: str = "tuned",
        cores: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        if cores is not None and cores < 1:
            raise ValueError(f"cores must be at least 1, not {cores}.")
        if env_kwargs and not isinstance(env, str):
            raise ValueError("env_kwargs goes with an environment id, and env is an environment already.")
        start_device = checked_device(device)
        if isinstance(env, str):
            env, self.settings = environments.from_id(env, env_kwargs, settings, preset, cores)
        elif env is not None:
            env = self._wrap_env(env, verbose)
            self.settings = environments.settings_for(env, settings, preset)
        elif _init_setup_model:
            raise ValueError("STRO needs an env. Only a loaded model can do without one.")
        else:
            self.settings = validated(StroSettings, settings)
        super().__init__(
            SB3_POLICIES.get(policy, policy),
            env,  # type: ignore[arg-type]
            learning_rate=0.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            **{name: getattr(self.settings, name) for name in ATTRIBUTES[1:]},
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            seed=seed,
            device=start_device,
            _init_setup_model=False,
        )
        self.verbose, self.cores, self._choose_device = verbose, cores, device == "auto"
        self.mu, self.keeps_n_steps = self.settings.mu, "n_steps" in settings
        # The step at which the radius has fully annealed. None anneals anew in each call of `learn`.
        self.anneal_until: int | None = None
        self.last_update: Update | None = None
        self.rng = np.random.default_rng(np.random.randint(2**31) if seed is None and _init_setup_model else 0)
        self._learner: Learner | None = None
        self._fresh: Batch | None = None
        self._collect_seconds = 0.0
        if _init_setup_model:
            adapted = environments.find_adapted(self.env)
            self.adapter = adapted.adapter if adapted else SpaceAdapter(self.observation_space, self.action_space)
            self.set_random_seed(seed)
            self._setup_model()

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self.rng.bit_generator.state = np.random.PCG64(derive_seeds(seed, 4, AGENT)).state

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        arguments, own = dict(self.policy_kwargs), issubclass(self.policy_class, MlpPolicy)
        if own:
            defaults = policy_arguments(self.settings, self.policy_class.__name__)
            arguments = defaults | {"normalize": self.settings.normalize} | arguments
        with threads(1):  # so that the initial weights do not depend on the machine's cores
            self.policy = self.policy_class(  # type: ignore[assignment]
                self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **arguments
            )
        if not own:
            equip(self.policy, bool(self.settings.normalize))
        if self._choose_device:
            self.device = faster_device(self.observation_space, sum(p.numel() for p in self.policy.parameters()))
        self.policy.to(self.device)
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

    def current_settings(self) -> StroSettings:
        if changed := {n: getattr(self, n) for n in ATTRIBUTES if getattr(self, n) != getattr(self.settings, n)}:
            self.settings = validated(StroSettings, self.settings.model_dump() | changed)
        return self.settings

    @property
    def learner(self) -> Learner:
        """Built on first use, and again if the program has since frozen, thawed or replaced any weights."""
        policy, old = getattr(self.policy, "_orig_mod", self.policy), self._learner
        if old is None or old.heads.policy is not policy or not old.heads.is_current():
            if old:
                old.withdraw()
            self._learner = old = Learner(Heads(policy), self.current_settings(), self.rng, self.mu)
        return old

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        began, learner = time.perf_counter(), self.learner
        self._fresh, rollout_buffer.buffer_size = None, n_rollout_steps
        callback.on_rollout_start()
        self.policy.set_training_mode(False)
        # Between a step's small passes, idle torch threads would spin on the cores that the simulator needs.
        with torch_threads(1 if learner.heads.own_cnn else torch.get_num_threads()):
            self._fresh = Rollout(self, learner.heads, self.rng, env, rollout_buffer).run(callback, learner.recover)
        self._collect_seconds = time.perf_counter() - began
        return self._fresh is not None

    def train(self) -> None:
        """Judge the trial that played the last rollout, then make the next one."""
        batch, self._fresh = self._fresh, None
        if batch is None:
            return
        began, learner = time.perf_counter(), self.learner
        self.policy.set_training_mode(False)  # dropout and batch statistics would blur the KL
        learner.configure(self.current_settings())
        learner.mu = self.mu
        try:
            update = learner.judge(batch)
            learner.propose(self._progress())
        except BaseException:
            learner.heads.restore(learner.incumbent)
            learner.forget()
            raise
        self.mu = learner.mu
        self._n_updates += 1
        self._record(update)
        self.logger.record("time/collect_seconds", self._collect_seconds)
        self.logger.record("time/update_seconds", time.perf_counter() - began)

    def _progress(self) -> float:
        """From 0 to 1, as it stood when the last rollout began."""
        start, end = (
            (0, self.anneal_until) if self.anneal_until else (self._num_timesteps_at_start, self._total_timesteps)
        )
        done = (self.num_timesteps - self.n_steps * self.n_envs - start) / max(end - start, 1)
        return min(max(done, 0.0), 1.0)

    def _record(self, update: Update) -> None:
        self.last_update = update
        for key, value in vars(update).items():
            self.logger.record(f"train/{key}", value, exclude="tensorboard" if isinstance(value, str) else None)
        self.logger.record("train/accepted", float(update.verdict == Verdict.ACCEPTED))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "STRO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for whole rollouts, as PPO does. However it ends, the model is left with its accepted policy."""
        if self.env is None:
            raise ValueError("This model has no environment. Pass env to STRO.load, or call set_env.")
        if reset_num_timesteps or self._last_obs is None:
            spread_phases(self.env, self.n_steps)
        total_timesteps, callback = self._setup_learn(
            int(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(CallbackLocals(locals()), globals())
        # One thread is the fastest for an MLP, and makes its results the same on any number of cores.
        with threads((self.cores or torch.get_num_threads()) if has_images(self.observation_space) else 1):
            self.learner.reinstate()
            try:
                self._iterate(total_timesteps, callback, log_interval)
            finally:
                self.learner.withdraw()
        callback.on_training_end()
        return self

    def _iterate(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        assert self.env is not None
        iteration = 0
        while self.num_timesteps < total_timesteps:
            if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                return
            iteration += 1
            self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
            self.train()
            only_rollout = iteration == 1 and self.num_timesteps >= total_timesteps
            if only_rollout and self.last_update and self.last_update.verdict == Verdict.INITIAL:
                self._record(self.learner.keep_untested(self.last_update))
            if log_interval and iteration % log_interval == 0:
                self.dump_logs(iteration)

    @contextmanager
    def accepted_policy(self) -> Iterator[None]:
        """Inside a callback, set aside the trial that is playing, so as to save or evaluate the accepted policy."""
        self.learner.withdraw()
        try:
            yield
        finally:
            self.learner.reinstate()

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """From an observation in the environment's own space to an action in its own space."""
        action, state = super().predict(self.adapter.observation(observation), state, episode_start, deterministic)
        return self.adapter.action(action), state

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
        if not self.keeps_n_steps:
            self.n_steps = steps_for(env.num_envs, self.current_settings())
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        self._make_buffer()
        if self._learner:
            self._learner.withdraw()
            self._learner.forget()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        source = load_path_or_dict
        if not isinstance(source, dict) and is_ours(source := located(source)):
            source = self.get_parameters() | {"policy": read_archive(source, "model")["weights"]}
        super().set_parameters(source, exact_match, self.device if device == "auto" else device)
        if self._learner:
            self._learner.forget()

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write the policy with its normalisation and settings, as data. A path is replaced atomically."""
        if include:
            raise ValueError(f"A STRO model file holds a fixed list of entries, so it cannot include {list(include)}.")
        save_model(self, path)

    @classmethod
    def load(
        cls,
        path: Source,
        env: GymEnv | None = None,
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
        return load_model(cls, located(path), env, device, trusted, custom_objects or {}, kwargs)
