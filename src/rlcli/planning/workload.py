"""All that the planner knows about a run."""

from dataclasses import dataclass, field, replace

from rlcli.config.specs import Layout, ModelSpec
from rlcli.planning.model_size import ModelSize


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
        """A setting of the server cannot be kept without one."""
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
    uses_flash: bool = True
    reward_bytes: int = 0  # Of reward models, which load on the first GPU.

    choices: Choices = field(default_factory=Choices)
    running_server: RunningServer | None = None
    colocates: bool = False
    samples_during_update: bool = False
    server_dtype: str | None = None  # If the user has set it.
    server_context: int | None = None  # Likewise.
    can_use_nccl: bool = True

    def for_evaluation(self, model: ModelSpec) -> "Workload":
        """With no update, there is no optimiser's state and no reference, and the server never sleeps."""
        work = replace(
            self, trains=False, optimizer="sgd", has_reference=False, choices=replace(self.choices, sleeps=False)
        )
        return replace(work, is_frozen=model.is_frozen, is_quantised=model.is_quantised)

    @property
    def width(self) -> int:
        """Bytes of one number in the computation."""
        return width_of(self.dtype)

    @property
    def trained(self) -> int:
        return self.model.adapter or (0 if self.is_frozen else self.model.base)

    @property
    def frozen(self) -> int:
        return self.model.base + self.model.adapter - self.trained

    @property
    def rollout_length(self) -> int:
        return self.prompt_length + self.completion_length

    @property
    def group_length(self) -> int:
        return self.prompt_length + self.group_size * self.completion_length


def width_of(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
