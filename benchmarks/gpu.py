"""rlcli and TRL on one GPU: LoRA on a random model of Qwen3-0.6B's shape. It needs no network and no vLLM.

Training tokens are those of every rollout with its prompt. The share of peak FLOP/s counts a group's prompt once for
both trainers, and nothing that is recomputed. Each trainer's first step is a warm-up, and is left out.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from trainers import has_gpu, in_new_process, run_rlcli, run_trl
from workloads import base_config, prepare_model, write_prompts

GROUP_SIZE = 8
# Dense bfloat16, by the first of these words that the card's name has.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312, "4090": 165}
COLUMNS = "Trainer", "Training tokens/s", "Share of peak FLOP/s", "Sampled tokens/s", "Step, s", "Peak GB"


def device_name():
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"


def update_flops(folder, arguments):
    """Under LoRA a weight is used once in each direction. Attention's backward pass is twice its forward pass."""
    from transformers import AutoConfig

    model, prompt, completion = AutoConfig.from_pretrained(folder), arguments.prompt_tokens, arguments.completion_tokens
    queries, keys = model.num_attention_heads * model.head_dim, model.num_key_value_heads * model.head_dim
    layer = model.hidden_size * (2 * queries + 2 * keys + 3 * model.intermediate_size)
    sampled = GROUP_SIZE * completion
    products = model.num_hidden_layers * layer * (prompt + sampled) + model.hidden_size * model.vocab_size * sampled
    pairs = prompt**2 / 2 + sampled * (prompt + completion / 2)
    return arguments.prompts * (4 * products + 12 * model.num_hidden_layers * queries * pairs)


def compare(arguments, folder):
    model, device = in_new_process(prepare_model, arguments.model, folder), in_new_process(device_name)
    peak = arguments.peak_tflops or next((rate for name, rate in PEAK_TFLOPS.items() if name in device), None)
    flops = in_new_process(update_flops, model, arguments)
    data = write_prompts("random", "gpu", folder, tokens=arguments.prompt_tokens)
    settings = base_config(model, data, Path(folder, "out"))
    settings |= {"max_steps": 1 + arguments.steps, "prompts_per_step": arguments.prompts, "lora_r": 16}
    settings["trl"] |= {"max_completion_length": arguments.completion_tokens, "num_generations": GROUP_SIZE, "beta": 0}

    def measure(label, *call):
        try:
            run = in_new_process(*call)
        except RuntimeError as error:  # Out of memory.
            print(f"<!-- {label}: {str(error).splitlines()[0]} -->")
            return
        steps = run.steps[1:]
        sampled = median(step["tokens"] for step in steps)
        trained = sampled + arguments.prompts * GROUP_SIZE * arguments.prompt_tokens
        update = median(step["step"] - step["sampling"] - step["rewards"] for step in steps)
        sampling, whole = (median(step[phase] for step in steps) for phase in ("sampling", "step"))
        share = f"{flops / update / (peak * 1e12):.1%}" if peak else "give --peak-tflops"
        rates = f"{trained / update:,.0f} | {share} | {sampled / sampling:,.0f}"
        print(f"| {label} | {rates} | {whole:.1f} | {run.peak_bytes / 1e9:.1f} |", flush=True)

    print(f"On {device}:\n", f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n")
    for size in arguments.micro_batches:
        measure(f"TRL, micro-batch {size}", run_trl, settings, size)
    measure("rlcli", run_rlcli, settings)
    if in_new_process(has_gpu):
        measure("rlcli, `torch_compile: false`", run_rlcli, settings | {"torch_compile": False})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random-qwen3-0.6b")
    parser.add_argument("--prompts", type=int, default=8, help="in a step, each with 8 completions")
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--completion-tokens", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[4, 8], help="for TRL")
    parser.add_argument("--peak-tflops", type=float, help="of a card that the benchmark does not know")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), folder)
