"""STRO's settings, and those it shares: defaults, limits and help. This module loads without torch."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from stro.errors import InputError, suggestion
from stro.trust_region.options import Count, CriticOptions, Integer, Number, Options, Positive, Share, StepOptions
from stro.trust_region.ratio import RadiusRule

MAX_ENVS = 4096
MLP_WIDTHS = (64, 64)  # SB3's
Widths = Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)]
NonNegative = Annotated[Number, Field(ge=0)]


class RolloutOptions(Options):
    """Rollouts and returns"""

    n_envs: Annotated[Count, Field(le=MAX_ENVS)] = Field(8, description="copies of the environment")
    n_steps: Count = Field(64, description="steps of each copy in one rollout")
    gamma: Share = Field(0.995, description="discount")
    gae_lambda: Share = Field(0.95, description="GAE's trade of bias against variance")
    sde_sample_freq: Annotated[Integer, Field(ge=-1)] = Field(-1, description="steps between draws of gSDE's noise")
    masks: bool | Literal["auto"] = Field(
        False, description="play only allowed actions; auto does if the env has masks"
    )

    @model_validator(mode="after")
    def _two_samples(self) -> Self:
        if self.n_envs * self.n_steps < 2:
            raise ValueError("n_steps must be at least 2 with a single environment: one sample has no spread")
        return self


class NetworkOptions(Options):
    """The networks"""

    net_arch: Widths | None = Field(None, description="hidden layers; null is [64, 64], or none after a CNN")
    critic_arch: Widths | None = Field(None, description="the critic's hidden layers; null follows net_arch")
    activation: Literal["tanh", "relu"] = Field(
        "tanh", description="of the hidden layers; STRO's critic always uses relu"
    )
    cnn: Literal["small", "nature"] = Field("small", description="the network for images")
    ortho_init: bool = Field(True, description="orthogonal initial weights")
    log_std_init: Annotated[Number, Field(ge=-20, le=20)] | None = Field(
        None, description="initial log std of continuous actions; null is a quarter of their range"
    )
    memory: Literal["none", "lstm"] = Field("none", description="lstm lets the policy remember its episode")
    use_sde: bool = Field(False, description="state-dependent exploration (gSDE)")


class Settings(NetworkOptions, RolloutOptions):
    """What the three algorithms share."""


class SurrogateOptions(Options):
    """The surrogate"""

    surrogate: Literal["sampled", "learned", "auto"] = Field(
        "sampled",
        description="sampled uses the last rollout, and learned a Q of all samples; auto is learned while that suits",
    )
    replay_size: Annotated[Count, Field(ge=10_000)] = Field(
        1_000_000, description="most samples that the learned Q is fitted to; they never take more than 1 GiB"
    )
    replays: Annotated[Count, Field(le=1024)] = Field(16, description="samples that Q is fitted to, for each new one")
    look_ahead: Annotated[Count, Field(le=64)] = Field(3, description="real rewards in each of Q's targets")


class ObjectiveOptions(Options):
    """Exploration and inputs"""

    ent_coef: Number = Field(0.0, description="entropy bonus, against advantages of unit variance")
    exploration: NonNegative = Field(0.0, description="pull that keeps every discrete action in play; it anneals")
    entropy_floor: Share = Field(0.0, description="share of the most entropy that discrete actions keep; falls to 0")
    bounds_pull: NonNegative = Field(0.3, description="pull on a mean that lies outside the action range")
    normalize: bool | None = Field(None, description="standardise observations; null does unless a network is custom")


class RadiusOptions(Options):
    """The radius"""

    mu: Positive = Field(0.15, description="initial μ in radius = μ·‖∇L‖; its bounds follow it unless you set them")
    mu_min: Positive = Field(0.06, description="least μ")
    mu_max: Positive = Field(0.3, description="greatest μ")
    anneal: Annotated[Number, Field(ge=0, lt=1)] = Field(0.9, description="share of the radius gone by the last step")
    fixed_radius: Positive | None = Field(None, description="a constant KL radius, in place of μ·‖∇L‖")
    value_radius: Positive = Field(0.1, description="how far a value that shares the policy's weights moves in a step")
    min_shared_norm: Positive = Field(0.2, description="the least that ‖∇L‖ counts as, with a shared value")

    @model_validator(mode="after")
    def _mu_in_bounds(self) -> Self:
        if not self.mu_min <= self.mu <= self.mu_max:
            raise ValueError(f"mu ({self.mu}) must lie between mu_min ({self.mu_min}) and mu_max ({self.mu_max})")
        return self


class RatioOptions(Options):
    """The ratio test"""

    first_rollout: Annotated[Count, Field(ge=2)] | None = Field(
        None, description="samples in the first rollouts, which then grow; giving n_steps turns that off"
    )
    estimator: Literal["paired", "episodes"] = Field("paired", description="how a trial's actual gain is measured")
    ratio_test: bool = Field(True, description="false accepts every finite trial")
    use_sigma: bool = Field(True, description="allow for sampling noise in the ratio")
    accept_ratio: Number = Field(-0.2, description="β0: the least ratio that is accepted")
    expand_ratio: Number = Field(0.0, description="β1: the least ratio at which μ grows")
    mu_expand: Annotated[Number, Field(ge=1)] = Field(1.2, description="γ1: μ's factor from β1 up")
    mu_ease: Annotated[Positive, Field(le=1)] = Field(0.8, description="γ2: μ's factor between β0 and β1")
    mu_shrink: Annotated[Positive, Field(le=1)] = Field(0.6, description="γ3: μ's factor on a rejection")
    max_rejections: Annotated[Count, Field(le=32)] = Field(4, description="rejections in a row that end a streak")
    forced_acceptance: bool = Field(True, description="accept a streak's best trial; false only drops old rollouts")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.accept_ratio > self.expand_ratio:
            raise ValueError(f"accept_ratio ({self.accept_ratio}) must not exceed expand_ratio ({self.expand_ratio})")
        return self


class StroSettings(
    CriticOptions, StepOptions, RatioOptions, RadiusOptions, ObjectiveOptions, SurrogateOptions, Settings
):
    @property
    def first_steps(self) -> int | None:
        """`first_rollout` in steps of each environment, and not too short for GAE."""
        return self.first_rollout and max(self.first_rollout // self.n_envs, 8)

    @property
    def radius_rule(self) -> RadiusRule:
        factors, bounds = (self.mu_expand, self.mu_ease, self.mu_shrink), (self.mu_min, self.mu_max)
        return RadiusRule(self.accept_ratio, self.expand_ratio, *factors, *bounds, self.anneal, self.fixed_radius)


# A model is built from these, so they cannot change afterwards.
BUILT_IN = {*NetworkOptions.model_fields, "normalize", "surrogate", "replay_size"}
# Settings of earlier releases, each with the value that now always holds.
REMOVED = {"step_rule": "measured", "critic_step_rule": "measured", "gain_tolerance": 1e-4, "entropy_tolerance": 0.05}

PPO_COUNTERPARTS = {
    "learning_rate": "mu, which scales the trust region; the radius then adapts itself, and `anneal` is its schedule",
    "clip_range": "mu, which scales the trust region",
    "max_grad_norm": "mu_max, since the trust region bounds every step",
    "target_kl": "fixed_radius, a constant bound on the KL; leave it out to let the radius adapt",
    "batch_size": "minibatch_size; by default a step uses the whole rollout",
    "n_epochs": "inner_steps; the default of 1 works best",
    "vf_coef": "value_radius for a shared network, and critic_rate otherwise",
    "clip_range_vf": "value_radius for a shared network, and critic_rate otherwise",
    "normalize_advantage": "mu, which always applies to normalised advantages",
}

Model = TypeVar("Model", bound=Options)


def _explain(problem: Mapping[str, Any], kind: type[Options], also_known: Iterable[str]) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "extra_forbidden":
        if kind is StroSettings and key in PPO_COUNTERPARTS:
            return f"{key} is a setting of PPO's. STRO's counterpart is {PPO_COUNTERPARTS[key]}."
        if key in REMOVED:
            return f"The setting {key} has been removed, and is always {REMOVED[key]}. Leave it out."
        return f"There is no setting {key!r}.{suggestion(key, [*kind.model_fields, *also_known])}"
    return f"{key} is {value!r:.80}: {reason[0].lower()}{reason[1:]}." if key else f"{reason}."


def validated(kind: type[Model], values: Mapping[str, Any], also_known: Iterable[str] = ()) -> Model:
    """`kind` made from `values`, or an InputError that names each fault."""
    try:
        return kind.model_validate({key: v for key, v in values.items() if key not in REMOVED or REMOVED[key] != v})
    except ValidationError as error:
        raise InputError(" ".join(_explain(problem, kind, also_known) for problem in error.errors()[:4])) from None


def steps_for(n_envs: float, settings: Settings) -> int:
    """The `n_steps` that keeps a rollout's size with another number of environments, and is not too short for GAE."""
    return max(round(settings.n_envs * settings.n_steps / n_envs), min(settings.n_steps, 8))


def followed(base: Settings, changes: Mapping[str, Any], chosen: Iterable[str], also_known: Iterable[str] = ()) -> Any:
    """`base` with `changes`. Unless the user has chosen them, `n_steps` follows `n_envs`, and μ's bounds follow μ."""
    following: dict[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):  # absent, or a fault that validation will name
        if (n_envs := float(changes["n_envs"])) != base.n_envs:
            following["n_steps"] = steps_for(abs(n_envs), base)
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(base, StroSettings) and 0 < (factor := float(changes["mu"]) / base.mu) < math.inf:
            following |= {"mu_min": base.mu_min * factor, "mu_max": base.mu_max * factor}
            # Rounding must not leave μ outside a bound that it was on.
            following |= {key: changes["mu"] for key in following if key != "n_steps" and getattr(base, key) == base.mu}
    if isinstance(base, StroSettings) and "n_steps" in changes:
        following["first_rollout"] = None
    following = {key: value for key, value in following.items() if key not in chosen}
    return validated(type(base), dict(base) | following | dict(changes), also_known)


def changed(settings: StroSettings, changes: Mapping[str, Any], chosen: Iterable[str]) -> StroSettings:
    """The settings of a model that exists already, with `changes`. `chosen` names those that the user has set."""
    changes = {name: value for name, value in changes.items() if name != "surrogate" or value != "auto"}
    new = followed(settings, changes, chosen)
    if name := next((name for name in sorted(BUILT_IN) if getattr(new, name) != getattr(settings, name)), None):
        raise InputError(
            f"{name} cannot change from {getattr(settings, name)} to {changes[name]}: "
            "the model's networks are built from it. Make a new model."
        )
    return new
