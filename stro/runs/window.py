"""Show an evaluation in a window while it is played."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.algorithm import STRO
from stro.errors import InputError
from stro.runs.evaluate import Evaluation, evaluate_in
from stro.runs.extras import require_extra
from stro.runs.video import ATARI_FPS, DEFAULT_FPS, MIN_SIDE, Filmed, FilmedAtari
from stro.simulation.backends.atari import Atari
from stro.simulation.factory import vec_env_of
from stro.simulation.registry import make_env
from stro.simulation.vector import BackendVecEnv

SCREENS = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
NO_SCREEN = "--watch needs a display, and there is none. Write a file with --video instead."


def _has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, SCREENS))


class Window:
    """Shows pictures in real time, for an environment that has no window of its own."""

    stride = 1

    def __init__(self, title: str, steps_per_second: float) -> None:
        require_extra("video", "pygame")
        if not _has_screen():
            raise InputError(NO_SCREEN)
        import pygame

        pygame.display.init()
        pygame.display.set_caption(title)
        self._pygame, self._clock, self._rate = pygame, pygame.time.Clock(), steps_per_second

    def add(self, picture: Any) -> None:
        pygame = self._pygame
        surface = pygame.surfarray.make_surface(np.swapaxes(picture, 0, 1))
        surface = pygame.transform.scale_by(surface, -(-MIN_SIDE // max(surface.get_size())))
        (pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())).blit(surface, (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        self._clock.tick(self._rate)

    def close(self) -> None:
        self._pygame.display.quit()


@contextmanager
def _shown_env(spec: EnvSpec) -> Iterator[VecEnv]:
    if Atari.plays(spec, training=False):
        with closing(Window(spec.id, ATARI_FPS)) as window:
            yield BackendVecEnv(FilmedAtari(spec, 1, window))
        return
    with closing(make_env(spec)) as env:
        modes, rate = env.metadata.get("render_modes", ()), env.metadata.get("render_fps") or DEFAULT_FPS
        # Without a screen, GLFW aborts the process and pygame draws into nothing. Others may draw in the terminal.
        if not _has_screen() and (hasattr(env.unwrapped, "mujoco_renderer") or "rgb_array" in modes):
            raise InputError(NO_SCREEN)
    if "human" in modes:
        yield vec_env_of(lambda: make_env(spec, "human"), 1)
    elif "rgb_array" in modes:
        with closing(Window(spec.id, rate)) as window:
            yield vec_env_of(lambda: Filmed(make_env(spec, "rgb_array"), window), 1)
    else:
        raise InputError(f'{spec.id} cannot be watched: its metadata["render_modes"] has no "human" or "rgb_array".')


def evaluate_in_window(model: STRO, spec: EnvSpec, *args: Any, **kwargs: Any) -> Evaluation:
    """The episodes of `evaluate`, one after another."""
    try:
        with _shown_env(spec) as env, closing(env):
            return evaluate_in(env, model, spec, *args, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        require_extra("video", "pygame")
        raise InputError(f"The environment cannot draw: {error}") from error
