"""Throughput with and without `rollout.async_steps`, with vLLM on one CPU core and the trainer on another. Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml
from trainers import in_new_process, run_rlcli
from workloads import base_config, prepare_model, write_prompts

from rlcli.sampling.vllm import registry


def measure(arguments, folder):
    server_core, trainer_core = sorted(os.sched_getaffinity(0))[:2]
    model = in_new_process(prepare_model, "random-small", folder)
    settings = base_config(model, write_prompts("random", "short", folder), Path(folder, "out"))
    settings["trl"] |= {"use_vllm": True, "max_completion_length": 64, "num_iterations": arguments.iterations}
    settings |= {"vllm": {"executable": arguments.vllm, "max_model_len": 256}, "max_steps": 14, "prompts_per_step": 4}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(settings))

    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.sched_setaffinity(0, {server_core})
    server = subprocess.Popen([sys.executable, "-m", "rlcli", "vllm-serve", f"{folder}/config.yaml"], stdout=sys.stderr)
    os.sched_setaffinity(0, {trainer_core})
    try:
        while not registry.records() and server.poll() is None:
            time.sleep(0.1)
        print("| `async_steps` | Seconds per step | Of which updating | Tokens per second |\n|---|---|---|---|")
        for lag in (0, 1):
            # The first steps fill the queue, and the last has nothing to overlap with.
            steps = in_new_process(run_rlcli, settings | {"rollout": {"async_steps": lag}}).steps[2:-1]
            seconds, tokens = (sum(step[key] for step in steps) for key in ("step", "tokens"))
            update = median(step["update"] for step in steps)
            print(f"| {lag} | {seconds / len(steps):.2f} | {update:.2f} | {tokens / seconds:.0f} |", flush=True)
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="the vllm command, if it is in another environment")
    parser.add_argument("--iterations", type=int, default=2, help="updates per step, to make both phases equally long")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), folder)
