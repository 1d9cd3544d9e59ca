"""The entry point. Commands import what they need when they run, so that `--help` is quick."""

import signal
import sys
from types import FrameType

import typer

from stro.cli import shipping, studies, training
from stro.errors import InputError, SimulationError

app = typer.Typer(
    help="Stochastic trust-region policy optimisation. Start with: stro train --env Hopper-v5",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (training.app, shipping.app, studies.app):
    app.add_typer(commands)


def _terminate(number: int, _: FrameType | None) -> None:
    sys.exit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)  # so that workers and files are closed on the way out
    try:
        app()
    except (InputError, SimulationError, FloatingPointError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | FileNotFoundError) else 1)
