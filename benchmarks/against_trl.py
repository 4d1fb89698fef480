"""rlcli and TRL's GRPOTrainer in turn, on the same model, prompts, precision and settings.

For a GPU, benchmarks/gpu.py has a larger workload, and needs no network.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

from trainers import has_gpu, in_new_process, run_rlcli, run_trl
from workloads import NEW_TOKENS, base_config, prepare_model, write_prompts

VARIANTS = ("lora", "full", "no-kl", "vllm")
HEADER = "| Workload | Trainer | ms per token | Speed-up | Sampling | Rewards | Sync | Update | Peak GB |"


def settings_for(arguments, model, workload, variant, folder):
    settings = base_config(model, write_prompts(arguments.data, workload, folder), Path(folder, "out"))
    settings["trl"] |= {"max_completion_length": NEW_TOKENS[workload], "use_vllm": variant == "vllm"}
    settings["trl"] |= {"beta": 0} if variant == "no-kl" else {}
    settings["vllm"] = {"executable": arguments.vllm} if variant == "vllm" else {}
    return settings | {"max_steps": arguments.steps} | ({"adapter": None} if variant == "full" else {})


def best_micro_batch(settings, sizes):
    """By the update's time for one group, after a step of warm-up."""
    trial = {"max_steps": 2, "prompts_per_step": 1, "trl": settings["trl"] | {"num_generations": max(2, *sizes)}}
    seconds = {}
    for size in sizes if len(sizes) > 1 else []:
        try:
            step = in_new_process(run_trl, settings | trial, size).steps[-1]
            seconds[size] = step["step"] - step["sampling"]
        except RuntimeError as error:  # Out of memory.
            print(f"<!-- TRL at micro-batch {size}: {str(error).splitlines()[0]} -->")
    if seconds:
        print(
            f"<!-- TRL's update by micro-batch size, in seconds: { {k: round(v, 1) for k, v in seconds.items()} } -->"
        )
    return min(seconds, key=seconds.get, default=sizes[0])


def floor_per_token(settings):
    """Seconds for the multiplications that a step cannot avoid, at this device's best rate for a large product."""
    import torch
    from transformers import AutoConfig

    from rlcli.models.hardware import Hardware
    from rlcli.models.onednn import fast_products

    model = AutoConfig.from_pretrained(settings["base_model"])
    rows = [json.loads(line) for line in Path(settings["output_dir"], "rollouts.jsonl").read_text().splitlines()]
    prompt, completion = (fmean(len(row[key]) for row in rows) for key in ("prompt_ids", "completion_ids"))
    hidden, shared = model.hidden_size, prompt / settings["trl"]["num_generations"]
    keys = hidden * model.num_key_value_heads / model.num_attention_heads
    linear = 2 * model.num_hidden_layers * hidden * (2 * hidden + 2 * keys + 3 * model.intermediate_size)
    attention = 4 * model.num_hidden_layers * hidden * (shared * prompt / 2 + completion * (prompt + completion / 2))
    products = linear * (shared + completion) + 2 * hidden * model.vocab_size * completion
    forward_passes = 2 + bool(settings["trl"]["beta"])
    operations = products * (forward_passes + (1 if settings["adapter"] else 2)) + attention * (forward_passes + 2)

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    tokens, dtype = (2048, torch.float32) if device.type == "cpu" else (2**16, torch.bfloat16)
    inputs, weight = (
        torch.randn(size, hidden, device=device, dtype=dtype) for size in (tokens, model.intermediate_size)
    )
    seconds = []
    for _ in range(30):
        started = time.perf_counter()
        with fast_products(Hardware(device, dtype), hidden):
            (inputs @ weight.T)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    rate = 2 * tokens * weight.numel() / min(seconds)
    return operations / rate / completion, rate, prompt, completion


def show(label, trainer, run, baseline):
    shares = [run.share(phase) for phase in ("sampling", "rewards", "sync")]
    speed_up = f"{baseline.seconds_per_token / run.seconds_per_token:.1f}x" if baseline else ""
    cells = [label, trainer, f"{1000 * run.seconds_per_token:.1f}", speed_up]
    cells += [*(f"{share:.0%}" for share in [*shares, 1 - sum(shares)]), f"{run.peak_bytes / 1e9:.1f}"]
    print("|", " | ".join(cells), "|", flush=True)


def compare(arguments, folder):
    model = in_new_process(prepare_model, arguments.model, folder)
    print(HEADER, "|---" * 9 + "|", sep="\n")
    for workload in arguments.workloads:
        micro_batch, baselines = None, {}
        for variant in arguments.variants:
            settings, label = settings_for(arguments, model, workload, variant, folder), f"{workload}, {variant}"
            if variant != "vllm" and not arguments.without_trl:
                micro_batch = micro_batch or best_micro_batch(settings, arguments.micro_batches)
                baselines[variant] = in_new_process(run_trl, settings, micro_batch)
                show(label, f"TRL, micro-batch {micro_batch}", baselines[variant], None)
            show(label, "rlcli", in_new_process(run_rlcli, settings), baselines.get(variant.replace("vllm", "lora")))
            if variant == "lora":
                if not in_new_process(has_gpu):
                    same = in_new_process(run_rlcli, settings, False)
                    show(label, "rlcli, on TRL's matrix library", same, baselines.get(variant))
                floor, rate, prompt, completion = in_new_process(floor_per_token, settings)
                about = f"floor at {rate / 1e9:.0f} GFLOP/s, for {prompt:.0f} + {completion:.0f} tokens"
                print(f"| {label} | {about} | {1000 * floor:.1f} |" + " |" * 6, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or random-0.5b, random-1.5b")
    parser.add_argument("--data", default="openai/gsm8k", help="or GSM8K's train.jsonl, or random")
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto")
    parser.add_argument("--workloads", nargs="+", choices=list(NEW_TOKENS), default=list(NEW_TOKENS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL gets the best")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--vllm", help="the vllm command, if it is in another environment")
    parser.add_argument("--without-trl", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, folder)
