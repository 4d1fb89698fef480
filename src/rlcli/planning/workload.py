"""All that the planner knows about a run. The model's parameters are counted from its config alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedConfig

from rlcli.config.code_paths import is_model_path
from rlcli.config.specs import Kept, Layout, ModelSpec, RewardsSpec
from rlcli.models.anatomy import decoder_of, linear_layers, tower_parameters
from rlcli.models.fusion import fuses_all_mlps
from rlcli.models.head import router_coefficient
from rlcli.models.loading import skeleton
from rlcli.models.lora import add_adapter
from rlcli.models.probe import recurrent_layers, unpackable_layers
from rlcli.models.quantised import FOUR_BIT, stored_format
from rlcli.models.shape import Shape
from rlcli.models.weights import has_plain_adapter
from rlcli.sampling.vllm.command import LORA_RANKS


@dataclass(frozen=True)
class ModelSize:
    """Sizes are numbers of parameters."""

    shape: Shape
    base: int  # Without any adapter.
    embeddings: int  # With the head.
    linear: int  # The weights of the inner linear layers, which are all that QLoRA quantises.
    linear_widths: int  # Their inputs and outputs together, which is the size of a LoRA of rank 1.
    largest: int  # Of one tensor.
    adapter: int = 0
    has_plain_adapter: bool = False  # vLLM can load it as an adapter.
    shares_prompts: bool = True
    has_fused_mlps: bool = False
    is_hybrid: bool = False
    is_stored_in_four_bits: bool = False
    towers: int = 0  # Of a multimodal model.
    frozen_towers: int = 0

    @property
    def block(self) -> int:
        """Of one decoder layer."""
        return (self.base - self.embeddings - self.towers) // self.shape.layers

    @property
    def sent(self) -> int:
        """Of a full sync, which lists a tied head beside its embeddings."""
        return self.base - self.embeddings + max(self.embeddings, 2 * self.shape.vocabulary * self.shape.hidden)

    def with_lora(self, rank: int) -> "ModelSize":
        return replace(self, adapter=rank * self.linear_widths, has_plain_adapter=True)


@dataclass(frozen=True)
class Choices:
    """What the user has set. The planner chooses whatever is None, and never changes the rest."""

    use_vllm: bool | None = None
    pack_length: int | None = None
    gradient_checkpointing: bool | None = None
    sleeps: bool | None = None
    memory_share: float | None = None
    tensor_parallel_size: int | None = None
    data_parallel_size: int | None = None

    @property
    def demand_vllm(self) -> bool:
        """Setting any option of the server rules out falling back to the built-in sampler."""
        values = self.use_vllm, self.sleeps, self.memory_share, self.tensor_parallel_size, self.data_parallel_size
        return any(values)


CONFIG_KEYS = {
    "use_vllm": "trl.use_vllm",
    "pack_length": "pack_length",
    "gradient_checkpointing": "gradient_checkpointing",
    "sleeps": "trl.vllm_enable_sleep_mode",
    "memory_share": "vllm.gpu_memory_utilization",
    "tensor_parallel_size": "vllm.tensor_parallel_size",
    "data_parallel_size": "vllm.data_parallel_size",
}


@dataclass(frozen=True)
class RunningServer:
    """A server that this run does not start, and so cannot shape."""

    gpus: tuple[str, ...] = ()  # Those of this machine, if they are known.
    memory_share: float = 0.0
    sleeps: bool = False


@dataclass(frozen=True)
class Workload:
    model: ModelSize
    prompts: int  # In a step.
    group_size: int
    prompt_length: int  # Of the longest.
    completion_length: int

    layout: Layout = field(default_factory=Layout)
    trainers: int = 1  # The training processes on the GPUs that are planned for. They take the first ones.
    trains: bool = True  # False for an evaluation.
    is_frozen: bool = False  # The base weights are not trained, although there is no adapter.
    dtype: str = "bfloat16"
    is_quantised: bool = False
    optimizer: str = "adamw_torch_fused"
    has_reference: bool = False
    offloads: bool = False
    reshards: bool = True
    may_keep_weights: bool = True  # False if the user has asked for resharding.
    kept: Kept = field(default_factory=Kept)
    host_bytes: int = 0  # The memory that processes on a CPU share.
    uses_flash: bool = True
    reward_bytes: int = 0  # Of reward models, which load on the first GPU.
    teacher: ModelSize | None = None  # One that is loaded beside the policy, and sharded like it.
    is_own_teacher: bool = False  # Then there is another copy of the trained weights.
    teacher_context: int = 0  # The tokens that a teacher reads besides the prompt.
    examples: int = 0  # In a step of the warm start.
    example_length: int = 0  # Of the longest, with its prompt.

    choices: Choices = field(default_factory=Choices)
    running_server: RunningServer | None = None
    needs_server: bool = False  # For `rlcli vllm-serve`, where the built-in sampler is no way out.
    colocates: bool = False
    samples_during_update: bool = False
    server_dtype: str | None = None  # If the user has set it.
    server_context: int | None = None  # Likewise.
    can_use_nccl: bool = True

    def for_evaluation(self, model: ModelSpec) -> "Workload":
        """With no update, there is no optimiser's state and no reference, and the server never sleeps."""
        choices = replace(self.choices, sleeps=False)
        work = replace(self, trains=False, optimizer="sgd", has_reference=False, is_own_teacher=False, choices=choices)
        return replace(work, is_frozen=model.is_frozen, is_quantised=model.is_quantised)

    @property
    def width(self) -> int:
        """Bytes of one number in the computation."""
        return width_of(self.dtype)

    @property
    def trained(self) -> int:
        return self.model.base - self.model.frozen_towers if self.trains_base else self.model.adapter

    @property
    def trains_base(self) -> bool:
        return not self.model.adapter and not self.is_frozen

    @property
    def frozen(self) -> int:
        return self.model.base + self.model.adapter - self.trained

    @property
    def sampled_length(self) -> int:
        return self.prompt_length + self.completion_length

    @property
    def rollout_length(self) -> int:
        """Of the longest sequence that is trained, which may be an example of the warm start."""
        return max(self.sampled_length, self.example_length)

    @property
    def step_length(self) -> int:
        return max(self.prompts * self.group_length, self.examples * self.example_length)

    @property
    def group_length(self) -> int:
        return self.prompt_length + self.group_size * self.completion_length


def width_of(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def measure_model(spec: ModelSpec, model_config: PreTrainedConfig, router_weight: float | None = None) -> ModelSize:
    """Builds the model and its adapter without memory, which also shows whether the LoRA targets exist."""
    model = skeleton(spec, model_config)
    router_coefficient(model, router_weight)
    outer_layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
    if (per_layer := getattr(decoder_of(model), "embed_tokens_per_layer", None)) is not None:  # Gemma 4's.
        outer_layers.append(per_layer)
    in_towers = set(tower_parameters(model))
    matrices = [layer.weight for layer in linear_layers(model).values() if layer.weight not in in_towers]
    size = ModelSize(
        shape=Shape.of(model_config),
        base=_count(model.parameters()),
        embeddings=_count(nn.ModuleList(outer_layers).parameters()),
        towers=_count(in_towers),
        frozen_towers=_count(in_towers) if spec.freeze_mm_modules else 0,
        linear=_count(matrices),
        linear_widths=sum(sum(matrix.shape) for matrix in matrices),
        largest=max(parameter.numel() for parameter in model.parameters()),
        shares_prompts=not unpackable_layers(model),
        has_fused_mlps=fuses_all_mlps(model) and not unpackable_layers(model),
        is_hybrid=bool(recurrent_layers(model_config)),
        is_stored_in_four_bits=stored_format(model_config) == FOUR_BIT,
    )
    if not spec.lora:
        return size
    with torch.device("meta"):
        adapted = add_adapter(model, spec, with_weights=False)
    trained = _count(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    return replace(size, adapter=trained, has_plain_adapter=has_plain_adapter(adapted, max(LORA_RANKS)))


def reward_model_bytes(spec: RewardsSpec) -> int:
    """What one process needs for the weights of all the config's reward models. They load in their files' type."""
    total = 0
    for reward in spec.functions:
        if not is_model_path(reward.path, reward.search):
            continue
        options = {"trust_remote_code": spec.trust_remote_code}
        model_config = AutoConfig.from_pretrained(reward.search.locate(reward.path), **options)
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(model_config, **options)
        total += sum(parameter.nbytes for parameter in model.parameters())
    return total


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
