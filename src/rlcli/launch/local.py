"""This machine's processes of a run, through torchrun. The launcher itself imports no torch."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.launch.mailbox import Mailbox, crash_error
from rlcli.system import interrupts, network
from rlcli.system.errors import RunError, UserError
from rlcli.system.scratch import scratch_folder
from rlcli.system.watchdog import WatchedProcess
from rlcli.types import OnStep

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    main_address: str | None = None
    main_port: int | None = None

    def check(self, processes: int) -> None:
        if self.rank >= self.count:
            raise UserError(f"--node-rank is {self.rank}, but {self.count} nodes have the ranks 0 to {self.count - 1}.")
        if processes % self.count:
            raise UserError(
                f"--num-processes is {processes}, which {self.count} nodes cannot share equally. "
                "It counts the processes of all nodes together."
            )
        if self.count > 1 and not (self.main_address and self.main_port):
            raise UserError(
                "Several nodes meet at the first one. Give all its --main-process-ip and --main-process-port."
            )
        if self.rank == 0 and not network.can_bind(self.address):
            raise UserError(f"--main-process-ip: {self.address} is not an address of this machine, which is node 0.")
        if self.rank == 0 and self.main_port and not network.can_bind(self.address, self.main_port):
            raise UserError(f"--main-process-port: port {self.main_port} is in use. Choose another.")

    @property
    def address(self) -> str:
        return self.main_address or network.LOOPBACK


def launch(config: Config, processes: int, nodes: Nodes, on_step: OnStep) -> None:
    """Run this node's share of the processes until all have ended, and raise what the first one to fail raised."""
    make_layout(config, processes)
    nodes.check(processes)
    local_processes = processes // nodes.count
    with interrupts.handling(), scratch_folder() as folder:
        mailbox = Mailbox(folder)
        mailbox.put_job(config)
        flags = [
            f"--nnodes={nodes.count}",
            f"--node-rank={nodes.rank}",
            f"--nproc-per-node={local_processes}",
            f"--master-addr={nodes.address}",
            f"--master-port={nodes.main_port or network.free_port()}",
            f"--log-dir={folder}/torchrun",
        ]
        command = [sys.executable, "-P", "-m", "rlcli.launch.agent", *flags, "--no-python", *mailbox.worker_command]
        torchrun = WatchedProcess(command, _environment(local_processes, nodes), output=None)
        try:
            _wait(torchrun, mailbox, local_processes, on_step)
        except interrupts.Interrupted as interrupt:
            if nodes.rank * local_processes in mailbox.pids() and not mailbox.endings():
                mailbox.terminate_workers()
                # The leader saves a checkpoint. Other nodes learn that it is done by losing their connection.
                expected = [RunError] if nodes.rank else []
                with suppress(interrupts.Interrupted, *expected):
                    _wait(torchrun, mailbox, local_processes, on_step)
            raise interrupt from None
        finally:
            torchrun.stop()


def _environment(processes: int, nodes: Nodes) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // processes))}
    if network.is_loopback(nodes.address):
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return defaults | dict(os.environ)


def _wait(torchrun: WatchedProcess, mailbox: Mailbox, processes: int, on_step: OnStep) -> None:
    while True:
        # In this order, so that a process that reports and then exits is never taken for one that vanished.
        status = torchrun.exit_code
        pids = mailbox.pids()
        dead = {rank for rank, pid in pids.items() if not _is_running(pid)}
        if len(pids) == processes:
            mailbox.remove_job()
        endings = mailbox.endings()
        for row in mailbox.take_steps():
            on_step(row)
        if crashed := dead - {ending.rank for ending in endings}:  # This is the cause of any error of the others.
            raise crash_error(min(crashed))
        for ending in endings:
            if ending.error:
                raise ending.error
        if status is not None:
            if len(endings) < processes:
                raise RunError(f"torchrun exited with status {status} before its processes had finished.")
            return
        time.sleep(POLL_SECONDS)


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
