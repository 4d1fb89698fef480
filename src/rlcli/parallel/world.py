"""The processes of a run. The first one leads: it alone has the data, the rewards, the logs and the loop.

The others follow. They hold shards of the model, so each must take part whenever the model is used. Every process
builds the few objects that use it (the learner, the built-in sampler, the gathered policy and the checkpoint's
tensors), and passes them through `mirrored`. When the leader calls a method of such an object, the method's name and
arguments are broadcast first, and the followers, which wait in `follow`, make the same call on their own copy.

Only methods called on the mirrored object itself are repeated. `learner.update(...)` runs on every process, while
`learner.objective.beta` and `learner.policy.x()` touch the leader's alone.
"""

import inspect
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from uuid import uuid4

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rlcli.config.specs import Layout
from rlcli.system import interrupts
from rlcli.system.errors import UserError

T = TypeVar("T")

# Followers wait out sampling and rewards, however long those take. If the leader dies, its sockets close.
WAIT_FOR_LEADER = timedelta(days=7)
NEW_FILE_SECONDS = 10  # A network file system may show a new file late.


_keeping_first_argument: set[Callable[..., Any]] = set()


def leader_keeps_first_argument(method: T) -> T:
    """For a mirrored method that hands each process its own part of a large argument. Followers get None for it."""
    _keeping_first_argument.add(cast(Any, method))
    return method


class World:
    """A world of one process has no process group, and every method is trivial."""

    def __init__(
        self, layout: Layout | None = None, device_type: str = "cpu", timeout: timedelta | None = None
    ) -> None:
        self.layout = layout or Layout()
        self.size = self.layout.processes
        self.rank = 0
        self.processes_per_node = 1
        self.mesh: DeviceMesh | None = None
        self.context_group: dist.ProcessGroup | None = None
        self.control_group: Any = None
        self.is_in_step = True  # False once a mirrored call has failed, which may have left the others anywhere.
        self._mirrored: list[object] = []
        if self.size > 1:
            self.rank = dist.get_rank()
            self.processes_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
            shape = (self.layout.replicas, self.layout.shards)
            self.mesh = init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))
            if timeout:  # A mesh makes its groups with torch's default.
                for group in self.mesh.get_all_groups():
                    dist.distributed_c10d._set_pg_timeout(timeout, group)
            self.control_group = dist.new_group(backend="gloo", timeout=WAIT_FOR_LEADER)
        if self.layout.context > 1:
            self.context_group, _ = dist.new_subgroups(self.layout.context, timeout=timeout)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def data_parallel_rank(self) -> int:
        """Which of the rows computed side by side this process works on."""
        return self.rank // self.layout.context

    def share(self, value: T) -> T:
        """The leader's value, on every process."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control_group)
        return box[0]

    def scatter(self, make_values: Callable[[], list[T]]) -> T:
        """The leader alone makes a value for each process, and each gets its own."""
        values = make_values() if self.is_leader else None
        box: list[Any] = values[:1] if values else [None]
        if self.size > 1:
            dist.scatter_object_list(box, values, src=0, group=self.control_group)
        return cast(T, box[0])

    def gather(self, value: T) -> list[T]:
        """Every process's value, on every process."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def check_shared_folder(self, folder: Path) -> None:
        """Every process writes its own shards of a checkpoint, so all nodes must see one output folder."""
        if self.processes_per_node == self.size:
            return
        marker = folder / f".{uuid4().hex}.partial"
        if self.is_leader:
            marker.touch()
        marker, deadline = self.share(marker), time.monotonic() + NEW_FILE_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = self.gather(marker.exists())
        if self.is_leader:
            marker.unlink()
        if not all(seen):
            node = seen.index(False) // self.processes_per_node
            raise UserError(
                f"`output_dir`: node {node} does not see node 0's {marker.parent}. "
                "Put it on a file system that all nodes share, under the same path."
            )

    def mirrored(self, target: T) -> T:
        """All processes must mirror their objects in the same order."""
        self._mirrored.append(target)
        return target if self.size == 1 else cast(T, _Mirror(self, target, len(self._mirrored) - 1))

    def follow(self) -> None:
        """Repeat the leader's calls until it dismisses us."""
        while call := self.share(cast(Any, None)):
            index, method, arguments, options = call
            result = getattr(self._mirrored[index], method)(*arguments, **options)
            if inspect.isgenerator(result):
                deque(result, maxlen=0)  # Runs it to its end.

    def dismiss(self) -> None:
        self.share(None)


class _Mirror:
    """Stands in for the leader's object, and broadcasts each call of a method before making it."""

    def __init__(self, world: World, target: object, index: int) -> None:
        self._world = world
        self._target = target
        self._index = index

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return value
        return partial(self._iterate if inspect.isgeneratorfunction(value) else self._call, name)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with interrupts.deferred():  # Leaving halfway would strand the followers in a collective.
            is_kept = getattr(type(self._target), method) in _keeping_first_argument
            self._world.share((self._index, method, (None, *arguments[1:]) if is_kept else arguments, options))
            try:
                return getattr(self._target, method)(*arguments, **options)
            except Exception as error:
                # The leader writes files only after the call's collectives, so failing at that strands nobody.
                self._world.is_in_step &= isinstance(error, OSError)
                raise

    def _iterate(self, method: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        with interrupts.deferred():
            items = self._call(method, *arguments, **options)
            try:
                for item in items:  # noqa: UP028 (`yield from` would close `items` before it is drained)
                    yield item
            finally:
                deque(items, maxlen=0)


@contextmanager
def join_world(layout: Layout, timeout_seconds: int) -> Iterator[World]:
    """Join the processes that torchrun started, if it did."""
    if layout.processes == 1:
        yield World(layout)
        return
    backend = "gloo"
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is not None:
        wanted, found = int(os.environ["LOCAL_WORLD_SIZE"]), torch.accelerator.device_count()
        if wanted > found:
            raise UserError(
                f"--num-processes puts {wanted} on this machine, but only {found} GPUs are visible. Lower it."
            )
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    timeout = timedelta(seconds=timeout_seconds)
    dist.init_process_group(backend, timeout=timeout)
    yield World(layout, device.type if device else "cpu", timeout)
    # Not after a failure: the others would lose their connection, and report that, before ours is reported.
    dist.destroy_process_group()
