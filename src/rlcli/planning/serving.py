"""The ways to lay a vLLM server over some GPUs, and the share of their memory that it needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlcli.planning import memory
from rlcli.planning.plan import GIB, DoesNotFit, Gpu, as_sum, gigabytes
from rlcli.planning.workload import Workload
from rlcli.sampling.vllm.command import ServerPlan

# A cache that is sized to a step gets this much more, in case vLLM's own needs are above our figure.
SPARE_CACHE = 2 * GIB
# vLLM's own limits on the sequences that run at once, below and above this size of GPU.
LARGE_GPU, MOST_SEQUENCES_ON_SMALL, MOST_SEQUENCES_ON_LARGE = 70 * GIB, 256, 1024


def bare_server(work: Workload, gpus: Sequence[Gpu]) -> ServerPlan:
    """A server with its precision and its way of taking weights settled."""
    dtype = work.server_dtype or work.dtype
    # vLLM's LoRA kernels for a GPU take only 16 bits.
    if gpus and work.model.has_plain_adapter and dtype == "float32" and not work.server_dtype:
        dtype = "bfloat16" if all(gpu.has_bfloat16 for gpu in gpus) else "float16"
    return ServerPlan(
        dtype=dtype,
        tensor_parallel_size=work.choices.tensor_parallel_size or 1,
        data_parallel_size=work.choices.data_parallel_size or 1,
        loads_adapters=work.model.has_plain_adapter and not (gpus and dtype == "float32"),
    )


def pools(work: Workload, gpus: Sequence[Gpu]) -> list[Sequence[Gpu]]:
    """Where the server may go, best first: on the GPUs that no trainer uses, or on all. It stays on the first node."""
    node = [gpu for gpu in gpus if gpu.node == 0]
    needed = (work.choices.tensor_parallel_size or 1) * (work.choices.data_parallel_size or 1)
    if needed > len(node):
        raise DoesNotFit(
            f"`vllm.tensor_parallel_size` x `vllm.data_parallel_size` is {needed}, but only {len(node)} GPUs are "
            f"visible ({', '.join(gpu.name for gpu in node)})."
        )
    if work.colocates:
        return [node[: max(work.trainers, needed)]]
    spare = node[work.trainers :]
    return [spare, node] if needed <= len(spare) < len(node) else [node]


def layouts(work: Workload, pool: Sequence[Gpu], trainers: Sequence[Gpu]) -> Iterator[ServerPlan]:
    # vLLM sets a recurrent state aside for every sequence that may run, so a hybrid gets no spare ones.
    least = 1 if work.model.is_hybrid else MOST_SEQUENCES_ON_SMALL
    for split, replicas in _parallel_sizes(work, len(pool)):
        count = split * replicas
        used = pool[:count] if work.colocates else pool[-count:]
        is_large = min(gpu.total_bytes for gpu in used) >= LARGE_GPU
        most = MOST_SEQUENCES_ON_LARGE if is_large else MOST_SEQUENCES_ON_SMALL
        completions = math.ceil(work.prompts / replicas) * work.group_size
        yield replace(
            bare_server(work, used),
            gpus=tuple(gpu.name for gpu in used),
            tensor_parallel_size=split,
            data_parallel_size=replicas,
            is_shared=any(gpu in trainers for gpu in used),
            max_sequences=min(max(completions, least), most),
        )


def _parallel_sizes(work: Workload, gpus: int) -> list[tuple[int, int]]:
    """Tensor and data parallel sizes. Most replicas first, as tensor parallelism costs a collective in every layer."""
    split, replicas = work.choices.tensor_parallel_size, work.choices.data_parallel_size
    splits = [split] if split else [size for size in range(1, gpus // (replicas or 1) + 1) if _can_split(work, size)]
    if work.model.shape.experts_per_token and not replicas:
        # vLLM cuts each expert over all replicas, which then run in step, and fails if that leaves a remainder.
        return [(splits[-1], 1)]
    return [(size, replicas or gpus // size) for size in splits]


def _can_split(work: Workload, size: int) -> bool:
    """vLLM shares out the heads and the width of each MLP or expert. It may repeat key heads."""
    shape = work.model.shape
    width = shape.intermediate // max(shape.experts_per_token, 1)
    splits_key_heads = shape.key_heads % size == 0 or size % shape.key_heads == 0
    return shape.heads % size == 0 and width % size == 0 and splits_key_heads


def step_tokens(work: Workload, server: ServerPlan) -> int:
    """The cache in which one replica runs its part of a step all at once."""
    blocks = work.group_size * memory.VLLM_BLOCK_TOKENS
    return math.ceil(work.prompts / server.data_parallel_size) * (work.group_length + blocks)


def share_for_a_step(work: Workload, server: ServerPlan, gpus: Sequence[Gpu]) -> float:
    tokens = max(step_tokens(work, server), fewest_tokens(work))
    cache = tokens * memory.cache_bytes_per_token(work, server) + SPARE_CACHE
    needed = sum(memory.server_base(work, server).values()) + cache
    return math.ceil(100 * needed / _smallest(server, gpus).total_bytes) / 100


def fewest_tokens(work: Workload) -> int:
    """vLLM needs a cache for its longest sequence. Unless it is asked for, it must also have one for a whole group."""
    longest = max(work.sampled_length, work.server_context or 0) + memory.VLLM_BLOCK_TOKENS
    return longest if work.choices.demand_vllm else max(longest, work.group_length)


def with_share(work: Workload, server: ServerPlan, gpus: Sequence[Gpu], share: float) -> ServerPlan:
    gpu = _smallest(server, gpus)
    base, per_token = memory.server_base(work, server), memory.cache_bytes_per_token(work, server)
    tokens = int(share * gpu.total_bytes - sum(base.values())) // per_token
    if tokens >= fewest_tokens(work):
        return replace(server, memory_share=share, cache_tokens=tokens)
    needs = as_sum(base | {"cache": fewest_tokens(work) * per_token})
    if work.choices.memory_share:
        cause = f"`vllm.gpu_memory_utilization: {share}` gives it"
    else:
        cause = "the trainer leaves it" if server.is_shared else "it can have"
    raise DoesNotFit(f"vLLM needs {needs} on GPU {gpu.name}, and {cause} {gigabytes(share * gpu.total_bytes)}.")


def _smallest(server: ServerPlan, gpus: Sequence[Gpu]) -> Gpu:
    return min((gpu for gpu in gpus if gpu.name in server.gpus), key=lambda gpu: gpu.total_bytes)


def has_ample_cache(work: Workload, server: ServerPlan) -> bool:
    """Otherwise the weights crowd out the cache, and it pays to spread them over more GPUs."""
    cache = server.cache_tokens * memory.cache_bytes_per_token(work, server)
    return server.cache_tokens >= step_tokens(work, server) / 2 or cache >= memory.server_base(work, server)["weights"]
