"""The bytes that the trainer, the built-in sampler and vLLM take on one GPU. docs/gpus.md explains the terms.

The trainer's and the sampler's formulas count tensors, and the tests hold them against runs on fake CUDA tensors.
The constants for CUDA, NCCL and vLLM are allowances, which `rlcli selftest` compares with a real GPU.
"""

from dataclasses import replace

from rlcli.config.specs import Kept
from rlcli.models.head import GPU_VOCABULARY_CHUNK
from rlcli.planning.plan import GIB, Rows
from rlcli.planning.workload import Workload, width_of
from rlcli.sampling.vllm.command import ServerPlan
from rlcli.sampling.vllm.nccl import NCCL_BUFFER
from rlcli.training.packing import COPIED_KEYS_PER_TOKEN

QUANTISED_BYTES = 0.52  # Four bits, and their scales.
STATE_BYTES = {"adamw_torch": 8, "adamw_torch_fused": 8, "adafactor": 0, "sgd": 0}
TOKEN_CHUNK = 4096  # TRL computes logits for so many tokens at a time.

CUDA_CONTEXT = int(0.7 * GIB)  # Of any process that uses a GPU, with cuBLAS's workspace.
NCCL_COMMUNICATORS = GIB // 2

VLLM_GRAPHS = GIB
VLLM_LIBRARIES = GIB // 2  # Workspaces of its attention kernels, outside torch's allocator.
VLLM_PREFILL_TOKENS = 8192
VLLM_BYTES_PER_LOGIT = 40  # It profiles its sampler with top-p, which sorts the vocabulary.
VLLM_BLOCK_TOKENS = 16


def resident(work: Workload) -> dict[str, int]:
    """What a training process holds all the time."""
    share = _share_on_gpu(work)
    frozen_share = 1 if work.kept.frozen_weights else share
    frozen = work.frozen * work.width * frozen_share
    if work.is_quantised:  # Four-bit weights are never sharded.
        frozen = work.model.linear * QUANTISED_BYTES + (work.frozen - work.model.linear) * work.width * frozen_share
    held = {
        "weights": int(frozen + work.trained * 4 * share),
        "optimiser": int(work.trained * STATE_BYTES[work.optimizer] * share),
        "reference": int(work.trained * 4 * share) if work.has_reference else 0,
    }
    if work.teacher:
        held["teacher"] = resident(_of_teacher(work))["weights"]
    elif work.is_own_teacher:
        held["teacher"] = int(work.trained * 4 * share)
    return held


def _of_teacher(work: Workload) -> Workload:
    """The run as the teacher's own model sees it."""
    assert work.teacher
    own = replace(work, model=work.teacher, teacher=None, prompt_length=work.prompt_length + work.teacher_context)
    return replace(own, is_frozen=True, is_quantised=work.teacher.is_stored_in_four_bits, reshards=True, kept=Kept())


def _teacher_pass(work: Workload, rows: Rows) -> int:
    """A forward pass alone keeps nothing of a layer once the next has begun."""
    own = _of_teacher(work)
    tokens = _fullest_row(own, rows.pack_length)
    activations = _layer_bytes(own, rows) + _key_copies(own, rows) + _logit_bytes(own, tokens)
    return _working_weights(own, rows) + activations // work.layout.context


def update(work: Workload, rows: Rows) -> dict[str, int]:
    """A training process at the peak of an update."""
    held = resident(work)
    gradients = int(work.trained * 4 * _share_on_gpu(work))
    if work.kept.gradients:  # FSDP allocates the shards on another stream, so they cannot reuse the whole ones' memory.
        gradients += work.trained * 4
    working = _working_weights(work, rows)
    activations = _activations(work, rows) + _passing_gradients(work)
    if work.optimizer == "adamw_torch":  # Unfused, it holds a root of every second moment once the passes are over.
        activations = max(activations, gradients - working)
    if work.teacher:  # It scores before the update, when there are no gradients yet.
        activations = max(activations, _teacher_pass(work, rows) - gradients - working)
    weights = held.pop("weights") + working
    return {"weights": weights, "gradients": gradients, **held, "activations": activations}


def trainer_overhead(work: Workload) -> int:
    return CUDA_CONTEXT + (NCCL_COMMUNICATORS if work.layout.processes > 1 else 0)


def _share_on_gpu(work: Workload) -> float:
    is_offloaded = work.offloads and work.layout.processes > 1
    return 0 if is_offloaded else 1 / work.layout.shards


def _working_weights(work: Workload, rows: Rows) -> int:
    """Copies of weights in the type of the computation."""
    if work.layout.processes > 1:
        return _gathered_weights(work, keeps_all=work.kept.gathered_weights)
    if work.is_quantised:  # A layer is dequantised to be used.
        return work.model.block * work.width
    return 0 if rows.gradient_checkpointing or work.width == 4 else work.trained * work.width


def _gathered_weights(work: Workload, keeps_all: bool = False) -> int:
    """FSDP gathers the root and two blocks, or all blocks if it does not reshard them."""
    model = work.model
    if _gathers_adapter_alone(work):
        dequantised = model.block if work.is_quantised else 0
        return (model.adapter + dequantised) * work.width
    if work.reshards and not keeps_all:
        return (model.embeddings + model.towers + 2 * model.block) * work.width
    return (model.base + model.adapter) * work.width


def _gathers_adapter_alone(work: Workload) -> bool:
    return work.kept.frozen_weights and not work.trains_base


def _passing_gradients(work: Workload) -> int:
    """The largest gradient on its way into the accumulated ones. It exists in float32 and in the computation's type."""
    model = work.model
    if not work.trains_base:
        return 0
    largest = model.largest
    if work.layout.processes > 1:  # FSDP reduces a whole unit at a time.
        largest = max(model.embeddings, model.block)
    return largest * (4 + work.width)


def _activations(work: Workload, rows: Rows) -> int:
    shape = work.model.shape
    tokens = _fullest_row(work, rows.pack_length)
    layer = _layer_bytes(work, rows)
    kept = shape.layers * layer
    if rows.gradient_checkpointing:  # Each layer's input, and one layer recomputed.
        # Trained embeddings are float32 outside FSDP, and the residual stream takes their type.
        residual_width = 4 if work.trains_base and work.layout.processes == 1 else work.width
        kept = shape.layers * tokens * shape.hidden * residual_width + layer + _key_copies(work, rows)
    backward = max(tokens * 3 * shape.intermediate * work.width, 2 * _key_copies(work, rows))
    backward += tokens * 3 * shape.hidden * 4
    return int((kept + max(backward, _logit_bytes(work, tokens))) / work.layout.context)


def _layer_bytes(work: Workload, rows: Rows) -> int:
    return _fullest_row(work, rows.pack_length) * (_layer_bytes_per_token(work) + _key_bytes(work))


def _key_bytes(work: Workload) -> int:
    """Of one token's keys and values in a layer. SDPA needs them for every query head."""
    shape = work.model.shape
    return 2 * (shape.key_width if work.uses_flash else shape.query_width) * work.width


def _key_copies(work: Workload, rows: Rows) -> int:
    """Each completion attends to a copy of its prompt's keys and values, which only the running layer holds."""
    if not work.model.shares_prompts:
        return 0
    tokens = _fullest_row(work, rows.pack_length)
    prompts = min(work.prompts * work.group_size * work.prompt_length, COPIED_KEYS_PER_TOKEN * tokens)
    return (tokens + prompts) * _key_bytes(work)


def _logit_bytes(work: Workload, tokens: int) -> int:
    return min(tokens, TOKEN_CHUNK) * min(work.model.shape.vocabulary, GPU_VOCABULARY_CHUNK) * (4 + work.width)


def _fullest_row(work: Workload, pack_length: int) -> int:
    if not work.model.shares_prompts:
        return work.rollout_length
    return max(min(pack_length, work.step_length), work.rollout_length)


def _layer_bytes_per_token(work: Workload) -> int:
    """What a layer like Llama's keeps for the backward pass, besides keys and values."""
    shape, width = work.model.shape, work.width
    norms = 2 * shape.hidden * 4  # They compute in float32.
    attention = 2 * shape.query_width * width
    if shape.normalises_heads:
        norms += (shape.query_width + shape.key_width) * 4
    linear_inputs = (2 * shape.hidden + shape.intermediate) * width
    # The gate and the up projection, and without fusion the gate's activation too.
    mlp = (2 if work.model.has_fused_mlps else 3) * shape.intermediate * width
    return norms + attention + linear_inputs + mlp


def sync_buffers(work: Workload, server: ServerPlan) -> int:
    """What a training process needs to gather, merge and send weights, and then to score the probe."""
    probe = 0
    if work.layout.processes > 1:  # The probe is a forward pass beside an awake server.
        probe = _gathered_weights(work)
        if work.layout.shards > 1 and not _gathers_adapter_alone(work):
            # Shards arrive in a buffer, and are copied out of it.
            probe += max(work.model.embeddings, work.model.block) * work.width
    if server.loads_adapters and not work.is_quantised:
        return max(work.model.adapter * 4, probe)
    layer = max(work.model.largest, work.model.block)
    return max(layer * (4 + work.width), probe) + _nccl_bytes(server)


def _nccl_bytes(server: ServerPlan) -> int:
    """What each end of a weight transfer holds. A server on the trainer's GPUs gets files instead."""
    return 0 if server.is_shared else 2 * NCCL_BUFFER + NCCL_COMMUNICATORS


def sampler_weights(work: Workload) -> int:
    """The copies of weights that the built-in sampler adds to the trainer's."""
    if work.layout.processes > 1:  # Every process gathers the whole model.
        if _gathers_adapter_alone(work):
            return _gathered_weights(work)
        quantised = work.model.linear if work.is_quantised else 0
        return (work.trained + work.frozen - quantised) * work.width
    dequantised = work.model.linear // work.model.shape.layers * work.width if work.is_quantised else 0
    return dequantised + (work.trained * work.width if work.width < 4 else 0)


def server_base(work: Workload, server: ServerPlan) -> dict[str, int]:
    """What comes out of vLLM's share of a GPU before its cache does. Its weights are never quantised."""
    shape, width, split = work.model.shape, width_of(server.dtype), server.tensor_parallel_size
    adapters = 3 * work.model.adapter if server.loads_adapters else 0  # Two slots, with the rank rounded up.
    prefill = VLLM_PREFILL_TOKENS * (4 * shape.hidden + 3 * shape.intermediate // split) * width
    logits = server.max_sequences * shape.vocabulary * VLLM_BYTES_PER_LOGIT
    return {
        "weights": (work.model.base // split + adapters) * width,
        "workspace": max(prefill, logits) + _server_libraries(server),
        "graphs": VLLM_GRAPHS,
    }


def server_extra(work: Workload, server: ServerPlan) -> int:
    """What an awake server takes beyond its share."""
    if server.loads_adapters and not work.is_quantised:
        return CUDA_CONTEXT
    reloading = 2 * work.model.largest * width_of(server.dtype)
    return CUDA_CONTEXT + reloading + _nccl_bytes(server)


def server_asleep(server: ServerPlan) -> int:
    """Sleep frees the weights and the cache, and nothing else."""
    return CUDA_CONTEXT + VLLM_GRAPHS + _server_libraries(server)


def _server_libraries(server: ServerPlan) -> int:
    return VLLM_LIBRARIES + (NCCL_COMMUNICATORS if server.tensor_parallel_size > 1 else 0)


def cache_bytes_per_token(work: Workload, server: ServerPlan) -> int:
    """On one GPU. With more GPUs than key heads, vLLM repeats the heads."""
    shape = work.model.shape
    split = min(server.tensor_parallel_size, shape.key_heads)
    return max(1, shape.cache_per_token * width_of(server.dtype) // split)
