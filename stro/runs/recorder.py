"""The callback that keeps a run folder up to date: logs, evaluations and checkpoints."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import compress
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from stro.agent.storage.archive import write_archive
from stro.agent.storage.training_state import training_state
from stro.runs.config import RunConfig
from stro.runs.evaluate import evaluate
from stro.runs.folder import RunFolder, RunInfo
from stro.runs.infos import PREFIX, SUCCESS, Numbers, means, numbers_in
from stro.runs.reporting import SCORE_WINDOW, Notify
from stro.runs.resuming import Start
from stro.runs.signals import Interrupted, StopRequest
from stro.runs.trainee import UPDATE_COLUMNS, Trainee

CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SHARE = 0.01
# TensorBoard costs more for each row than a small update does, so its rows are at most this many, and this far apart.
TENSORBOARD_ROWS, TENSORBOARD_SECONDS = 200, 0.25
# A mean of fewer training episodes could reach `stop_at` by luck.
MIN_EPISODES = 20


class Reached(Exception):
    """The run has reached its `stop_at`. It is raised between rollouts, where a callback has no other way to stop."""


class Progress(NamedTuple):
    steps: int
    budget: int
    seconds: float
    recent_return: float | None  # mean of the last 100 episodes


class _TensorBoard(TensorBoardOutputFormat):
    def __init__(self, folder: str, first_step: int) -> None:
        # Hides what an earlier attempt logged after the checkpoint.
        self.writer, self._is_closed = SummaryWriter(folder, purge_step=first_step), False


class Recorder(BaseCallback):
    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        trainee: Trainee,
        info: RunInfo,
        start: Start,
        stop: StopRequest,
        watch: Callable[[Progress], None],
    ) -> None:
        super().__init__()
        self.folder, self.config, self.trainee, self.info = folder, config, trainee, info
        self.stop, self.watch, self.model = stop, watch, trainee.model
        self.columns = UPDATE_COLUMNS[config.options.algo]
        self.logs, saved, steps = start.logs, start.saved, self.model.num_timesteps
        # A log that is not written for now keeps its entries.
        self.rows, self.sizes = saved.get("rows", {}), saved.get("sizes", {})
        self.recent = deque(saved.get("recent", ()), maxlen=SCORE_WINDOW)
        self.best, self.best_at = saved.get("best", -math.inf), saved.get("best_at")
        self.evaluated_at = saved.get("evaluated_at", 0)
        self.resumed_at = steps, self.evaluated_at
        self.episodes: list[tuple[int, float, int, str]] = []
        self.infos: list[Numbers] = []  # of `episodes`
        self.undumped = deque[Numbers](maxlen=SCORE_WINDOW)
        self.last_end = 0.0
        self.dumped_at, self.updates_logged = steps, self.model._n_updates
        self.dump_after = 0.0
        self.seconds_before = saved.get("seconds", 0.0)
        self.began = self.checkpoint_due = time.perf_counter()

    @contextmanager
    def opened(self, notify: Notify) -> Iterator[None]:
        with ExitStack() as stack:
            for log in self.logs.values():
                stack.enter_context(log.opened(notify))
            board = _TensorBoard(str(self.folder.tensorboard), self.model.num_timesteps + 1)
            self.model.set_logger(stack.enter_context(closing(Logger(None, [board]))))
            yield

    @property
    def seconds(self) -> float:
        return self.seconds_before + time.perf_counter() - self.began

    def _on_training_start(self) -> None:
        self.began = time.perf_counter()

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        if True in dones.tolist():
            for info in compress(self.locals["infos"], dones):
                if episode := info.get("episode"):
                    # No two share a time, so their order can be found again in a file that was sorted.
                    self.last_end = max(round(self.seconds, 6), self.last_end + 1e-6)
                    self.episodes.append((self.num_timesteps, episode["r"], episode["l"], f"{self.last_end:.6f}"))
                    self.recent.append(episode["r"])
                    self.infos.append(numbers_in(info))
        if self.num_timesteps < self.trainee.budget or self.locals["n_steps"] + 1 == self.locals["n_rollout_steps"]:
            return True
        # The budget ends inside this rollout. SB3 would leave these a step behind the environments.
        self.trainee.model._last_obs, self.model._last_episode_starts = self.locals["new_obs"], dones
        return False

    def _on_rollout_start(self) -> None:
        self._log()
        every = self.config.options.eval_every
        due = bool(every and self.model.num_timesteps // every > self.evaluated_at // every)
        improved = due and self._evaluate()
        self._dump(force=due)
        if self.has_reached():
            raise Reached
        signal_number = self.stop.signal_number
        if improved or signal_number or time.perf_counter() >= self.checkpoint_due:
            self.checkpoint()
        if signal_number:
            raise Interrupted(signal_number)

    def has_reached(self) -> bool:
        """Evaluations decide where there are any, and else the last training episodes."""
        options = self.config.options
        if options.stop_at is None:
            return False
        if options.eval_every:
            return self.best >= options.stop_at
        enough = len(self.recent) >= min(max(MIN_EPISODES, self.config.settings.n_envs), SCORE_WINDOW)
        return enough and sum(self.recent) / len(self.recent) >= options.stop_at

    def _on_training_end(self) -> None:
        """This comes before the user's callbacks hear of the end, so they find the folder complete."""
        self.finish()

    def finish(self) -> None:
        self._log()
        if self.config.options.eval_every and self.evaluated_at < self.model.num_timesteps:
            self._evaluate()
        self._dump(force=True)
        if (self.model.num_timesteps, self.evaluated_at) == self.resumed_at:
            self._publish(self.seconds_before)  # the checkpoint is the final one already
        else:
            self.checkpoint()

    def _log(self) -> None:
        steps, values = self.model.num_timesteps, self.logger.name_to_value
        if self.episodes:
            self.logs[self.folder.episodes].append(self.episodes, self.infos)
            self.undumped += self.infos
            self.episodes, self.infos = [], []
        if self.model._n_updates > self.updates_logged:
            self.logs[self.folder.updates].append([[steps, *(_cell(values[f"train/{c}"]) for c in self.columns)]])
        self.updates_logged = self.model._n_updates
        recent_return = sum(self.recent) / len(self.recent) if self.recent else None
        self.watch(Progress(steps, self.trainee.budget, self.seconds, recent_return))

    def _dump(self, force: bool) -> None:
        steps = self.model.num_timesteps
        due = steps - self.dumped_at >= self.trainee.budget / TENSORBOARD_ROWS and self.seconds >= self.dump_after
        if steps > self.dumped_at and (force or due):
            for key, mean in means(self.undumped).items():
                self.logger.record(PREFIX + key, mean)
            self.undumped.clear()
            self.model.dump_logs()
            self.dumped_at, self.dump_after = steps, self.seconds + TENSORBOARD_SECONDS

    def _evaluate(self) -> bool:
        """Returns whether the policy is the best so far."""
        options, began = self.config.options, time.perf_counter()
        self.evaluated_at = self.model.num_timesteps
        with self.trainee.accepted() as model:
            result = evaluate(
                model, self.config.spec, options.eval_episodes, options.seed, True, options.eval_max_steps
            )
        if improved := result.mean > self.best:
            self.best, self.best_at = result.mean, self.evaluated_at
        row, numbers = [self.evaluated_at, result.mean, result.std, sum(result.capped)], result.info_means
        self.logs[self.folder.evaluations].append([row], [numbers])
        self.logger.record("eval/mean_reward", result.mean)
        for key, mean in numbers.items():
            self.logger.record("eval/success_rate" if key == SUCCESS else f"eval/{PREFIX}{key}", mean)
        self.began += time.perf_counter() - began
        return improved

    def checkpoint(self) -> None:
        """The logs reach the disk first and run.json last, so each file speaks only of what is safely there."""
        began = time.perf_counter()
        self.sizes |= {path.name: log.sync() for path, log in self.logs.items()}
        self.rows |= {path.name: log.rows for path, log in self.logs.items()}
        own: dict[str, Any] = {
            "config": self.config.flat(),
            "sizes": self.sizes,
            "rows": self.rows,
            "recent": list(self.recent),
            "best": self.best,
            "best_at": self.best_at,
            "evaluated_at": self.evaluated_at,
            "seconds": self.seconds,
        }
        with self.trainee.accepted():
            write_archive(self.folder.checkpoint, "checkpoint", {"recorder": own, **training_state(self.trainee.model)})
        self._publish(own["seconds"])
        cost = time.perf_counter() - began
        self.info.checkpoint_seconds = round(self.info.checkpoint_seconds + cost, 3)
        interval = self.config.options.checkpoint_seconds
        wait = max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE) if interval is None else interval
        self.checkpoint_due = time.perf_counter() + wait

    def _publish(self, seconds: float) -> None:
        """Write the files that follow from the checkpoint. After a crash, a resumed run writes them again."""
        with self.trainee.accepted() as model:
            model.save(self.folder.model)
            if self.best_at == self.model.num_timesteps:
                model.save(self.folder.best_model)
        self.info.steps, self.info.seconds = self.model.num_timesteps, round(seconds, 3)
        self.info.rows = dict(self.rows)
        self.folder.write_info(self.info)


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | int) else float(value)
