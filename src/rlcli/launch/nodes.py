"""This machine's place among those of a run."""

from dataclasses import dataclass

from rlcli.system import network
from rlcli.system.errors import UserError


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

    def torchrun_flags(self, processes: int) -> list[str]:
        return [
            *(f"--nnodes={self.count}", f"--node-rank={self.rank}", f"--nproc-per-node={processes // self.count}"),
            *(f"--master-addr={self.address}", f"--master-port={self.main_port or network.free_port()}"),
        ]
