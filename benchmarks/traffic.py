"""What passes between training processes in one update. One process stands for all, in torch's fake process group."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlcli.config.resolve import model_spec
from rlcli.config.specs import Kept, Layout
from rlcli.models.hardware import Hardware
from rlcli.models.loading import load_policy
from rlcli.parallel.world import World

sys.path.append(str(Path(__file__).parent.parent))

from tests.support.batches import LORA, learn, make_batch, make_config, make_learner
from tests.support.collectives import Collectives
from tests.support.tiny import VOCABULARY, save_model

ALL = Kept(gradients=True, frozen_weights=True, gathered_weights=True)
LAYOUTS = {"4 replicas": Layout(4, 1), "4 shards": Layout(4, 4), "2 x 2 shards": Layout(4, 2)}
GROUPS = 32  # Of about a row each.


def count_traffic(layout, has_adapter, kept=ALL):
    """For a tiny model in bfloat16. `kept` is what a plan would choose, which is all where memory allows."""
    dist.init_process_group("fake", rank=0, world_size=layout.processes, store=FakeStore())
    with tempfile.TemporaryDirectory() as folder:
        config = make_config(save_model(Path(folder), "llama"), pack_length=80, **(LORA if has_adapter else {}))
        spec, world = model_spec(config), _world_of_one_for_all(layout)
        spec = replace(spec, sharding=replace(spec.sharding, kept=kept))
        policy = load_policy(spec, VOCABULARY, Hardware(torch.device("cpu"), torch.bfloat16), world)
    learner, rows = make_learner(config, policy=policy), []
    learner.optimizer.apply_gradients = policy.zero_grad  # The fake group's sums are not numbers to learn from.
    policy.register_forward_pre_hook(lambda *_: rows.append(None))
    with Collectives() as collectives:
        learn(learner, make_batch([[0, 1, 2, 3]] * GROUPS, config))
    dist.destroy_process_group()

    counts = collectives.counts
    units = [unit for unit in policy.modules() if isinstance(unit, FSDPModule)]
    trained_units = len(units) - has_adapter  # The root has no adapter.
    return {
        "rows": len(rows),
        "reductions per unit": max(counts["reduce_scatters"], counts["all_reduces"]) / trained_units,
        "bytes gathered": counts["gather_bytes"],
        "bytes reduced": counts["reduce_scatter_bytes"] + counts["all_reduce_bytes"],
    }


def _world_of_one_for_all(layout):
    """With no others to hear from, it takes their figures to be its own."""
    with patch.object(dist, "new_group", partial(_fake_group, dist.new_group)):
        world = World(layout)
    world.gather = lambda value: [value] * world.size
    world.scatter = lambda make_values: make_values()[0]
    return world


def _fake_group(new_group, *arguments, **options):
    return new_group(*arguments, **options | {"backend": "fake"})


if __name__ == "__main__":
    print("| Layout | Trains | Keeps | Rows | Reductions per FSDP unit | Bytes gathered | Bytes reduced |")
    print("|---" * 7 + "|")
    for name, layout in LAYOUTS.items():
        for trains, has_adapter in (("all", False), ("LoRA", True)):
            for keeps, kept in (("nothing", Kept()), ("all", ALL)):
                figures = " | ".join(f"{value:,.0f}" for value in count_traffic(layout, has_adapter, kept).values())
                print(f"| {name} | {trains} | {keeps} | {figures} |")
