"""What each part of rlcli is told about a run. `resolve.py` makes these from a Config, which no such part sees.

A field that has a config key's name has that key's meaning, as docs/config.md gives it.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rlcli.config.in_memory import InMemory

LossType = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo", "dppo", "score_centering"]
Loss = LossType | Literal["supervised"]  # The last is the warm start's.
CorrectionMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
RewardScale = Literal["group", "batch", "none", "mean"]
ResizeAlgorithm = Literal["bilinear", "bicubic", "lanczos"]
OptimizerName = Literal["adamw_torch_fused", "adamw_torch", "adafactor", "sgd"]
PlayerKind = Literal["environment", "agent", "factory"]  # The last is TRL's kind of environment.

ENVIRONMENT, AGENT, FACTORY = "rollout.environment", "rollout.agent", "trl.environment_factory"
SEEDS = "<seeds>"  # The path of a dataset of empty rows, for an environment or an agent that needs only its seed.


@dataclass(frozen=True)
class SearchPath:
    """Where relative and dotted paths are looked up, in order."""

    folders: list[Path]

    def find(self, path: str) -> Path | None:
        for folder in self.folders:
            with suppress(OSError, RuntimeError):  # The text may be no path at all, such as a template.
                if (found := folder / Path(path).expanduser()).exists():
                    return found
        return None

    def locate(self, name: str) -> str:
        """A local folder's full path, or else the name unchanged, for the Hub."""
        return str(self.find(name) or name)


@dataclass(frozen=True)
class FunctionSpec:
    """A reward, tool or transform of the user's."""

    path: str
    key: str  # Where the config names it, for messages.
    search: SearchPath
    kwargs: dict[str, Any] | None = None
    name: str | None = None
    in_memory: InMemory | None = None  # If it was given as an object, for which `path` then stands.
    per_group: bool | None = None  # Of a reward.


@dataclass(frozen=True)
class LoraSpec:
    r: int
    alpha: int
    dropout: float
    target_linear: bool
    target_modules: list[str] | str | None
    modules_to_save: list[str]
    use_rslora: bool
    use_dora: bool = False
    source: str | None = None  # The folder or Hub id of an adapter to start from.


@dataclass(frozen=True)
class Layout:
    processes: int = 1
    shards: int = 1  # Processes that hold one copy of the weights between them.
    context: int = 1  # Processes that share each row.

    @property
    def replicas(self) -> int:
        return self.processes // self.shards

    @property
    def data_parallel_size(self) -> int:
        return self.processes // self.context

    def __str__(self) -> str:
        weights = f"weights sharded over {self.shards}" if self.shards > 1 else "weights replicated"
        rows = f", rows split over {self.context}" if self.context > 1 else ""
        return f"{self.processes} processes, {weights}{rows}"


@dataclass(frozen=True)
class Kept:
    """What each process keeps whole, so that less passes between them. The plan chooses it, as memory allows."""

    gradients: bool = False  # Until the last row of an update, so that they are reduced once.
    frozen_weights: bool = False  # For the whole run, so that they are never gathered.
    gathered_weights: bool = False  # From row to row, until the weights change.


@dataclass(frozen=True)
class ShardingSpec:
    offload_params: bool = False
    reshard_after_forward: bool = True
    kept: Kept = Kept()


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    key: str  # The config key that names it.
    search: SearchPath
    revision: str | None
    trust_remote_code: bool
    special_tokens: dict[str, Any]
    tokens: list[str]
    chat_template: str | None
    chat_template_jinja: str | None


@dataclass(frozen=True)
class ImageSpec:
    processor_kwargs: dict[str, Any]
    image_size: int | tuple[int, int] | None
    image_resize_algorithm: ResizeAlgorithm


@dataclass(frozen=True)
class ModelSpec:
    name: str  # As the user wrote it.
    source: str  # A full path or a Hub id.
    revision: str | None
    trust_remote_code: bool
    tokenizer: TokenizerSpec
    lora: LoraSpec | None
    is_quantised: bool
    seed: int
    bf16: bool | Literal["auto"]
    tf32: bool | Literal["auto"]
    flash_attention: bool | None
    torch_compile: bool | Literal["auto"]
    gradient_checkpointing: bool | None
    sharding: ShardingSpec
    images: ImageSpec
    freeze_mm_modules: bool
    cast_lm_head_to_fp32: bool = False
    most_images: int | None = None  # In one prompt. None until the data has been read.
    is_frozen: bool = False  # Without an adapter, its weights are then held in the compute type.


@dataclass(frozen=True)
class DatasetSpec:
    key: str  # Such as `datasets[0]`.
    index: int
    is_for_evaluation: bool
    search: SearchPath
    transform: FunctionSpec | None
    path: str
    name: str | None
    split: str | None
    data_files: list[str] | None
    ds_type: str | None
    revision: str | None
    prompt_field: str | None
    system_prompt: str | None
    label: str
    share: float | None
    reward_weights: tuple[float | None, ...]  # Of all the run's rewards. None for those that it does not list.
    ends_in_answers: bool  # Its conversations hold what the warm start imitates, which is no part of the prompt.
    in_memory: InMemory | None
    player: str = ""  # The key of its environment or agent.
    routes: tuple[str, ...] = ()  # If that is a mapping, its names, among which the column `environment` chooses.


@dataclass(frozen=True)
class DataSpec:
    datasets: list[DatasetSpec]
    test_datasets: list[DatasetSpec]
    warm_start_datasets: list[DatasetSpec]
    val_set_size: float
    dataset_exact_deduplication: bool
    sequence_len: int | None
    max_completion_length: int
    seed: int
    settings: dict[str, Any]  # The whole config as plain data, which a transform gets as its `cfg`.


@dataclass(frozen=True)
class RewardsSpec:
    functions: list[FunctionSpec]
    weights: list[float]  # The usual ones. Each task has those of its dataset.
    timeout: float
    workers: int
    on_error: Literal["fail", "skip"]
    seed: int
    trust_remote_code: bool
    has_environments: bool  # Of TRL's kind, which a reward may ask for.


@dataclass(frozen=True)
class ToolsSpec:
    functions: list[FunctionSpec]
    max_tool_output: int
    tool_timeout: float
    tool_workers: int


@dataclass(frozen=True)
class PlayerSpec:
    """An environment or an agent: the user's side of an episode."""

    kind: PlayerKind
    function: FunctionSpec
    weights: dict[str, float]


@dataclass(frozen=True)
class EpisodeLimits:
    max_completion_length: int
    max_turns: int | None
    max_turn_length: int | None
    max_tool_calls: int
    max_tool_calling_iterations: int | None
    turn_timeout: float
    max_concurrent_episodes: int
    longest_prompt: int | None  # Of those that an environment or an agent writes.


@dataclass(frozen=True)
class SamplingSpec:
    max_completion_length: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    likeliest: int = 0  # At each place, so many of the likeliest tokens are reported with their log-probs.


@dataclass(frozen=True)
class ServerSpec:
    """Which vLLM servers a run uses, and how it starts one if none is there."""

    model_name: str  # What the server calls the model.
    search: SearchPath
    servers: list[str]
    server_host: str | None  # Of a server to use.
    server_port: int | None
    host: str | None  # For a new server to listen on.
    port: int | None
    timeout: float
    executable: str | None
    max_model_len: int | None
    enable_prefix_caching: bool | None
    enforce_eager: bool | None
    extra_args: list[str]
    temperature: float
    versions_in_flight: int  # How many versions of the weights running requests may have begun with.


@dataclass(frozen=True)
class StreamSpec:
    seed: int
    group_size: int
    evaluation_group_size: int
    shuffles: bool
    async_steps: int
    drops_groups: bool
    active_sampling: bool


@dataclass(frozen=True)
class CreditSpec:
    weights: list[float]
    is_gdpo: bool
    scale_rewards: RewardScale
    max_reward_clip: float | None
    discount: float
    adv_norm: bool
    n_minibatches: int
    loss_type: Loss
    max_completion_length: int
    mask_truncated_completions: bool
    corrects_every_token: bool  # Otherwise only the tokens from older weights get an importance ratio.
    judges: tuple[int, ...] = ()  # The rewards whose missing scores are unknown ones, and so must not count as 0.

    @property
    def is_supervised(self) -> bool:
        return self.loss_type == "supervised"


@dataclass(frozen=True)
class AdaptiveEntropySpec:
    entropy_target: float
    entropy_coef_delta: float
    entropy_coef_min: float
    entropy_coef_max: float


@dataclass(frozen=True)
class LossSpec:
    loss_type: Loss
    temperature: float
    epsilon: float
    upper_epsilon: float
    delta: float | None
    importance_sampling_level: Literal["token", "sequence"]
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float
    dppo_kl_coef: float
    score_centering_min: float
    score_centering_max: float
    off_policy_mask_threshold: float | None
    top_entropy_quantile: float
    beta: float
    use_bias_correction_kl: bool
    entropy_coef: float
    adaptive_entropy: AdaptiveEntropySpec | None
    router_aux_loss_coef: float | None
    correction_mode: CorrectionMode
    correction_bounds: tuple[float | None, float]
    teacher_weight: float = 0.0

    @property
    def has_own_correction(self) -> bool:
        """Its ratio is to the sampler's probability, so it takes no second ratio for that."""
        return self.loss_type in ("dppo", "score_centering")

    @property
    def compares_with_others(self) -> bool:
        """Every token's log-prob is set against the sampler's or the teacher's."""
        return self.has_own_correction or self.off_policy_mask_threshold is not None or bool(self.teacher_weight)


@dataclass(frozen=True)
class LearnerSpec:
    loss: LossSpec
    seed: int
    num_iterations: int
    pack_length: int
    pad_to_multiple_of: int | None
    early_stop_kl: float | None
    early_stop_imp_ratio: float | None
    adaptive_kl: tuple[float, float] | None  # The target and the horizon.
    ref_model_sync_steps: int | None  # None: the reference stays as it began.
    ref_model_mixup_alpha: float
    is_own_teacher: bool = False


@dataclass(frozen=True)
class OptimizerSpec:
    optimizer: OptimizerName
    learning_rate: float
    lr_scheduler: str
    lr_scheduler_kwargs: dict[str, Any]
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float


@dataclass(frozen=True)
class Schedule:
    """How many steps a run has, and what happens at which."""

    prompts_per_step: int
    steps: int
    warmup_steps: int
    eval_interval: int
    eval_on_start: bool
    print_interval: int
    save_interval: int | None
    save_first_step: bool
    save_minutes: float = 0

    def evaluates_after(self, step: int) -> bool:
        if step == 0:
            return self.eval_on_start
        return step % self.eval_interval == 0 or step == self.steps

    def saves_after(self, step: int) -> bool:
        is_due = self.save_interval is not None and (step % self.save_interval == 0 or step == self.steps)
        return is_due or (step == 1 and self.save_first_step)

    def is_save_overdue(self, seconds_since_last: float) -> bool:
        return 0 < 60 * self.save_minutes <= seconds_since_last

    def prints(self, step: int) -> bool:
        return step % self.print_interval == 0 or step in (1, self.steps)


@dataclass(frozen=True)
class OutputSpec:
    folder: Path
    inputs: dict[str, Path]  # By key, the local files that the run reads, and so must not overwrite.
    search: SearchPath
    overwrite_output_dir: bool
    resume_from_checkpoint: str | None
    auto_resume_from_checkpoints: bool
    save_total_limit: int
    save_only_model: bool
    hub_model_id: str | None
    hub_private_repo: bool


@dataclass(frozen=True)
class BestSpec:
    """How a run chooses among its evaluations."""

    metric: str
    greater_is_better: bool
    load_best_model_at_end: bool
    early_stopping_patience: int | None


@dataclass(frozen=True)
class ReportSpec:
    settings: dict[str, Any]  # Every key with its value, without secrets.
    changed_settings: dict[str, Any]  # Those that are not at their defaults.
    algorithm: str
    weights: list[float]
    base_model: str
    is_model_local: bool
    adapter: str | None
    mask_truncated_completions: bool
    log_rollouts_steps: int
    log_completions: bool
    num_completions_to_print: int | None
    use_tensorboard: bool
    wandb: dict[str, Any] | None  # The `wandb_` keys without that prefix, if the run logs there.
    is_supervised: bool
    has_teacher: bool
    best: BestSpec | None
    has_rewards: bool
    player_weights: dict[str, float]

    def weight_of(self, index: int, name: str) -> float:
        """The reward functions come first, and then the rewards that environments and agents name."""
        return self.weights[index] if index < len(self.weights) else self.player_weights.get(name, 1.0)

    @property
    def tuning(self) -> str:
        return {None: "all weights", "lora": "LoRA", "qlora": "QLoRA"}[self.adapter]
