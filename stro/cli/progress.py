"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from stro.runs.reporting import shown

if TYPE_CHECKING:
    from stro.runs import recorder

LINE_SECONDS = 10.0


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


class ProgressDisplay:
    """Call it with each report of a run. `last` keeps the newest."""

    def __init__(self) -> None:
        self.first: recorder.Progress | None = None
        self.last: recorder.Progress | None = None
        self._shown_at = 0.0
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, now: "recorder.Progress") -> None:
        self.last = now
        if self.first is None:
            self.first, self._shown_at = now, now.seconds - 0.9 * LINE_SECONDS
        interval = LINE_SECONDS if self._bar.disable else 0.25
        if now.steps == self.first.steps or (now.seconds - self._shown_at < interval and now.steps < now.budget):
            return
        self._shown_at = now.seconds
        rate = (now.steps - self.first.steps) / (now.seconds - self.first.seconds)
        score = "none yet" if now.recent_return is None else shown(now.recent_return)
        left = duration(max(now.budget - now.steps, 0) / rate)
        text = f"{now.steps:,}/{now.budget:,} steps  return {score}  {rate:,.0f} steps/s  {left} left"
        if self._bar.disable:
            print(text, file=sys.stderr, flush=True)
        else:
            self._bar.update(self._task, completed=now.steps, total=now.budget, description=text, refresh=True)
