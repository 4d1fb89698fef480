"""Tell a change in a run's curve from its noise. The tests are repeated at every step, so they must be strict."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

WINDOW = 10  # Steps that make a trend.
SHORT_WINDOW = 3  # A sudden fall should not wait for ten, if three steps have as many prompts.
SURE = 4  # Standard errors.


class Fall(NamedTuple):
    high: float
    low: float
    peak: range  # The indices of the high values.


def trend(start: Sequence[float], now: Sequence[float]) -> int:
    """1 or -1 if `now` is surely above or below `start`, and else 0."""
    if min(len(start), len(now)) < 2:
        return 0
    change = fmean(now) - fmean(start)
    error = math.hypot(stdev(start) / math.sqrt(len(start)), stdev(now) / math.sqrt(len(now)))
    return (change > SURE * error) - (change < -SURE * error)


class FallWatch:
    """Compares a curve's latest values with its best stretch, in a time that does not grow with the run."""

    def __init__(self) -> None:
        self._values: list[float] = []
        self._errors: list[float] = []
        self._squared_moves = self._largest_squared_move = 0.0
        self._peaks: dict[int, tuple[float, int]] = {}  # By a stretch's width, its mean and the index after it.

    def add(self, value: float, standard_error: float, spread: float, prompts: int) -> Fall | None:
        """`spread` is the standard deviation over the step's completions."""
        values = self._values
        if values:
            self._squared_moves += (value - values[-1]) ** 2
            self._largest_squared_move = max(self._largest_squared_move, (value - values[-1]) ** 2)
        values.append(value)
        self._errors.append(standard_error)
        widths = (SHORT_WINDOW, WINDOW) if prompts * SHORT_WINDOW >= WINDOW else (WINDOW,)
        for width in widths:
            if len(values) >= width:
                self._peaks[width] = max(self._peaks.get(width, (-math.inf, 0)), (fmean(values[-width:]), len(values)))

        # The best of many stretches is high by luck alone, so a longer run needs more standard errors.
        sure = SURE + math.sqrt(math.log(len(values)))
        for peak_width, (high, end) in self._peaks.items():
            for width in widths:
                low = fmean(values[-width:])
                is_deep = high - low >= min(max(abs(high), abs(low)) / 2, spread or math.inf)
                if end > len(values) - width or not is_deep:
                    continue
                if high - low > sure * self._noise(end) * math.sqrt(1 / peak_width + 1 / width):
                    return Fall(high, low, range(end - peak_width, end))
        return None

    def first_index_of(self, fall: Fall) -> int:
        # The peak is partly luck, and an ordinary step after it is not yet the fall.
        usual = fmean(self._values[max(0, fall.peak.stop - WINDOW) : fall.peak.stop])
        level = max(min(usual, fall.high), (fall.high + fall.low) / 2)
        return fall.peak.start + onset(self._values[fall.peak.start :], level, fall.low)

    def _noise(self, peak_end: int) -> float:
        """A step's standard deviation, near the peak or over the run, whichever is more.

        It comes from the moves between neighbours, which a trend hardly changes. The largest move may be the fall.
        """
        near = slice(max(0, peak_end - 2 * WINDOW), peak_end + WINDOW)
        *squares, _ = sorted((b - a) ** 2 for a, b in pairwise(self._values[near]))
        overall = (self._squared_moves - self._largest_squared_move) / (len(self._values) - 2)
        return math.sqrt(max(fmean(squares) / 2, overall / 2, fmean(error**2 for error in self._errors[near])))


def onset(values: Sequence[float], before: float, after: float) -> int:
    """The index at which values that go from one level to another have left the first, if only by a third."""
    progress = (np.array(values) - before) / (after - before)
    # The running sum falls while the values stay near the first level, so one stray value does not mislead it.
    return int(np.argmin(np.cumsum(progress - 1 / 3))) + 1
