"""Under torchrun: make one update for each of a list of cases, and store what it did."""

import sys
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from rlcli.config.resolve import model_spec
from rlcli.config.schedule import make_layout
from rlcli.data.processor import sample_image
from rlcli.models.hardware import Hardware
from rlcli.models.loading import load_model_config, processor_for
from rlcli.models.rows import Segment, build_row
from rlcli.models.weights import GatheredPolicy
from rlcli.parallel.sharding import local
from rlcli.parallel.world import World
from rlcli.types import ModelInput, Turn
from tests.support.batches import (
    change_completion,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    perturb,
    weight_change,
)
from tests.support.collectives import Collectives
from tests.support.plain import flat

REWARDS = [[(1, 0), (0, 10), (0, 3), (1, 1)], [(0, 2), (None, 1), (1, 7), (0, 0)], [(1, 1)] * 4]


def show_image(group, config):
    spec = model_spec(config)
    processor = processor_for(spec, load_model_config(spec))
    ids = processor.inputs(f"See {processor.placeholder}!", [sample_image()])["input_ids"][0].tolist()
    for episode in group.episodes:
        episode.turns = [Turn(ModelInput(ids, (sample_image(),)), episode.turns[0].completion)]


def run_case(keys, processes, unmasked=None, dtype="float32", has_image=False, kept=(), is_counted=False):
    """`unmasked`: mask all rollouts but this many. `kept`: the fields of `Kept` that a plan would have chosen."""
    trl = {"reward_funcs": ["a.a", "b.b"], "reward_weights": [2, 1], "beta": 0.1, "mask_truncated_completions": True}
    config = make_config(**{"pack_length": 48, "ddp_timeout": 777} | keys | {"trl": trl | keys.get("trl", {})})
    world = World(make_layout(config, processes), timeout=timedelta(seconds=config.ddp_timeout))
    policy = make_policy(config, Hardware(torch.device("cpu"), getattr(torch, dtype)), world, int(has_image), kept)
    learner = make_learner(config, policy=policy)
    perturb(policy)
    if kept:  # It must leave neither gradients nor gathered weights behind.
        learner.rehearse(4, 1, 2, 4)
    router_dtypes = set()
    for name, layer in policy.named_modules():
        if name.endswith("mlp.gate"):
            layer.register_forward_pre_hook(lambda router, _: router_dtypes.add(str(router.weight.dtype)))
    batch = make_batch(REWARDS, config)
    if has_image:  # In one group alone, so that some processes have none.
        show_image(batch.groups[0], config)
    if config.trl.loss_type == "score_centering":
        for episode in batch.episodes:
            change_completion(episode, likeliest=[[(7, -0.5), (9, -5.0)]] * episode.sampled_length)
    for episode in batch.episodes[unmasked:] if unmasked is not None else []:
        episode.stop_reason = "length"

    completions = [list(range(9, 9 + length)) for length in (5, 17, 33)][: 3 if policy.shares_prompts else 1]
    logprobs = policy.logprobs(build_row([Segment([3, 4], completions)], torch.device("cpu")), 1.0)
    with Collectives() if is_counted else nullcontext() as collectives:
        change, metrics = weight_change(learner, batch)
    held = [*policy.parameters(), *learner.reference.weights.values()]
    groups = [*world.mesh.get_all_groups(), world.context_group] if world.mesh else []
    return {
        "timeouts": {group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups if group},
        "router_dtypes": router_dtypes,
        "logprobs": logprobs,
        "collectives": dict(collectives.counts) if is_counted else None,
        "change": change,
        "metrics": metrics,
        "merged": flat(tensor for _, tensor in GatheredPolicy(policy).weights(torch.float32)),
        "share_held": sum(local(tensor).numel() for tensor in held) / sum(tensor.numel() for tensor in held),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {
        name: run_case(processes=dist.get_world_size(), **case) for name, case in torch.load(sys.argv[1]).items()
    }
    if dist.get_rank() == 0:
        torch.save(results, sys.argv[1])
    dist.destroy_process_group()
