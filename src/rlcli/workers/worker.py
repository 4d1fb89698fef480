"""A process that holds one object and runs its methods on the main thread, where `signal.alarm` works."""

import faulthandler
import os
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from rlcli.system.errors import UserError
from rlcli.workers.calling import CallFailed


def serve(trainer: Connection) -> None:
    sys.path[:] = trainer.recv()
    with closing(trainer.recv()()) as host:
        while True:
            method, argument = trainer.recv()
            try:
                trainer.send(getattr(host, method)(argument))
            except (UserError, CallFailed) as error:
                trainer.send(error)


if __name__ == "__main__":
    faulthandler.enable()
    handle = int(sys.argv[1])
    os.set_inheritable(handle, False)
    with suppress(EOFError, ConnectionError):  # The trainer has hung up.
        serve(Connection(handle))
