"""Fit a sparse policy to a dense one, on the states that both visit."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from stro.agent.algorithm import STRO
from stro.agent.policies.shortcuts import bridge_for
from stro.optim import ExtraStep
from stro.runs.evaluate import checked_observations
from stro.simulation.masks import mask_reader
from stro.simulation.spaces import has_images
from stro.trust_region.families import Gaussian
from stro.trust_region.module_network import parameters_behind
from stro.trust_region.network import Inputs, join, take

ROUNDS = 20
THINNING_ROUNDS = 12  # the others refit the weights that are left
TEACHER_ROUNDS = 4  # of play, before the first fit
FIRST_PENALTY = 0.02  # as a share of the loss of a policy that ignores the state
# In a round the penalty's logarithm grows by GAIN times the share of zeros that is lacking, and by 1 at most.
GAIN = 20.0
RATE = 0.5  # at ExtraStep's full step length, the loss now and then leaps
# A step that multiplies its own batch's loss by more than this is taken back. It would undo rounds of thinning.
LEAP, SMALL_LOSS = 2.0, 0.01
MAX_STATE_BYTES = 2**28
# An episode's first steps are few and unlike the rest, and a student that fumbles them may never get going.
OPENING_STEPS, OPENING_SHARE = 24, 0.25
# For each round: states played, optimiser steps, and states in a step.
VECTOR_EFFORT = 4096, 400, 256
IMAGE_EFFORT = 1024, 50, 64


class Games:
    """Episodes that go on from one round to the next, or start anew every `length` steps."""

    def __init__(self, model: STRO, env: VecEnv, length: int | None = None) -> None:
        self.env, self.length, self.masks = env, length, mask_reader(env, model.adapter, model.masks)
        self.steps, self._carried = 0, dict[str, Any]()
        self._reset()

    def _reset(self) -> None:
        self.observations, self._starts = self.env.reset(), np.ones(self.env.num_envs, bool)

    def play(self, player: STRO, count: int, deterministic: bool) -> Iterator[tuple[Inputs, Any]]:
        """Each batch of states, with its masks or None."""
        for _ in range(count // self.env.num_envs):
            done = self.steps * self.env.num_envs
            inner = checked_observations(player, self.observations, done - self.env.num_envs)
            allowed = self.masks and self.masks.read(inner, self._starts, self._carried, done)
            yield player.policy.obs_to_tensor(inner)[0], allowed
            self.steps += 1
            actions = player.predict(self.observations, deterministic=deterministic, action_masks=allowed)[0]
            self.observations, _, self._starts, infos = self.env.step(actions)
            if self.masks:
                self.masks.keep(infos.copy, self._carried)
            if self.length and self.steps % self.length == 0:
                self._reset()


class Lessons:
    """States, each with the teacher's action distribution. Past MAX_STATE_BYTES, the oldest make room.

    Added to a policy's outputs, `offsets` rule out the actions that each state's mask forbids.
    """

    def __init__(self, teacher: STRO, env: VecEnv, opening_env: VecEnv) -> None:
        self.teacher = teacher
        self.games, self.openings = Games(teacher, env), Games(teacher, opening_env, OPENING_STEPS)
        inner = checked_observations(teacher, self.games.observations, -env.num_envs)
        self._bridge = bridge_for(teacher.policy, teacher.policy.obs_to_tensor(inner)[0])
        self.states: Any = None
        self.targets = self.offsets = torch.empty(0)
        state_bytes = sum(
            leaf.size * np.dtype(leaf.inner.dtype).itemsize for leaf in teacher.adapter.observation_leaves.values()
        )
        self.capacity = max(MAX_STATE_BYTES // state_bytes, env.num_envs)

    @torch.no_grad()
    def play(self, player: STRO, count: int, deterministic: bool) -> None:
        if player.use_sde:
            player.policy.reset_noise(self.games.env.num_envs)
        count = min(count, self.capacity)
        early = min(int(OPENING_SHARE * count), self.capacity - count)
        played = [*self.games.play(player, count, deterministic), *self.openings.play(player, early, deterministic)]
        states = join([batch for batch, _ in played])
        targets = self._bridge.outputs(states)
        offsets = torch.zeros_like(targets)
        if self.games.masks:
            family: Any = self._bridge.family
            offsets[:, : family.width] = torch.tensor(family.offsets(np.concatenate([masks for _, masks in played])))
        kept = slice(max(len(self.targets) + len(targets) - self.capacity, 0), None)
        self.targets, self.offsets = torch.cat([self.targets[kept], targets]), torch.cat([self.offsets[kept], offsets])
        self.states = states if self.states is None else join([take(self.states, kept), states])


class Student:
    """`weights` are the matrices and kernels that the action depends on. Biases are fitted, but never removed."""

    def __init__(self, model: STRO, example: Inputs) -> None:
        self.bridge = bridge_for(model.policy, example)
        noise = getattr(model.policy, "log_std", None)
        fitted = [p for p in parameters_behind(self.bridge.outputs(example), model.policy) if p is not noise]
        self.weights, self.biases = [p for p in fitted if p.ndim > 1], [p for p in fitted if p.ndim <= 1]
        self.size = sum(weight.numel() for weight in self.weights)

    @property
    def zeros(self) -> int:
        return sum(int((weight == 0).sum()) for weight in self.weights)

    def loss(self, states: Inputs, targets: Tensor, offsets: Tensor) -> Tensor:
        """The mean KL(teacher ‖ student). Means that are both well past the same action bound count as equal."""
        family, policy, outputs = self.bridge.family, self.bridge.policy, self.bridge.outputs(states)
        if isinstance(family, Gaussian) and isinstance(policy.action_space, spaces.Box) and not policy.squash_output:
            (wanted, wanted_log_std), (mean, log_std) = family.split(targets), family.split(outputs)
            low = torch.tensor(policy.action_space.low.ravel()).float() - wanted_log_std.exp()
            high = torch.tensor(policy.action_space.high.ravel()).float() + wanted_log_std.exp()
            mean = torch.where(wanted > high, mean.minimum(high), torch.where(wanted < low, mean.maximum(low), mean))
            targets, outputs = torch.cat([wanted.clamp(low, high), wanted_log_std], 1), torch.cat([mean, log_std], 1)
        return family.kl(targets + offsets, outputs + offsets).mean()

    @torch.no_grad()
    def first_penalty(self, targets: Tensor, offsets: Tensor) -> float:
        blind_loss = self.bridge.family.kl(targets + offsets, targets.mean(0) + offsets).mean().clamp(min=0)
        return FIRST_PENALTY * float(blind_loss / sum(weight.abs().sum() for weight in self.weights))

    def optimizer(self, penalty: float) -> ExtraStep:
        groups: list[dict[str, Any]] = [{"params": self.weights}, {"params": self.biases, "weight": 0}]
        return ExtraStep(groups, penalty, RATE)

    def step(self, optimizer: ExtraStep, lessons: Lessons, batch_size: int) -> None:
        rows = torch.randint(len(lessons.targets), (batch_size,))
        batch = take(lessons.states, rows), lessons.targets[rows], lessons.offsets[rows]

        def closure() -> Tensor:
            loss = self.loss(*batch)
            loss.backward()
            return loss.detach()

        fitted: list[Tensor] = [*self.weights, *self.biases]
        kept, before = [p.detach().clone() for p in fitted], optimizer.step(closure)
        with torch.no_grad():
            if not self.loss(*batch) <= LEAP * (before + SMALL_LOSS):
                torch._foreach_copy_(fitted, kept)

    @torch.no_grad()
    def fix_zeros(self, count: int) -> None:
        """Zero the `count` smallest weights, and keep every gradient from them."""
        kept = torch.ones(self.size)
        kept[torch.cat([weight.abs().flatten() for weight in self.weights]).argsort(stable=True)[:count]] = 0
        for weight, part in zip(self.weights, kept.split([w.numel() for w in self.weights]), strict=True):
            weight.mul_(mask := part.view(weight.shape))
            weight.register_hook(mask.mul)


def _thinned(progress: float) -> float:
    """The share of the final zeros that is due: quickly at first, while weights are spare, and all of them by 80%."""
    return 1 - max(1 - progress / 0.8, 0) ** 2


def distil(model: STRO, lessons: Lessons, sparsity: float, watch: Callable[[float], None]) -> tuple[int, int]:
    """Thin out `model`, a copy of the teacher. Returns its counts of zeros and weights. `watch` hears the share done.

    An l1 penalty is steered so that the zeros grow to `sparsity`. They are then fixed, and the rest is refitted with
    no penalty. After each round the student plays and the teacher labels its states, so it learns to mend its own
    mistakes (DAgger).
    """
    states, steps, batch_size = IMAGE_EFFORT if has_images(model.observation_space) else VECTOR_EFFORT
    for number in range(TEACHER_ROUNDS):
        lessons.play(lessons.teacher, states, deterministic=number % 2 == 1)
    student = Student(model, take(lessons.states, slice(2)))
    optimizer = student.optimizer(student.first_penalty(lessons.targets, lessons.offsets))
    for number in range(ROUNDS):
        if number == THINNING_ROUNDS:
            student.fix_zeros(int(np.ceil(sparsity * student.size)))
            optimizer = student.optimizer(0.0)
        for step in range(number * steps, (number + 1) * steps):
            if number < THINNING_ROUNDS:
                behind = sparsity * _thinned(step / (THINNING_ROUNDS * steps)) - student.zeros / student.size
                optimizer.param_groups[0]["weight"] *= float(np.exp(np.clip(GAIN * behind, -1, 1) / steps))
            else:
                for group in optimizer.param_groups:
                    group["lr"] = RATE * min(1.0, 2 * (ROUNDS - step / steps) / (ROUNDS - THINNING_ROUNDS))
            student.step(optimizer, lessons, batch_size)
        if number < ROUNDS - 1:
            lessons.play(model, states, deterministic=number % 2 == 1)
        watch((number + 1) / ROUNDS)
    return student.zeros, student.size
