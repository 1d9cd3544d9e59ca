"""What the iteration asks of an estimate of the objective, and of the critic behind it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from stro.agent.collection.batch import Batch, Rollout
from stro.agent.policies.tensors import Weights
from stro.settings.schemas import StroSettings
from stro.trust_region.estimators import Gain
from stro.trust_region.growth import FULL_SIZE
from stro.trust_region.local_model import LocalModel
from stro.trust_region.subproblem import Step


@dataclass(frozen=True)
class Incumbent:
    """The accepted policy, with its own rollout and then those of the trials rejected since, all as it sees them."""

    weights: Weights
    batches: tuple[Batch, ...] = ()


class Surrogate(ABC):
    @property
    def doublings(self) -> tuple[int, int]:
        """Of the first rollout's size: the fewest and the most."""
        return 0, FULL_SIZE

    @property
    @abstractmethod
    def overlaps(self) -> bool:
        """Whether its critic is fitted while the next rollout plays. If not, the fit may borrow the policy."""

    @abstractmethod
    def configure(self, settings: StroSettings) -> None:
        """Go on under other settings, with all that has been learnt."""

    @abstractmethod
    def forget(self) -> None:
        """The environment is another now, so drop any samples that would outlast the next few rollouts."""

    @abstractmethod
    def begin(self, rollout: Rollout) -> None:
        """See a rollout that has no history, before it is valued."""

    @abstractmethod
    def seen_by(self, weights: Weights, rollout: Batch) -> Batch:
        """The rollout as the policy with these weights sees it."""

    @abstractmethod
    def measure(self, seen: Batch, incumbent: Incumbent) -> Gain:
        """A trial's actual gain, from its rollout as the incumbent sees it."""

    @abstractmethod
    def learn(self, rollout: Batch, weights: Weights) -> None:
        """Begin to fit the critic. `weights` give the observation statistics."""

    @abstractmethod
    def at(self, incumbent: Incumbent, progress: float) -> LocalModel:
        """The objective L near the incumbent."""

    @abstractmethod
    def after(self, step: Step, model: LocalModel, weights: Weights) -> Weights:
        """Hear what the subproblem did, and return the trial's weights."""

    @abstractmethod
    def settle(self) -> None:
        """Finish the critic's fit, and give the policy its result."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
