"""The bridge to a policy with memory, which is any subclass of sb3-contrib's recurrent policy.

Each row that it reads is a dict: the observed data, the `memory` with which the policy met them, and a `serial`
number, which is one more than that of the step before in the same episode. So any batch of rows can be put back in
order. A chain of rows starts from the memory stored with its first, and gradients flow along it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import Tensor

from stro.agent.policies.bridge import Bridge, close
from stro.agent.policies.distributions import candidates
from stro.agent.policies.views import ModuleView
from stro.errors import InputError
from stro.trust_region.network import Inputs, count, take

MAX_CHAIN = 32
OBSERVED = ".observed"  # no key of an observation has a dot


class Chains(NamedTuple):
    rows: Tensor  # (chains, length): the row at each place. A short chain repeats its last
    places: Tensor  # of each row, in `rows` flattened


@lru_cache(maxsize=4)  # a step makes several passes over one batch
def chains_of(serials: Tensor) -> Chains:
    numbers, which = serials.unique(return_inverse=True)
    index = torch.arange(len(numbers), device=serials.device)
    age = index - (index * (numbers.diff(prepend=numbers[:1]) != 1)).cummax(0).values
    position = age % MAX_CHAIN
    chain, length = (position == 0).cumsum(0) - 1, int(position.max()) + 1
    grid = index.new_zeros(int(chain[-1]) + 1, length).index_put_((chain, position), index).cummax(1).values
    row_of = torch.empty_like(index).scatter_(0, which, torch.arange(len(which), device=serials.device))
    return Chains(row_of[grid], (chain * length + position)[which])


def as_states(memory: Tensor) -> RNNStates:
    """From shape (rows, 4, layers, size)."""
    hidden, cell, critic_hidden, critic_cell = memory.permute(1, 2, 0, 3).contiguous()
    return RNNStates((hidden, cell), (critic_hidden, critic_cell))


def as_memory(states: RNNStates) -> Tensor:
    return torch.stack([*states.pi, *states.vf]).permute(2, 0, 1, 3)


class RecurrentBridge(Bridge):
    policy: Any

    def __init__(self, policy: Any, example: Inputs) -> None:
        layers, _, size = policy.lstm_hidden_state_shape
        self.device, self.memory_shape = policy.device, (4, layers, size)
        super().__init__(policy, self.tensors(example))

    def tensors(self, observations: Any) -> Any:
        """Plain observations are taken to begin episodes."""
        found = super().tensors(observations)
        if isinstance(found, dict) and found.keys() == {OBSERVED, "memory", "serial"}:
            return found
        serials = 2 * torch.arange(count(found), device=self.device)
        memory = torch.zeros(len(serials), *self.memory_shape, device=self.device)
        return {OBSERVED: found, "memory": memory, "serial": serials}

    def _describe(self) -> None:
        with torch.no_grad():
            for self.family, self.read in candidates(self.step(self._example)[1], self.policy.action_space):  # noqa: B020
                if self.describes(self._example):
                    return
        raise InputError(f"{type(self.policy).__name__} acts by other probabilities than its get_distribution gives.")

    def _alone(self, inputs: Any) -> tuple[Inputs, RNNStates, Tensor]:
        return inputs[OBSERVED], as_states(inputs["memory"]), inputs["memory"].new_zeros(len(inputs["memory"]))

    def step(self, inputs: Any) -> tuple[Tensor, Any, Tensor, Tensor]:
        """`forward` for each row alone: the actions, their distribution and log-probabilities, and the next memory."""
        actions, _, log_probs, states = self.policy(*self._alone(inputs))
        return actions, self.policy.action_dist, log_probs, as_memory(states)

    @torch.no_grad()
    def describes(self, observations: Any) -> bool:
        some: Any = take(observations, slice(16))
        actions, _, log_probs, _ = self.step(some)
        outputs = self.outputs(some | {"serial": 2 * torch.arange(len(actions), device=self.device)})
        return close(self.family.log_prob(outputs, actions.reshape(len(actions), -1).float()), log_probs)

    def observed(self, inputs: Any) -> Inputs:
        return inputs[OBSERVED]

    def _along_chains(self, inputs: Any, method: Callable[[Inputs, RNNStates, Tensor], Tensor]) -> Tensor:
        rows, places = chains_of(inputs["serial"])
        states, starts = as_states(inputs["memory"][rows[:, 0]]), inputs["memory"].new_zeros(rows.numel())
        return method(take(inputs[OBSERVED], rows.flatten()), states, starts)[places]

    def outputs(self, observations: Inputs) -> Tensor:
        def outputs(observed: Inputs, states: RNNStates, starts: Tensor) -> Tensor:
            return self.read(self.policy.get_distribution(observed, states.pi, starts)[0])

        return self._along_chains(observations, outputs)

    def values(self, observations: Inputs) -> Tensor:
        def values(observed: Inputs, states: RNNStates, starts: Tensor) -> Tensor:
            return self.policy.predict_values(observed, states.vf, starts).reshape(-1, 1)

        return self._along_chains(observations, values)

    def _module_view(self, forward: Callable[[Inputs], Tensor], moved: list[str]) -> ModuleView:
        view = super()._module_view(forward, moved)
        view.network.separable, view.network.chunk = False, 2**62
        return view
