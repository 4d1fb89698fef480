"""Every random choice derives from the run's seed and its place in the run, never from what ran before."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    # Stored runs resume with these numbers, so they never change.
    ORDER = 1
    TRAINING = 2
    EVALUATION = 3
    DROPOUT = 6
    TURNS = 7
    MIX = 8
    EXAMPLES = 9
    CHAT = 10
    TRIAL = 11


def derive_seed(run_seed: int, purpose: Purpose, place: int) -> int:
    return int(np.random.SeedSequence([run_seed, purpose, place]).generate_state(1, np.uint64)[0] >> 2)
