"""The top-level keys of a config. The docstrings here are the reference in docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from rlcli.config.fields import (
    Count,
    Label,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
)
from rlcli.config.origin import Origin, section_of
from rlcli.config.sections import (
    DatasetConfig,
    FsdpConfig,
    ObjectiveConfig,
    RayConfig,
    RewardsConfig,
    RolloutConfig,
    SpecialTokens,
    TeacherConfig,
    VllmConfig,
    WarmStartConfig,
)
from rlcli.config.specs import SEEDS, OptimizerName, ResizeAlgorithm, SearchPath
from rlcli.config.trl_section import TrlConfig

ImageSide = Annotated[Count, Field(le=8000)]
LrScheduler = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]


def _names_a_player(data: dict[str, Any]) -> bool:
    keys = ("rollout", "environment"), ("rollout", "agent"), ("trl", "environment_factory")
    return any(isinstance(data.get(section), dict) and data[section].get(key) for section, key in keys)


class Config(Section):
    """A training run. Keys that Axolotl has keep its names and meaning."""

    base_model: Text
    """A Hub id or a folder."""
    revision_of_model: Text | None = None
    """The branch, tag or commit of the model and its tokenizer."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    tokenizer_config: Text | None = None
    """Where the tokenizer is. Unset: with the model."""
    chat_template: Text | None = None
    """A named template, `tokenizer_default`, `tokenizer_default_fallback_<name>` or `jinja`."""
    chat_template_jinja: Text | None = None
    """A template's text or file."""
    special_tokens: SpecialTokens = SpecialTokens()
    tokens: Texts = []
    """Ordinary tokens to add to the vocabulary. Unlike special ones, they stay in the text that rewards get."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of a multimodal model's processor, such as `max_pixels` or `do_image_splitting`."""
    image_size: ImageSide | tuple[ImageSide, ImageSide] | None = None
    """Resize images before the processor gets them: to a square of this side, padded, or to `[width, height]`."""
    image_resize_algorithm: ResizeAlgorithm = "bilinear"
    """How `image_size` resamples."""
    freeze_mm_modules: bool = True
    """Keep a multimodal model's vision tower and its projection as they are."""

    rl: Literal["grpo", "gdpo"]
    """The algorithm. A run without rewards needs none."""
    trl: TrlConfig = TrlConfig()
    warm_start: WarmStartConfig | None = None
    teacher: TeacherConfig | None = None
    vllm: VllmConfig = VllmConfig()
    rewards: RewardsConfig = RewardsConfig()
    rollout: RolloutConfig = RolloutConfig()
    objective: ObjectiveConfig = ObjectiveConfig()

    datasets: Annotated[list[DatasetConfig], Field(min_length=1)]
    """The training data. With an environment or an agent, and `max_steps`, it may be left out."""
    test_datasets: list[DatasetConfig] = []
    """The evaluation data, with the keys of `datasets`."""
    val_set_size: NonNegative = 0.0
    """Hold out this share of the training rows (below 1), or this many, for evaluation."""
    shuffle_merged_datasets: bool = True
    """Shuffle the rows anew in each epoch."""
    dataset_exact_deduplication: bool = False
    """Keep only the first of identical rows."""
    sequence_len: Count | None = None
    """The most tokens in a prompt. Longer ones are dropped and counted, never cut."""
    search_paths: Texts = []
    """Where relative and dotted paths are looked up after the working directory and the config's folder."""

    adapter: Literal["lora", "qlora"] | None = None
    """Unset: train every weight. `qlora` holds the base model in 4 bits, with bitsandbytes."""
    lora_model_dir: Text | None = None
    """An adapter to continue from. Its own settings replace the `lora_` keys."""
    lora_r: Count = 8
    """The adapter's rank."""
    lora_alpha: Count = 8
    """The adapter is scaled by `lora_alpha` / `lora_r`."""
    lora_dropout: Annotated[Share, Field(lt=1)] = 0.0
    """Dropout on the adapter's input while training."""
    lora_target_linear: bool = False
    """Adapt every linear layer but the output head, and the experts of a mixture."""
    lora_target_modules: list[Text] | Text | None = None
    """Names of layers to adapt, or one regular expression. Unset: peft's choice for the model."""
    lora_modules_to_save: Texts = []
    """Layers to train in full beside the adapter."""
    peft_use_rslora: bool = False
    """Scale the adapter by `lora_alpha` / sqrt(`lora_r`)."""
    peft_use_dora: bool = False
    """DoRA: also train the length of each adapted row of weights."""

    prompts_per_step: Count | None = None
    """Groups in a step. Unset: as Axolotl derives it from the batch sizes and the number of processes."""
    micro_batch_size: Count = 1
    """Only sets the default of `prompts_per_step`. `pack_length` governs memory."""
    gradient_accumulation_steps: Count = 1
    """Only sets the default of `prompts_per_step`."""
    max_steps: Whole | None = None
    """Steps of RL. Wins over `num_epochs`. With `warm_start`, 0 stops after it, which is plain SFT."""
    num_epochs: Positive = 1.0
    """Passes over the data."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """Decides the order of prompts, the samples and the adapter's initial values."""

    learning_rate: NonNegative
    """The peak learning rate."""
    optimizer: OptimizerName = "adamw_torch_fused"
    """The optimiser."""
    weight_decay: NonNegative = 0.0
    """Weight decay, on all but biases and norms."""
    adam_beta1: Annotated[Share, Field(lt=1)] = 0.9
    """AdamW's first decay rate."""
    adam_beta2: Annotated[Share, Field(lt=1)] = 0.999
    """AdamW's second decay rate."""
    adam_epsilon: Positive = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0: no clipping."""
    lr_scheduler: LrScheduler = "cosine"
    """One of transformers' schedules."""
    lr_scheduler_kwargs: dict[str, Any] = {}
    """Arguments of that schedule."""
    warmup_steps: Whole | None = None
    """Steps of warm-up. Unset: from `warmup_ratio`, or else 3% of the steps, at most 100."""
    warmup_ratio: Share | None = None
    """Warm-up as a share of the steps."""

    pack_length: Count | None = None
    """Tokens in one forward pass. Changes memory and speed only. Unset: the plan chooses."""
    pad_to_multiple_of: Count | None = None
    """Pad rows to a multiple of this many tokens, for devices that compile each new shape."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. Unset: if a group does not fit a GPU without."""
    bf16: bool | Literal["auto"] = "auto"
    """Compute in bfloat16. `auto`: on a GPU that has it, and not on a CPU. Trained weights stay in float32."""
    tf32: bool | Literal["auto"] = "auto"
    """Allow TensorFloat-32 products on a GPU that has them."""
    flash_attention: bool | None = None
    """Use a flash kernel. Unset: wherever one can run."""
    torch_compile: bool | Literal["auto"] = "auto"
    """Compile the norms, RoPE and SwiGLU of the update into fused kernels. `auto`: on a GPU."""

    context_parallel_size: Count = 1
    """Processes that share each row."""
    fsdp_config: FsdpConfig | None = None
    dp_shard_size: Count | None = None
    """Processes (or context groups) that shard one copy of the weights. Unset: all with `fsdp_config`, else 1."""
    dp_replicate_size: Count | None = None
    """Copies of the weights. Unset: as many as the other sizes leave room for."""
    ddp_timeout: Count = 1800
    """Seconds that a process waits for the others in a collective."""
    launcher: Literal["torchrun", "ray"] = "torchrun"
    """What starts the processes. `ray` uses a running Ray cluster, or else starts a local one."""
    ray: RayConfig = RayConfig()

    output_dir: Text = "./model-out"
    """Where the model and the logs go."""
    overwrite_output_dir: bool = False
    """Replace an earlier run's files in `output_dir`."""
    save_strategy: Literal["epoch", "steps", "no"] = "epoch"
    """When to write a checkpoint, unless `save_steps` says. The last step gets one too, except with `no`."""
    save_steps: Positive | None = None
    """Write a checkpoint every this many steps, or every this share of the run (below 1)."""
    save_minutes: NonNegative = 20.0
    """Also write a checkpoint when this long has passed since the last. 0 or `save_strategy: no` turns it off."""
    saves_per_epoch: Count | None = None
    """Another way to give `save_steps`."""
    save_first_step: bool = False
    """Also write one after the first step."""
    save_total_limit: Whole = 4
    """Checkpoints to keep. 0: all."""
    save_only_model: bool = False
    """Leave the optimiser's state out of checkpoints. Resuming then starts it anew."""
    resume_from_checkpoint: Text | None = None
    """A checkpoint folder to go on from."""
    auto_resume_from_checkpoints: bool = False
    """Go on from the newest whole checkpoint in `output_dir`, if there is one. The same as `--resume`."""
    hub_model_id: Text | None = None
    """Push the result to this Hub repository."""
    hub_private_repo: bool = True
    """Make that repository private, if it is new."""
    eval_steps: Positive | None = None
    """Evaluate every this many steps, or every this share of the run (below 1). The end is always scored."""
    evals_per_epoch: Count | None = None
    """Another way to give `eval_steps`."""
    eval_on_start: bool = True
    """Evaluate before the first step."""
    load_best_model_at_end: bool = False
    """The result is the model of the best evaluation, and not that of the last step."""
    metric_for_best_model: Text | None = None
    """A key of `eval.jsonl`, or a reward's name. Unset: `reward`, or without rewards `teacher/kl` or `loss`."""
    greater_is_better: bool | None = None
    """Unset: unless the metric ends in `loss` or `kl`."""
    early_stopping_patience: Count | None = None
    """Stop after so many evaluations in a row that are no better than the best."""
    logging_steps: Positive = 1
    """Print every this many steps, or every this share of the run. `metrics.jsonl` has every step."""
    log_rollouts_steps: Whole = 1
    """Write every this many steps to `rollouts.jsonl`. 0: none."""
    use_tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `<output_dir>/runs`."""
    use_wandb: bool | None = None
    """Also send the metrics to Weights & Biases. Unset: if `wandb_project` is set."""
    wandb_project: Label | None = None
    """The W&B project."""
    wandb_entity: Label | None = None
    """The W&B team or user."""
    wandb_name: Label | None = None
    """The run's name in W&B."""
    wandb_run_id: Label | None = None
    """The run's id in W&B. Unset: a new one, which resuming keeps."""
    wandb_mode: Literal["online", "offline", "disabled"] | None = None
    """Unset: as WANDB_MODE says."""

    _origin: Origin = Origin()

    @model_validator(mode="before")
    @classmethod
    def _fill_in_for_the_kind_of_run(cls, data: Any) -> Any:
        """A run with no rewards or no RL need not name what only those use."""
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        warm_start, steps = data.get("warm_start"), data.get("max_steps")
        if steps in (-1, "") or (steps == 0 and warm_start is None):  # As in Axolotl, these mean unset.
            del data["max_steps"]
        if not data.get("datasets") and _names_a_player(data):
            data["datasets"] = [{"path": SEEDS}]
        if data.get("max_steps") == 0 or "teacher" in data:
            return {"rl": "grpo"} | data
        return data

    @field_validator(
        "early_stopping_patience",
        "eval_steps",
        "evals_per_epoch",
        "save_steps",
        "saves_per_epoch",
        "adapter",
        "pad_to_multiple_of",
        mode="before",
    )
    @classmethod
    def _off_means_unset(cls, value: Any) -> Any:
        return None if value in (0, -1, "") else value

    @field_validator("wandb_project", "wandb_entity", "wandb_name", "wandb_run_id", "wandb_mode", mode="before")
    @classmethod
    def _empty_means_unset(cls, value: Any) -> Any:
        return None if value == "" else value

    @field_validator("save_strategy", mode="before")
    @classmethod
    def _unquoted_no(cls, value: Any) -> Any:
        return "no" if value is False else value

    @field_validator("val_set_size", "eval_steps", "save_steps", "logging_steps")
    @classmethod
    def _share_or_count(cls, value: float | None) -> float | None:
        if value is not None and value > 1 and not value.is_integer():
            raise ValueError(f"should be a share below 1 or a whole number, not {value}")
        return value

    @property
    def is_gdpo(self) -> bool:
        return self.rl == "gdpo" or self.trl.multi_objective_aggregation == "normalize_then_sum"

    @property
    def has_rl(self) -> bool:
        return self.max_steps != 0

    @property
    def has_held_out_data(self) -> bool:
        return bool(self.test_datasets or self.val_set_size)

    @property
    def tracks_best(self) -> bool:
        return self.has_held_out_data and bool(self.load_best_model_at_end or self.early_stopping_patience)

    @property
    def all_datasets(self) -> dict[str, DatasetConfig]:
        """By key, such as `test_datasets[0]`."""
        lists = {"datasets": self.datasets, "test_datasets": self.test_datasets}
        if self.warm_start:
            lists["warm_start.datasets"] = self.warm_start.datasets
        return {f"{key}[{index}]": entry for key, entries in lists.items() for index, entry in enumerate(entries)}

    @property
    def updates_per_step(self) -> int:
        return self.trl.num_iterations * self.objective.n_minibatches

    @property
    def corrects_sampler(self) -> bool:
        return bool(self.rollout.async_steps or (self.trl.use_vllm and self.trl.vllm_importance_sampling_correction))

    @property
    def chooses_servers(self) -> bool:
        """Whether the config says where vLLM runs, which leaves nothing for a cluster to place."""
        trl = self.trl
        is_elsewhere = trl.vllm_server_host and trl.vllm_server_host not in ("localhost", "127.0.0.1", "0.0.0.0")
        return bool(self.vllm.servers or is_elsewhere or trl.vllm_mode == "colocate")

    @property
    def input_paths(self) -> dict[str, str]:
        """By key, what the config names to be read as a model or as data. Some may be on the Hub."""
        keys = ("base_model", "tokenizer_config", "lora_model_dir", "chat_template_jinja")
        paths = {key: path for key in keys if (path := getattr(self, key))}
        if self.teacher and self.teacher.model and not self.teacher.server:
            paths["teacher.model"] = self.teacher.model
        return paths | {f"{key}.path": source.path for key, source in self.all_datasets.items()}

    @property
    def logs_to_wandb(self) -> bool:
        return bool(self.wandb_project) if self.use_wandb is None else self.use_wandb

    @property
    def fsdp(self) -> FsdpConfig:
        return self.fsdp_config or FsdpConfig()

    @property
    def folders(self) -> list[Path]:
        """Where relative and dotted paths are looked up, in order."""
        return list(dict.fromkeys([Path.cwd(), *(Path(p).expanduser().resolve() for p in self.search_paths)]))

    @property
    def search(self) -> SearchPath:
        return SearchPath(self.folders)

    def as_written(self) -> dict[str, Any]:
        """Every setting, and the keys of dataset entries that only a transform reads."""
        settings = self.model_dump(mode="json")
        for path, value in self._origin.for_transforms.items():
            section_of(settings, path)[path[-1]] = value
        return settings

    def find(self, path: str) -> Path | None:
        """The file or folder that a path in this config names, if there is one."""
        return self.search.find(path)

    def locate(self, name: str) -> str:
        """A local folder's full path, or else the name unchanged, for the Hub."""
        return self.search.locate(name)
