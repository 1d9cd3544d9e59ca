"""The baselines' settings: defaults, limits and help in one place. This module loads without torch."""

from typing import Annotated

from pydantic import Field

from stro.settings.schemas import NonNegative, Settings
from stro.trust_region.options import Count, Number, Positive


class BaselineSettings(Settings):
    """Both baselines"""

    normalize: bool = Field(True, description="standardise observations and scale rewards, with VecNormalize")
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


class TrpoSettings(BaselineSettings):
    """TRPO"""

    learning_rate: Positive = Field(1e-3, description="the critic's")
    batch_size: Annotated[Count, Field(ge=2)] = Field(128, description="the critic's minibatch")
    n_critic_updates: Count = Field(20, description="the critic's passes over each rollout")
    target_kl: Positive = Field(0.01, description="KL radius, averaged over action dimensions")
    cg_max_steps: Count = Field(25, description="most CG iterations")
    cg_damping: NonNegative = Field(0.1, description="added to the Fisher matrix")
    sub_sampling_factor: Count = Field(1, description="the policy step uses every n-th sample")
