"""Each algorithm's settings: defaults, limits and help in one place. This module loads without torch."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from stro.errors import InputError, suggestion
from stro.settings.presets import preset_values
from stro.simulation.survey import Task
from stro.trust_region.options import Count, CriticOptions, Number, Options, Positive, Share, StepOptions
from stro.trust_region.ratio import RadiusRule

MAX_ENVS = 4096
MLP_WIDTHS = (64, 64)  # SB3's
Widths = Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)]
NonNegative = Annotated[Number, Field(ge=0)]


class Settings(Options):
    """What the three algorithms share."""

    n_envs: Annotated[Count, Field(le=MAX_ENVS)] = Field(8, description="copies of the environment")
    n_steps: Count = Field(64, description="steps of each copy in one rollout")
    gamma: Share = Field(0.995, description="discount")
    gae_lambda: Share = Field(0.95, description="GAE's trade of bias against variance")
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
    use_sde: bool = Field(False, description="state-dependent exploration (gSDE)")
    sde_sample_freq: Annotated[int, Field(ge=-1)] = Field(-1, description="steps between draws of gSDE's noise")

    @model_validator(mode="after")
    def _two_samples(self) -> Self:
        if self.n_envs * self.n_steps < 2:
            raise ValueError("n_steps must be at least 2 with a single environment: one sample has no spread")
        return self


class StroSettings(CriticOptions, StepOptions, Settings):
    ent_coef: Number = Field(0.0, description="entropy bonus, against advantages of unit variance")
    entropy_floor: Share = Field(0.0, description="share of the most entropy that discrete actions keep; falls to 0")
    normalize: bool | None = Field(None, description="standardise observations; null does unless a network is custom")
    mu: Positive = Field(0.15, description="initial μ in radius = μ·‖∇L‖")
    mu_min: Positive = Field(0.06, description="least μ")
    mu_max: Positive = Field(0.3, description="greatest μ")
    anneal: Annotated[Number, Field(ge=0, lt=1)] = Field(0.9, description="share of the radius gone by the last step")
    bounds_pull: NonNegative = Field(0.3, description="pull on a mean that lies outside the action range")
    fixed_radius: Positive | None = Field(None, description="a constant KL radius, in place of μ·‖∇L‖")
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
    value_radius: Positive = Field(0.1, description="how far a value that shares the policy's weights moves in a step")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.mu_min <= self.mu <= self.mu_max:
            raise ValueError(f"mu ({self.mu}) must lie between mu_min ({self.mu_min}) and mu_max ({self.mu_max})")
        if self.accept_ratio > self.expand_ratio:
            raise ValueError(f"accept_ratio ({self.accept_ratio}) must not exceed expand_ratio ({self.expand_ratio})")
        return self

    @property
    def radius_rule(self) -> RadiusRule:
        factors = self.mu_expand, self.mu_ease, self.mu_shrink
        return RadiusRule(self.accept_ratio, self.expand_ratio, *factors, self.mu_min, self.mu_max)


class BaselineSettings(Settings):
    normalize: bool = Field(True, description="standardise observations and scale rewards, with VecNormalize")
    linear_decay: bool = Field(False, description="let the learning rate, and PPO's clip range, fall to 0")


class PpoSettings(BaselineSettings):
    learning_rate: Positive = Field(3e-4, description="Adam's")
    batch_size: Annotated[Count, Field(ge=2)] = Field(64, description="minibatch")
    n_epochs: Count = Field(10, description="passes over each rollout")
    clip_range: Positive = Field(0.2, description="of the probability ratio")
    ent_coef: Number = Field(0.0, description="entropy bonus")
    vf_coef: NonNegative = Field(0.5, description="weight of the value loss")
    max_grad_norm: Positive = Field(0.5, description="gradient clipping")
    target_kl: Positive | None = Field(None, description="stop the epochs past 1.5 times this KL")


class TrpoSettings(BaselineSettings):
    learning_rate: Positive = Field(1e-3, description="the critic's")
    batch_size: Annotated[Count, Field(ge=2)] = Field(128, description="the critic's minibatch")
    n_critic_updates: Count = Field(20, description="the critic's passes over each rollout")
    target_kl: Positive = Field(0.01, description="KL radius, averaged over action dimensions")
    cg_max_steps: Count = Field(25, description="most CG iterations")
    cg_damping: NonNegative = Field(0.1, description="added to the Fisher matrix")
    sub_sampling_factor: Count = Field(1, description="the policy step uses every n-th sample")


SETTINGS: dict[str, type[Settings]] = {"stro": StroSettings, "ppo": PpoSettings, "trpo": TrpoSettings}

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
        return f"There is no setting {key!r}.{suggestion(key, [*kind.model_fields, *also_known])}"
    return f"{key} is {value!r:.80}: {reason[0].lower()}{reason[1:]}." if key else f"{reason}."


def validated(kind: type[Model], values: Mapping[str, Any], also_known: Iterable[str] = ()) -> Model:
    """`kind` made from `values`, or an InputError that names each fault."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(" ".join(_explain(problem, kind, also_known) for problem in error.errors()[:4])) from None


def steps_for(n_envs: float, settings: Settings) -> int:
    """The `n_steps` that keeps a rollout's size with another number of environments, and is not too short for GAE."""
    return max(round(settings.n_envs * settings.n_steps / n_envs), min(settings.n_steps, 8))


def resolve(algo: str, given: Mapping[str, Any], preset: str, task: Task, also_known: Iterable[str] = ()) -> Any:
    """Defaults, then the preset, then `given`. What is not given follows what is."""
    kind = SETTINGS[algo]
    values = preset_values(preset, algo, task)
    base = kind.model_validate(values)
    if isinstance(n_envs := given.get("n_envs"), int | float) and 1 <= n_envs <= MAX_ENVS:
        values["n_steps"] = steps_for(n_envs, base)
    if isinstance(base, StroSettings) and isinstance(mu := given.get("mu"), int | float) and mu > 0:
        values |= {"mu_min": base.mu_min * mu / base.mu, "mu_max": base.mu_max * mu / base.mu}
    return validated(kind, values | dict(given), also_known)
