"""The local model that the subproblem maximises, as a function of the network's outputs."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stro.trust_region.families import Family
from stro.trust_region.network import Inputs, Rows, take

# One unlikely action must not decide the step.
MAX_LOG_RATIO = 2.0
ALL = slice(None)


@dataclass(frozen=True)
class ValueTerm:
    """For a critic that shares weights with the policy, and whose value is the last column of the outputs."""

    targets: Tensor
    spread: float  # the unit in which the value's errors and moves are measured
    weight: float
    radius: float
    level: float  # the mean error, which `targets` leave out


@dataclass(frozen=True)
class BoundsTerm:
    """Pulls a Gaussian's mean back towards the action range. Outside it, clipping leaves no gradient to follow."""

    low: Tensor
    high: Tensor
    weight: Tensor  # of half the squared excess, for each action


@dataclass
class LocalModel:
    """L = mean(π/π_k · advantage) + ent_coef·entropy, less barrier·KL(uniform ‖ π) and the `bounds` and `value` terms.

    `reference` holds the incumbent's outputs. `advantages` are centred and scaled, and carry the importance
    weights of samples that another policy collected.
    """

    family: Family
    inputs: Inputs
    actions: Tensor
    advantages: Tensor
    reference: Tensor
    ent_coef: float = 0.0
    value: ValueTerm | None = None
    bounds: BoundsTerm | None = None
    unit: float = 1.0  # the reward that an advantage of 1 stands for
    newest: slice = field(default_factory=lambda: ALL)  # the rows that a free log-std learns from
    offsets: Tensor | None = None  # added to the network's outputs, to rule actions out
    barrier: float = 0.0
    reference_log_prob: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.reference_log_prob = self.family.log_prob(self.reference, self.actions)

    def __len__(self) -> int:
        return len(self.actions)

    def subset(self, rows: Rows) -> "LocalModel":
        if isinstance(rows, slice) and rows == ALL:
            return self
        return replace(
            self,
            offsets=None if self.offsets is None else self.offsets[rows],
            inputs=take(self.inputs, rows),
            actions=self.actions[rows],
            advantages=self.advantages[rows],
            reference=self.reference[rows],
            value=self.value and replace(self.value, targets=self.value.targets[rows]),
        )

    def _masked(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        return outputs if self.offsets is None else outputs + self.offsets[rows]

    def entropies(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        return self.family.entropy(self._masked(outputs, rows))

    def gains(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        """Each sample's predicted gain over the incumbent, (π/π_k − 1)·advantage."""
        log_prob = self.family.log_prob(self._masked(outputs, rows), self.actions[rows])
        return (log_prob - self.reference_log_prob[rows]).clamp(max=MAX_LOG_RATIO).expm1() * self.advantages[rows]

    def terms(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        """Each sample's share of L."""
        terms = self.gains(outputs, rows)
        if self.ent_coef:
            terms = terms + self.ent_coef * self.entropies(outputs, rows)
        if self.barrier:
            uniform, family = outputs.detach().clone(), self.family
            uniform[:, family.n_normal : family.width - family.n_normal] = 0
            terms = terms - self.barrier * self.divergence(uniform, outputs, rows)
        if self.bounds:
            mean = self.family.split(outputs)[0]
            terms = terms - 0.5 * (mean - mean.clamp(self.bounds.low, self.bounds.high)).square() @ self.bounds.weight
        if self.value:
            error = (outputs[:, -1] - self.value.targets[rows]) / self.value.spread
            terms = terms - 0.5 * self.value.weight * error.square()
        return terms

    def objective(self, outputs: Tensor) -> float:
        return float(self.terms(outputs).mean())

    @torch.enable_grad()
    def slopes(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        """The gradient of L in the given rows of the outputs."""
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(self.terms(outputs, rows).sum() / len(self), outputs)[0]

    def kl(self, outputs: Tensor, old: Tensor | None = None) -> float:
        """From the incumbent, or from the `old` outputs."""
        return float(self.family.kl(self.reference if old is None else self._masked(old), self._masked(outputs)).mean())

    def value_moves(self, old: Tensor, new: Tensor) -> Tensor:
        """The KL between unit normals around the old and the new value, in units of its spread."""
        if self.value is None:
            return new.new_zeros(len(new))
        return 0.5 * ((new[:, -1] - old[:, -1]) / self.value.spread).square()

    def divergence(self, old: Tensor, new: Tensor, rows: slice = ALL) -> Tensor:
        """The distance whose curvature preconditions the step: policy and shared value together."""
        return self.family.kl(self._masked(old, rows), self._masked(new, rows)) + self.value_moves(old, new)

    def score(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Turn unit noise of the outputs' shape into vectors whose covariance is the curvature of `divergence`."""
        policy = self.family.fisher_root(self._masked(outputs), noise[:, : self.family.width])
        return torch.cat([policy, noise[:, -1:] / self.value.spread], 1) if self.value else policy


class LinearModel(LocalModel):
    """Here `advantages` have the outputs' shape, and hold the gradient of each state's gain in its outputs."""

    def __post_init__(self) -> None:
        """No action is scored."""

    def gains(self, outputs: Tensor, rows: slice = ALL) -> Tensor:
        return torch.linalg.vecdot(outputs - self.reference[rows], self.advantages[rows])
