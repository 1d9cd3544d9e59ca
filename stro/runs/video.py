"""Film the first episode of an evaluation while it is played."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from typing import IO, Any, Protocol
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from stro.agent.algorithm import STRO
from stro.errors import InputError, SimulationError
from stro.files import replacing
from stro.runs.evaluate import Evaluation, evaluate
from stro.runs.extras import output_file, require_extra
from stro.runs.opengl import mujoco_backend
from stro.simulation.backends.atari import Atari
from stro.simulation.backends.protocol import Info, Step
from stro.simulation.factory import vec_env_of
from stro.simulation.registry import is_mujoco, make_env
from stro.simulation.vector import BackendVecEnv

# Quicker environments are filmed at every n-th step, since drawing takes far longer than simulating.
MAX_FPS = 40
DEFAULT_FPS = 30
ATARI_FPS = 15  # 60 frames a second, and 4 frames a step
# Smaller pictures are enlarged by a whole factor, or H.264's coarse colour would smear their pixels.
MIN_SIDE = 400
HEADLESS_PYGAME = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}


class Screen(Protocol):
    stride: int  # steps from one picture to the next

    def add(self, picture: Any) -> None: ...


class Film:
    """An H.264 stream that plays in real time. Each picture is encoded as it comes, so memory stays flat."""

    def __init__(self, file: IO[bytes], steps_per_second: float) -> None:
        import av

        self.stride = int(np.ceil(steps_per_second / MAX_FPS))
        rate = Fraction(steps_per_second / self.stride).limit_denominator(1000)
        self._container = av.open(file, "w", format="mp4")
        self._stream = self._container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20"})
        self._frame_from = av.VideoFrame.from_ndarray

    def add(self, picture: Any) -> None:
        picture = np.asarray(picture)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise InputError(
                "A video needs render() to return uint8 of shape (height, width, 3), "
                f"not {picture.dtype} of shape {picture.shape}."
            )
        zoom = -(-MIN_SIDE // max(picture.shape[:2]))
        picture = picture.repeat(zoom, 0).repeat(zoom, 1)
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], "edge")
        if not self._stream.codec_context.is_open:
            self._stream.height, self._stream.width = picture.shape[:2]
        self._container.mux(self._stream.encode(self._frame_from(picture, format="rgb24")))

    def close(self) -> None:
        with self._container:
            if self._stream.codec_context.is_open:
                self._container.mux(self._stream.encode())


class Filmed(gym.Wrapper):
    """Films each episode that starts from a seed, with the first state and the last."""

    render_mode = None  # SB3 wants the same mode in every environment, and the others do not draw

    def __init__(self, env: gym.Env, film: Screen) -> None:
        super().__init__(env)
        self.film, self.steps, self.over = film, 0, False

    def _shoot(self) -> None:
        try:
            self.film.add(self.env.render())
        except gym.error.DependencyNotInstalled as error:
            require_extra("video", "pygame")
            raise InputError(f"The environment cannot draw: {error}") from error

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**arguments)
        if arguments.get("seed") is not None:
            self.steps, self.over = 0, False
            self._shoot()
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not self.over:
            self.steps, self.over = self.steps + 1, terminated or truncated
            if self.over or self.steps % self.film.stride == 0:
                self._shoot()
        return observation, reward, terminated, truncated, info


class FilmedAtari(Atari):
    """ALE's vector environment cannot draw, so a twin of the first emulator plays along, in colour and at full size."""

    def __init__(self, spec: EnvSpec, n_envs: int, film: Screen) -> None:
        super().__init__(spec, n_envs, training=False)
        self.twin = Atari(spec, 1, training=False, grayscale=False, img_height=210, img_width=160, stack_num=1)
        self.film, self.over = film, False

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info], cuts: Sequence[int]) -> np.ndarray:
        self.over = False
        self.film.add(self.twin.reset(seeds[:1], options[:1], cuts[:1])[0, 0])
        return super().reset(seeds, options, cuts)

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, ended = super().step(actions)
        if not self.over:
            screens, twin_rewards, twin_ended = self.twin.step(actions[:1])
            self.over, lives = 0 in twin_ended, self.twin.infos()[0]["lives"]
            if (twin_rewards[0], self.over, lives) != (rewards[0], 0 in ended, self.infos()[0]["lives"]):
                raise SimulationError("The filmed game went another way than the scored one, so no video was written.")
            self.film.add((twin_ended[0]["terminal_observation"] if self.over else screens[0])[0])
        return observations, rewards, ended

    def close(self) -> None:
        self.twin.close()
        super().close()


def _drawing_env(spec: EnvSpec) -> gym.Env:
    """Only Gymnasium's own MuJoCo scenes are adjusted: another environment may observe what it draws."""
    env = make_env(spec, "rgb_array")
    if is_mujoco(spec) and not spec.additional_wrappers:
        import mujoco

        renderer = env.get_wrapper_attr("mujoco_renderer")
        scene = renderer.model
        if renderer.camera_id == -1:  # the free camera stands still, and the robot runs out of the picture
            renderer.camera_id = mujoco.mj_name2id(scene, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        # Floors are endless to the physics, and a size of 0 draws them so. A fast robot would run on over a void.
        bounded = (scene.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & scene.geom_size[:, :2].all(1)
        for floor in np.flatnonzero(bounded & (scene.geom_matid >= 0)):
            scene.mat_texrepeat[scene.geom_matid[floor]] /= scene.geom_size[floor, :2]  # now counted per metre
            scene.geom_size[floor, :2] = 0
        # Without a GPU, shadows and anti-aliasing are most of a picture's cost.
        scene.vis.quality.shadowsize = scene.vis.quality.offsamples = 0
    return env


@contextmanager
def _ready_to_draw(spec: EnvSpec) -> Iterator[float]:
    """Sets the variables that drawing off screen needs, for the while. Gives the environment's steps per second."""
    if Atari.plays(spec, training=False):
        yield ATARI_FPS
        return
    with patch.dict(os.environ, HEADLESS_PYGAME):
        with closing(make_env(spec)) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise InputError(f'{spec.id} cannot be filmed: its metadata["render_modes"] has no "rgb_array".')
            if hasattr(env.unwrapped, "mujoco_renderer"):
                os.environ["MUJOCO_GL"] = mujoco_backend()
        yield env.metadata.get("render_fps") or DEFAULT_FPS


def evaluate_on_video(
    file: str | os.PathLike[str], model: STRO, spec: EnvSpec, *args: Any, **kwargs: Any
) -> Evaluation:
    """`evaluate`, with the same arguments and result. Its first episode replaces `file`, atomically."""
    path = output_file(file, ".mp4")
    require_extra("video", "av")
    with ExitStack() as stack:
        steps_per_second = stack.enter_context(_ready_to_draw(spec))
        film = stack.enter_context(closing(Film(stack.enter_context(replacing(path)), steps_per_second)))

        def filmed_envs(spec: EnvSpec, count: int) -> VecEnv:
            if Atari.plays(spec, training=False):
                return BackendVecEnv(FilmedAtari(spec, count, film))
            envs = [Filmed(_drawing_env(spec), film), *(make_env(spec) for _ in range(count - 1))]
            return vec_env_of(iter(envs).__next__, count)

        return evaluate(model, spec, *args, **kwargs, first_envs=filmed_envs)  # type: ignore[misc]
