"""The process's global random generators: Python's, NumPy's, and torch's on the CPU and on each GPU."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    # Asking for the GPUs' state would start CUDA, which costs a run on the CPU seconds and memory.
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any]) -> None:
    """`state` may come from a machine with more GPUs, or from a checkpoint of format 1, which has none of theirs."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if cuda := state.get("cuda"):
        torch.cuda.set_rng_state_all([each.cpu() for each in cuda[: torch.cuda.device_count()]])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The code inside draws the same numbers each time, and the code around it draws what it would have without."""
    before = random_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reach devices whose state is not kept
    if before["cuda"]:
        torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        set_random_state(before)
