"""What a step would ask of H100s, counted without one. Needs g++, and a build of torch without CUDA."""

import pickle
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch._inductor import metrics
from traffic import LAYOUTS, count_traffic
from transformers import AutoConfig
from transformers.models.qwen2 import modeling_qwen2

from rlcli.models import fusion
from rlcli.models.rows import common_length
from rlcli.planning.plan import parse_gpus
from rlcli.planning.planner import plan_devices
from rlcli.training.micro_batch import make_micro_batch
from rlcli.training.packing import blank_sample, pack_pieces, shareable
from rlcli.types import ModelInput

sys.path.append(str(Path(__file__).parent.parent))

from tests.support.batches import CPU, LORA, make_config
from tests.support.fake_cuda.elementwise import size_of
from tests.support.fake_cuda.process import fake_cuda_worker
from tests.support.models import PUBLISHED, workload

MODEL, GROUP_SIZE, VOCABULARY = "Qwen2.5-1.5B", 8, 150_000
KEYS = LORA | {"lora_r": 16, "optimizer": "adamw_torch_fused", "prompts_per_step": 32}


def keys_for(completion):
    return KEYS | {"trl": {"num_generations": GROUP_SIZE, "max_completion_length": completion}}


def make_samples(groups, system, prompt, shortest, longest):
    generator = random.Random(0)

    def text(length):
        return generator.choices(range(VOCABULARY), k=length)

    start, samples = text(system), []
    for _ in range(groups):
        own = ModelInput(start + text(prompt))
        lengths = [generator.randint(shortest, longest) for _ in range(GROUP_SIZE)]
        samples += [replace(blank_sample(0, length), prompt=own, ids=text(length)) for length in lengths]
    return samples


def pack(samples, budget, ranks):
    return pack_pieces(shareable(samples, lambda length: False), budget, ranks)


def tokens_over_tree(system, prompt, shortest, longest, gpus=1):
    """With the rows that the plan chooses."""
    cards, samples = parse_gpus(f"{gpus}xH100"), make_samples(32, system, prompt, shortest, longest)
    work = workload(MODEL, make_config(**keys_for(longest)), cards, gpus, system + prompt)
    packs = pack(samples, plan_devices(work, cards).rows.pack_length, gpus)
    paths = sorted(sample.prompt.ids + sample.ids[:-1] for sample in samples)
    tree = sum(map(len, paths)) - sum(map(common_length, paths, paths[1:]))
    return sum(len(make_micro_batch(own, CPU.device).row.ids) for own in packs if own) / tree


def packing_seconds(rollouts, ranks):
    """For the leader to pack and to pickle each rank's share, and for a rank to make its rows."""
    samples = make_samples(rollouts // GROUP_SIZE, 0, 500, 1000, 3000)
    started = time.perf_counter()
    packs = pack(samples, 24_500, ranks)
    packed = time.perf_counter()
    shares = [pickle.dumps(packs[rank::ranks]) for rank in range(ranks)]
    pickled = time.perf_counter()
    for own in pickle.loads(shares[0]):
        make_micro_batch(own, CPU.device)
    return packed - started, pickled - packed, time.perf_counter() - pickled


def inductor_over_assumed():
    """The bytes that Inductor counts for the three fused pieces on this CPU, over those that the count assumes."""
    model = AutoConfig.for_model(**PUBLISHED[MODEL])

    def states(*shape, has_gradient=True):
        return torch.randn(1, 512, *shape, dtype=torch.bfloat16, requires_grad=has_gradient)

    norm = modeling_qwen2.Qwen2RMSNorm(model.hidden_size).bfloat16().requires_grad_(False)
    heads = [states(count, 128).transpose(1, 2) for count in (model.num_attention_heads, model.num_key_value_heads)]
    pieces = [
        (type(norm).forward, norm, states(model.hidden_size)),
        (fusion._gated, torch.nn.SiLU(), states(model.intermediate_size), states(model.intermediate_size)),
        (modeling_qwen2.apply_rotary_pos_emb, *heads, states(128, has_gradient=False), states(128, has_gradient=False)),
    ]
    assumed = 0
    torch._logging.set_logs(inductor_metrics=True)  # Otherwise it does not count.
    with torch._inductor.config.patch(force_disable_caches=True):
        for function, *inputs in pieces:
            outputs = fusion.compiled(function)(*inputs)
            trained = [tensor for tensor in inputs if getattr(tensor, "requires_grad", False)]
            of_outputs = torch.utils._pytree.tree_map(torch.ones_like, outputs)
            assumed += 2 * size_of(inputs, outputs) + size_of(torch.autograd.grad(outputs, trained, of_outputs))
    torch._logging.set_logs()
    return metrics.num_bytes_accessed / assumed


def on_fake_cuda():
    with tempfile.TemporaryDirectory() as folder, fake_cuda_worker(folder) as ask:
        case = {"model": PUBLISHED[MODEL], "prompt_length": 500}
        keys = keys_for(2000) | {"prompts_per_step": 1, "pack_length": 16_500}
        stock, fused = (sum(ask(**case, keys=keys, compiles=compiles).values()) for compiles in (False, True))
        yield "Element-wise GB for a group, with transformers' and peft's layers", stock / 1e9
        yield "The same with rlcli's", fused / 1e9
        lengths = [random.Random(number).randint(1000, 2000) for number in range(32 * GROUP_SIZE)]
        sampling = ask(**case, keys=keys_for(2000), lengths=lengths)
        for name in ("syncs", "launches", "kernels"):
            yield f"Built-in sampler, {name} for each decoding step", sampling[name]


def figures():
    yield "Tokens computed over the prefix tree's", tokens_over_tree(0, 500, 2000, 2000)
    yield "The same, with completions of 1,000 to 3,000", tokens_over_tree(0, 500, 1000, 3000)
    yield "The same, on 8 GPUs", tokens_over_tree(0, 500, 1000, 3000, gpus=8)
    yield "The same, with a system prompt of 2,000 and completions of 200", tokens_over_tree(2000, 500, 200, 200)
    yield "The same, with prompts of 50 after it", tokens_over_tree(2000, 50, 200, 200)
    for rollouts in (2048, 8192, 32768):
        for part, seconds in zip(("packing", "pickling", "a rank's rows"), packing_seconds(rollouts, 64), strict=True):
            yield f"Seconds for {rollouts:,} rollouts on 64 ranks: {part}", seconds
    for name, layout in LAYOUTS.items():
        yield f"Gradient reductions per update, {name}", count_traffic(layout, False)["reductions per unit"]
    yield from on_fake_cuda()
    yield "Inductor's count of the fused pieces' bytes, over the assumed", inductor_over_assumed()


if __name__ == "__main__":
    print("| Counted | Figure |", "|---|---|", sep="\n")
    for label, figure in figures():
        print(f"| {label} | {figure:,.2f} |", flush=True)
