"""Runs first in each Python that a test starts. With torch or vLLM, fewer collections save each one seconds."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # Python's exit otherwise walks every object several times.
