"""Errors that the command line reports without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user typed or supplied is wrong. The message names the cause and the mend."""


class SimulationError(RuntimeError):
    """An environment failed, or produced data that cannot be learnt from."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space, or nothing."""
    known = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), known, n=1)
    return f" Did you mean {known[nearest[0]]}?" if nearest else ""
