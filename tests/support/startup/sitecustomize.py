"""Runs first in each Python that a test starts. Importing torch or vLLM is quicker with fewer collections."""

import gc

gc.set_threshold(100_000)
