"""The settings of the subproblem and of the critic's fit. This module loads without torch."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = Annotated[float, BeforeValidator(_no_boolean)]
Integer = Annotated[int, BeforeValidator(_no_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=1)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StepOptions(Options):
    """The policy's step"""

    preconditioner: Literal["kfac", "cg", "kfac_cg", "auto"] = Field(
        "kfac", description="K-FAC, CG on exact Fisher products, or both; auto is both for a small MLP, else K-FAC"
    )
    damping: Positive = Field(0.1, description="added to the policy's Fisher matrix")
    cg_iterations: Count = Field(10, description="most CG iterations for one direction")
    curvature_memory: Annotated[Number, Field(ge=0, lt=1)] = Field(0.5, description="weight of the past in K-FAC")
    curvature_interval: Count = Field(4, description="updates between refreshes of K-FAC")
    curvature_samples: Count = Field(512, description="samples in each refresh of K-FAC")
    probe_samples: Count = Field(1024, description="samples that measure the curvature along a direction")
    inner_steps: Count = Field(1, description="most steps in one subproblem")
    minibatch_size: Count | None = Field(None, description="samples in an inner step's gradient; null takes all")
    std_rate: Annotated[Number, Field(ge=0)] = Field(0.4, description="the log-std's multiplier over the mean's")
    std_share: Annotated[Number, Field(ge=0, lt=1)] = Field(0.1, description="the log-std's share of the radius")


class CriticOptions(Options):
    """The critic"""

    critic_steps: Count | None = Field(None, description="in each iteration; null is 8, or 3 for a wide critic")
    critic_window: Annotated[Integer, Field(ge=0)] = Field(
        8192, description="recent samples that the critic learns from"
    )
    critic_segment: Count = Field(64, description="consecutive steps that each of the critic's targets may look ahead")
    critic_lambda: Share = Field(0.97, description="λ of the critic's TD(λ) targets")
    critic_average: Annotated[Number, Field(ge=0, lt=1)] = Field(0.7, description="weight of the past in its averaging")
    critic_minibatch: Count = Field(512, description="samples in each of the critic's steps")
    critic_damping: Positive = Field(0.01, description="added to the critic's Gauss-Newton matrix")
    critic_rate: Annotated[Positive, Field(le=1)] = Field(0.3, description="share taken of the critic's best step")
