"""Every process writes its own shards of a checkpoint, so all nodes must see one output folder."""

import time
from pathlib import Path
from uuid import uuid4

from rlcli.parallel.world import World
from rlcli.system.errors import UserError

PATIENCE_SECONDS = 10  # A network file system may show a new file late.


def check_shared_folder(world: World, folder: Path) -> None:
    """All processes call this together."""
    if world.processes_per_node == world.size:
        return
    marker = folder / f".{uuid4().hex}.partial"
    if world.is_leader:
        marker.touch()
    marker, deadline = world.share(marker), time.monotonic() + PATIENCE_SECONDS
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = world.gather(marker.exists())
    if world.is_leader:
        marker.unlink()
    if not all(seen):
        node = seen.index(False) // world.processes_per_node
        raise UserError(
            f"`output_dir`: node {node} does not see node 0's {marker.parent}. "
            "Put it on a file system that all nodes share, under the same path."
        )
