"""`stro compare`, `stro plot` and `stro tune`."""

import typer

app = typer.Typer()
