"""Seeds for environments. Runs with neighbouring seeds share none, and evaluation shares none with training."""

import numpy as np

TRAINING, EVALUATION, AGENT = range(3)


def derive_seeds(seed: int | None, count: int, purpose: int = TRAINING) -> list[int]:
    # ALE takes 31 bits at most.
    return [int(word) >> 1 for word in np.random.SeedSequence(seed, spawn_key=(purpose,)).generate_state(count)]
