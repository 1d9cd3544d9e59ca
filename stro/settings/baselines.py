"""The baselines' settings: defaults, limits and help in one place. This module loads without torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stro.settings.schemas import MAX_ENVS, NonNegative, Settings, Widths
from stro.trust_region.options import Count, Integer, Number, Positive, Share


class BaselineSettings(Settings):
    """Every baseline"""

    normalize: bool | Literal["floats"] = Field(
        True, description="VecNormalize, for observations and rewards; floats leaves integers alone"
    )
    linear_decay: bool = Field(False, description="let the learning rate, and PPO's clip range, fall to 0")


class PpoSettings(BaselineSettings):
    """PPO"""

    learning_rate: Positive = Field(3e-4, description="Adam's")
    batch_size: Annotated[Count, Field(ge=2)] = Field(64, description="minibatch")
    n_epochs: Count = Field(10, description="passes over each rollout")
    clip_range: Positive = Field(0.2, description="of the probability ratio")
    ent_coef: Number = Field(0.0, description="entropy bonus")
    vf_coef: NonNegative = Field(0.5, description="weight of the value loss")
    max_grad_norm: Positive = Field(0.5, description="gradient clipping")
    target_kl: Positive | None = Field(None, description="stop the epochs past 1.5 times this KL")
    lstm_size: Annotated[Count, Field(le=4096)] = Field(64, description="units of each LSTM, with memory: lstm")


class TrpoSettings(BaselineSettings):
    """TRPO"""

    learning_rate: Positive = Field(1e-3, description="the critic's")
    batch_size: Annotated[Count, Field(ge=2)] = Field(128, description="the critic's minibatch")
    n_critic_updates: Count = Field(20, description="the critic's passes over each rollout")
    target_kl: Positive = Field(0.01, description="KL radius, averaged over action dimensions")
    cg_max_steps: Count = Field(25, description="most CG iterations")
    cg_damping: NonNegative = Field(0.1, description="added to the Fisher matrix")
    sub_sampling_factor: Count = Field(1, description="the policy step uses every n-th sample")


SAC_WIDTHS = (256, 256)  # SB3's
# SAC inherits these, and has no use for them.
NOT_FOR_SAC = ("gae_lambda", "log_std_init", "ortho_init", "use_sde", "sde_sample_freq")


class SacSettings(BaselineSettings):
    """SAC"""

    n_envs: Annotated[Count, Field(le=MAX_ENVS)] = Field(1, description="copies of the environment")
    n_steps: Count = Field(100, description="steps of each copy between rows of updates.csv; not n-step returns")
    gamma: Share = Field(0.99, description="discount")
    net_arch: Widths | None = Field(None, description="hidden layers; null is [256, 256]")
    activation: Literal["tanh", "relu"] = Field("relu", description="of the hidden layers")
    cnn: Literal["nature"] = Field("nature", description="the network for images")
    normalize: bool | Literal["floats"] = Field(
        False, description=BaselineSettings.model_fields["normalize"].description
    )
    learning_rate: Positive = Field(3e-4, description="Adam's")
    buffer_size: Count = Field(1_000_000, description="steps that the replay holds")
    learning_starts: Annotated[Integer, Field(ge=0)] = Field(100, description="steps of random actions at the start")
    batch_size: Count = Field(256, description="minibatch")
    tau: Annotated[Positive, Field(le=1)] = Field(0.005, description="rate at which the target critics follow")
    train_freq: Count = Field(1, description="steps of each copy between updates")
    gradient_steps: Count | Literal[-1] = Field(-1, description="in each update; -1 is one for each step played")
    ent_coef: NonNegative | Literal["auto"] = Field("auto", description="entropy bonus; auto aims at target_entropy")
    target_entropy: Number | Literal["auto"] = Field("auto", description="auto is minus the number of actions")

    @model_validator(mode="after")
    def _only_its_own(self) -> Self:
        if key := next((key for key in NOT_FOR_SAC if getattr(self, key) != Settings.model_fields[key].default), None):
            raise ValueError(f"SAC does not use {key} here. Leave it out")
        return self
