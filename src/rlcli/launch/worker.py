"""One process of a run, as torchrun or Ray starts it. It prints no error: it hands it to the launcher."""

import faulthandler
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

from rlcli.launch.mailbox import Mailbox
from rlcli.sampling.vllm import registry
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError
from rlcli.system.secrets import hide_in_text
from rlcli.system.streams import surviving_lost_output

WAIT_TO_BE_STOPPED_SECONDS = 60
LOST_CONNECTION = re.compile(r"gloo.*Connection (closed|reset) by peer", re.DOTALL)


def main(mailbox: Mailbox, rank: int) -> None:
    faulthandler.enable()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts.STOP_SIGNALS)  # `agent.py` has blocked them.
    with interrupts.handling(), surviving_lost_output():
        error = _run_job(mailbox, rank)
        mailbox.put_ending(rank, error)
    if error:
        # If we left now, the others would fail on the broken connection and could be taken for the cause.
        time.sleep(WAIT_TO_BE_STOPPED_SECONDS)
        os._exit(1)  # Without Python's clean-up, in which a broken process group hangs.


def _run_job(mailbox: Mailbox, rank: int) -> BaseException | None:
    try:
        config, server = mailbox.job()
        mailbox.put_start(rank)
        if server:
            from rlcli.commands.serve import serve

            with registry.registered(server):
                serve(config, server, trainers=0, show=None)
        else:
            from rlcli.commands.train import run_process

            run_process(config, mailbox.put_step)
    except BaseException as error:
        return _for_the_launcher(error, rank)
    return None


def _for_the_launcher(error: BaseException, rank: int) -> BaseException:
    """The error as a type that the launcher can unpickle, and without this node's secrets, which it may not know."""
    if isinstance(error, KeyboardInterrupt):
        return error
    for kind in (UserError, ServerLost, RunError):
        if isinstance(error, kind):
            return kind(*(hide_in_text(str(problem)) for problem in error.args))
    if isinstance(error, RuntimeError) and LOST_CONNECTION.search(str(error)):
        return RunError(f"Process {rank} lost its connection to another. That one's node shows the cause.")
    return RunError(hide_in_text(f"Process {rank} failed.\n{traceback.format_exc().rstrip()}"))


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(os.environ["RANK"]))
