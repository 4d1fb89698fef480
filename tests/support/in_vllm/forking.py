"""Real vLLM that starts in seconds. One process imports it, and each `vllm serve` is a fork of that process.

python forking.py SOCKET             waits for commands
python forking.py SOCKET serve ...   stands in for the `vllm` command, and ends when its server and workers have
"""

import importlib
import json
import os
import select
import signal
import socket
import sys

SLOW_IMPORTS = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.qwen3_5",
)


def stand_in(address, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [json.dumps([arguments, dict(os.environ)]).encode()], [1, 2])
        # Hanging up our half tells `serve` to end the server, and leaves us here to wait for that.
        signal.signal(signal.SIGTERM, lambda *_: connection.shutdown(socket.SHUT_WR))
        # The workers inherit the connection as they do the server's port, so it ends only when the port is free.
        status = connection.makefile("rb").read()
        sys.exit(ord(status or b"\1"))


def wait_for_commands(address):
    import multiprocessing

    from vllm.model_executor.models import registry

    for module in SLOW_IMPORTS:
        importlib.import_module(module)

    # Each of these would import everything again in a new Python.
    registry._run_in_subprocess = lambda function: function()
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking

    repack_experts_on_reload()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                serve(connection)
            connection.close()


def repack_experts_on_reload():
    """The CPU build packs experts for its kernel at the start only, and so computes nonsense after any reload."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod as Method

    set_up = Method._setup_kernel

    def set_up_anew(self, *arguments, **options):
        self.moe_kernel = None
        set_up(self, *arguments, **options)

    Method._setup_kernel = set_up_anew


def serve(connection):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output, errors), *_ = socket.recv_fds(connection, 2**20, 2)
    arguments, environment = json.loads(message)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv = ["vllm", *arguments]

    # The server and its stand-in end together, with all the server's workers.
    if server := os.fork():
        ended, _, _ = select.select([connection, os.pidfd_open(server)], [], [])
        if connection not in ended:
            connection.send(bytes([os.WEXITSTATUS(os.wait()[1]) or 1]))
    else:
        try:
            importlib.import_module("vllm.entrypoints.cli.main").main()
        except BaseException:
            sys.excepthook(*sys.exc_info())
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[2:]:
        stand_in(sys.argv[1], sys.argv[2:])
    else:
        wait_for_commands(sys.argv[1])
