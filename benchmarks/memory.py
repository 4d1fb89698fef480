"""Peak memory per process: of loading a sharded model, and of one long row's activations. Linux, on a CPU."""

import argparse
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch.distributed as dist

from rlcli.config.loading import parse_config
from rlcli.config.resolve import model_spec
from rlcli.config.schedule import make_layout
from rlcli.models.hardware import select_hardware
from rlcli.models.loading import load_policy
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.world import join_world
from rlcli.system.network import free_port


def own_megabytes():
    """Without mapped files, whose pages the kernel can drop at any time."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1024


def growth(work):
    """The result of `work`, and by how much memory rose at its peak, sampled every 2 ms."""
    before = peak = own_megabytes()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not wait([running], timeout=0.002).done:
            peak = max(peak, own_megabytes())
    return running.result(), peak - before


def measure(arguments):
    processes = int(os.environ["WORLD_SIZE"])
    unused = {"rl": "grpo", "trl": {"reward_funcs": ["a.a"]}, "datasets": [{"path": "a"}], "learning_rate": 0}
    layout = {"context_parallel_size": processes, "fsdp_config": {}}
    config = parse_config(
        {"base_model": arguments.model, "adapter": "lora", "lora_target_linear": True} | layout | unused
    )
    with join_world(make_layout(config, processes), config.ddp_timeout) as world:
        hardware = select_hardware(model_spec(config))
        policy, loading = growth(lambda: load_policy(model_spec(config), 0, hardware, world))

        def forward_and_backward(length):
            tokens = random.Random(0).choices(range(1000), k=length)
            row = build_row([Segment(tokens[: length // 2], [tokens[length // 2 :]])], hardware.device)
            with policy.learning():
                policy(row, 1.0).logprobs.sum().backward()

        forward_and_backward(8)  # Gradients and lazy imports are not activations.
        _, activations = growth(lambda: forward_and_backward(arguments.tokens))
        loading, activations = max(world.gather(loading)), max(world.gather(activations))
        if world.is_leader:
            print(f"| {processes} | {loading:.0f} | {activations:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        measure(arguments)
    else:
        print("| Processes and context size | Loading, MiB | Activations, MiB |\n|---|---|---|", flush=True)
        # Without the threshold, glibc keeps freed tensors and the peak says little.
        environment = os.environ | {
            "MALLOC_MMAP_THRESHOLD_": "65536",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        for size in arguments.sizes:
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
            command = [*torchrun, f"--master-port={free_port()}", __file__, "--model", arguments.model]
            subprocess.run([*command, "--tokens", str(arguments.tokens)], env=environment, check=True)
