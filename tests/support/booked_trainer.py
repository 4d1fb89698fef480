"""Make a trainer on the CPU plan for GPUs, and book its memory in the ledger that its server uses."""

import os

import ledger  # From tests/support/in_vllm, which must be on the path.

from rlcli.commands import build
from rlcli.models.hardware import Hardware
from rlcli.planning.plan import parse_gpus
from rlcli.training.learner import Learner

RESIDENT, PEAK = 0.1, 0.9


def install(patch):
    rank, gpus = os.environ.get("RANK", "0"), parse_gpus(f"{os.environ.get('WORLD_SIZE', 1)}xH100")

    def booking(name, share, then):
        def booked(*arguments):
            ledger.book(f"rank {rank}", name, [rank], share)
            return then(*arguments)

        return booked

    for module in ("rlcli.commands.devices", "rlcli.commands.selftest.runs"):
        patch.setattr(f"{module}.visible_gpus", lambda: gpus)
    patch.setattr(Hardware, "memory_bytes", 1)  # So that it rehearses, as on a GPU.
    patch.setattr(build, "load_policy", booking("load", RESIDENT, build.load_policy))
    # Torch's allocator keeps its peak until the cache is emptied.
    patch.setattr(Learner, "rehearse", booking("rehearse", PEAK, Learner.rehearse))
    patch.setattr(Learner, "update", booking("update", PEAK, Learner.update))
    patch.setattr("torch.accelerator.empty_cache", booking("free", RESIDENT, lambda: None))
