"""torchrun, without its own report of a failure: the launcher gives the worker's."""

import logging
import os
import signal
import sys
from unittest.mock import patch

from rlcli.system.interrupts import STOP_SIGNALS

if __name__ == "__main__":
    # When a scheduler signals every process, torchrun would die or kill its workers while they save. So it gets no
    # signal, and ends when they do. This comes before torch starts any thread, as threads inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    # The nodes' last meeting is in the first node's store, which may be gone before another node has read the answer.
    # That does no harm, but torch's C++ warns of it. It reads this level on import, and the workers keep their own.
    with patch.dict(os.environ, TORCH_CPP_LOG_LEVEL="ERROR"):
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.run import parse_args, run

    logging.disable(logging.CRITICAL)
    try:
        run(parse_args(sys.argv[1:]))
    except ChildFailedError:
        sys.exit(1)
