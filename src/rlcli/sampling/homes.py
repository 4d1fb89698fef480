"""Send each group, with all its turns, to one server or replica, so that its prompt is computed and cached once."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from rlcli.sampling.protocol import Request

REMEMBERED_GROUPS = 100_000


class Homes:
    def __init__(self, count: int, max_completion_length: int) -> None:
        self._max_length = max_completion_length
        self._loads = [0] * count  # The most tokens that all requests so far could take.
        self._homes: OrderedDict[int, int] = OrderedDict()
        self._lock = threading.Lock()

    def assign(self, requests: Sequence[Request]) -> list[int]:
        """A new group goes where the load is least."""
        homes = []
        with self._lock:
            for request in requests:
                group = request.seed if request.continues is None else request.continues
                home = self._homes.setdefault(group, self._loads.index(min(self._loads)))
                self._loads[home] += len(request.prompt_ids) + request.count * (request.max_tokens or self._max_length)
                homes.append(home)
            while len(self._homes) > REMEMBERED_GROUPS:
                self._homes.popitem(last=False)
        return homes
