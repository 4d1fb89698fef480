"""Write a checkpoint's tensors on a second thread, from a copy in host memory, while the main thread trains on."""

import resource
import threading
import warnings
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from rlcli.models.hardware import host_memory_bytes
from rlcli.parallel.world import WAIT_FOR_LEADER, World
from rlcli.storage.checkpoint_folders import Checksums, crc32
from rlcli.system.background import in_background
from rlcli.system.errors import first_line

# Of the free host memory. The rest is for what the next steps allocate, and for the run's other programs.
SHARE_FOR_THE_COPY = 0.5


class TensorWriter:
    """Every process has one, and writes its own file."""

    def __init__(self, world: World) -> None:
        self._world = world
        # The main thread goes on using the world's groups, where a second thread's messages would be taken for its own.
        self._group: Any = dist.new_group(backend="gloo", timeout=WAIT_FOR_LEADER) if world.size > 1 else None

    def write(self, tensors: dict[str, Tensor], folder: Path) -> Future[Checksums]:
        """Returns once the tensors may change: when they are copied, or written if there is no room for a copy.

        The future gives the checksums of all processes' files, or an OSError if any of them failed.
        """
        planner = _CopyingPlanner(room_for_a_copy(self._world.processes_per_node))
        with warnings.catch_warnings(action="ignore"):  # It begins with a warning when there is only one process.
            written = in_background(partial(self._write, tensors, folder, planner))
            written.add_done_callback(lambda _: planner.tensors_are_free.set())
            planner.tensors_are_free.wait()
        self._world.gather(None)  # A process without room is waited for here, and not in a collective that times out.
        return written

    def _write(self, tensors: dict[str, Tensor], folder: Path, planner: "_CopyingPlanner") -> Checksums:
        # To copy ahead, torch would use this thread's current GPU, which is the first one in every process.
        files = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        is_alone = self._world.size == 1
        try:
            dcp.save(tensors, storage_writer=files, planner=planner, process_group=self._group, no_dist=is_alone)
        except dcp.CheckpointException as failure:  # All processes get it.
            error, _ = next(iter(failure.failures.values()))
            # torch's writer reports a full disk as an "unexpected pos".
            raise OSError("a write failed" if isinstance(error, RuntimeError) else first_line(error)) from None
        return self._checksums(folder)

    def _checksums(self, folder: Path) -> Checksums:
        """Each process reads its own file, which its machine is likely to have cached."""
        name = f"__{self._world.rank}_0.distcp"
        ours: Checksums | OSError
        try:
            ours = {name: crc32(folder / name)}
        except OSError as error:  # It is raised only once the others have it, or they would wait for ever.
            ours = error
        everyones = [ours] * self._world.size
        if self._group is not None:
            dist.all_gather_object(everyones, ours, group=self._group)
        checksums: Checksums = {}
        for theirs in everyones:
            if isinstance(theirs, OSError):
                raise theirs
            checksums |= theirs
        return checksums


class _CopyingPlanner(dcp.DefaultSavePlanner):
    """Copies just what this process is to write. Replicas share that work, so the run holds one copy in all."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.tensors_are_free = threading.Event()
        self._room = room
        self._copies: dict[Any, Tensor] = {}

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        plan = super().finish_plan(new_plan)
        ours: dict[Any, Any] = {item.index: self.lookup_object(item.index) for item in plan.items}
        if sum(tensor.nbytes for tensor in ours.values()) <= self._room:
            self._copies = {index: tensor.detach().to("cpu", copy=True) for index, tensor in ours.items()}
            self.tensors_are_free.set()
        return plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        if self.tensors_are_free.is_set():
            return self._copies.pop(write_item.index)
        return super().resolve_data(write_item)


def room_for_a_copy(processes_per_node: int) -> int:
    """The bytes of host memory that one process may take. The node's others are taken to be as large as this one."""
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    free = min(psutil.virtual_memory().available, host_memory_bytes() - processes_per_node * peak_bytes)
    return int(SHARE_FOR_THE_COPY * free / processes_per_node)
