"""The nested sections of a config. The docstrings here are the reference in docs/config.md."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rlcli.config.specs import CorrectionMode, LossType, RewardScale


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_refuse_boolean)]
Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=1)]
Whole = Annotated[Integer, Field(ge=0)]
Port = Annotated[Count, Field(le=65535)]
Text = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(coerce_numbers_to_str=True)]
Texts = Annotated[list[Text], BeforeValidator(listed)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class DatasetConfig(Section):
    path: Text
    """A Hub id, a folder, or a JSONL, JSON, CSV, TSV, Parquet, Arrow or text file, which may be at a URL."""
    name: Text | None = None
    """The subset of a Hub dataset."""
    split: Text | None = None
    """A split or a slice such as `train[:1000]`. Unset: `train`; for evaluation, `test` or `validation`."""
    data_files: Texts | None = None
    """Files within the folder or repository."""
    ds_type: Literal["json", "csv", "parquet", "arrow", "text"] | None = None
    """The format of a local file whose name does not tell."""
    revision: Text | None = None
    """The branch, tag or commit of a Hub dataset."""
    type: Text | None = None
    """The dotted path of a transform, which makes the `prompt` column."""
    prompt_field: Text | None = None
    """The column to use as the user's message."""
    system_prompt: Text | None = None
    """A system message for every prompt that has none."""


class _PathAlone(Section):
    @model_validator(mode="before")
    @classmethod
    def _as_mapping(cls, data: Any) -> Any:
        return {"path": data} if isinstance(data, str) else data


class RewardConfig(_PathAlone):
    path: Text
    """`module.function`, `file.py:function`, or a reward model's Hub id or folder."""
    name: Text | None = None
    """The name in logs. Unset: the function's own."""
    kwargs: dict[str, Any] | None = None
    """Arguments for a factory or class that makes the reward, or further arguments for the reward itself."""


class ToolConfig(_PathAlone):
    path: Text
    """`module.function` or `file.py:function`, or the built-in `rlcli.tools.python`."""
    kwargs: dict[str, Any] | None = None
    """Arguments for a factory that returns the tool."""


class TrlConfig(Section):
    reward_funcs: Annotated[list[RewardConfig], BeforeValidator(listed), Field(min_length=1)]
    """The rewards: each a path, or a mapping with `path`, `name` and `kwargs`."""
    reward_weights: list[Number] | None = None
    """One weight per reward. Unset: all 1."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] | None = None
    """GRPO's or GDPO's way to combine rewards. Unset: as `rl` says."""
    scale_rewards: RewardScale = "group"
    """Whose standard deviation divides GRPO's advantages. `true` is `group`, `false` is `none`."""

    num_generations: Integer = 8
    """Completions per prompt, at least 2."""
    num_generations_eval: Count | None = None
    """Completions per prompt in evaluation. Unset: `num_generations`."""
    generation_batch_size: Count | None = None
    """Completions per step: another way to give `prompts_per_step`."""
    max_completion_length: Count = 512
    """The most tokens in a completion."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of every log-probability."""
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    """Sample from the likeliest tokens that make up this much probability."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Sample from this many likeliest tokens. 0 or -1: all."""
    min_p: Share = 0.0
    """Leave out tokens less likely than this share of the likeliest one."""
    repetition_penalty: Positive = 1.0
    """Above 1, discourages tokens that the prompt or the completion already has."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking: false`."""

    use_vllm: bool | None = None
    """Generate with vLLM. Unset: if vLLM and a GPU are both present, and it fits."""
    vllm_mode: Literal["server", "colocate"] | None = None
    """`colocate` puts the server on the trainer's GPUs. Otherwise it gets those that no trainer uses, if any."""
    vllm_enable_sleep_mode: bool | None = None
    """On a shared GPU, the server frees its memory during the update. Unset: unless there is room for both."""
    vllm_server_host: Text | None = None
    """The machine of a server to use. If it is this one and no server is there, rlcli starts one."""
    vllm_server_port: Port | None = None
    """That server's port. Unset: `vllm.port`, else a free port here or 8000 elsewhere."""
    vllm_server_timeout: Positive = 240
    """Seconds to wait for a server that shows no progress."""
    vllm_importance_sampling_correction: bool = True
    """Weight tokens by the ratio of the trainer's probability to vLLM's."""
    vllm_importance_sampling_mode: CorrectionMode = "token_truncate"
    """Whether that ratio is per token or per completion, and is clamped or zeroed beyond its bounds."""
    vllm_importance_sampling_clip_min: Share | None = None
    """The ratio's lower bound."""
    vllm_importance_sampling_clip_max: Annotated[Number, Field(ge=1)] = 3.0
    """The ratio's upper bound."""

    loss_type: LossType = "dapo"
    """The loss of a token, and how tokens are weighted."""
    beta: NonNegative = 0.0
    """The weight of the KL term. At 0 there is no reference model."""
    use_bias_correction_kl: bool = True
    """Multiply the KL term by the policy ratio."""
    sync_ref_model: bool = False
    """Move the reference towards the policy now and then."""
    ref_model_mixup_alpha: Share = 0.9
    """The policy's share in the new reference."""
    ref_model_sync_steps: Count = 64
    """Steps between those moves."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped below 1 - `epsilon`."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above 1 + this. Unset: `epsilon`. Under `cispo` it is the cap itself, by default 5."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives all tokens of a completion the geometric mean of their ratios, as in GSPO."""
    sapo_temperature_pos: Positive = 1.0
    """The sharpness of `sapo`'s gate for positive advantages."""
    sapo_temperature_neg: Positive = 1.05
    """The same for the others."""
    entropy_coef: NonNegative = 0.0
    """The weight of a bonus for the mean entropy of trained tokens."""
    router_aux_loss_coef: NonNegative | None = None
    """The weight of a mixture of experts' load-balancing loss. Unset: the model's own."""
    num_iterations: Count = 1
    """Updates made from each step's rollouts."""
    mask_truncated_completions: bool = False
    """Leave completions that reach the length limit out of the loss."""

    log_completions: bool = False
    """Print completions after each step."""
    num_completions_to_print: Whole | None = None
    """How many `log_completions` prints. Unset: all."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _boolean_scale(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return "group" if value else "none"
        return value

    @field_validator("num_generations")
    @classmethod
    def _groups_need_two(cls, value: int) -> int:
        if value < 2:
            raise ValueError("must be at least 2, because a completion is judged against the others in its group")
        return value

    @property
    def upper_epsilon(self) -> float:
        default = 5.0 if self.loss_type == "cispo" else self.epsilon
        return default if self.epsilon_high is None else self.epsilon_high

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.reward_funcs)


class VllmConfig(Section):
    host: Text | None = None
    """The address to listen on. Unset: loopback."""
    port: Port | None = None
    """The port to listen on. Unset: a free one."""
    tensor_parallel_size: Count | None = None
    """GPUs that share one copy of the model. Unset: the fewest that leave room for the cache."""
    data_parallel_size: Count | None = None
    """Copies of the model. Unset: enough to use all of the server's GPUs."""
    gpu_memory_utilization: Annotated[Share, Field(gt=0)] | None = None
    """The server's share of each GPU's memory. Unset: 0.9, or what the trainer leaves of a shared GPU."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """The server's precision. `auto` is the trainer's."""
    max_model_len: Count | None = None
    """The most tokens in a prompt with its completion. Unset: what the data needs."""
    enable_prefix_caching: bool | None = None
    """Reuse the keys and values of equal prefixes. Unset: as vLLM chooses."""
    enforce_eager: bool | None = None
    """Skip compilation and CUDA graphs. Unset: only on a CPU."""
    servers: Annotated[list[Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]], BeforeValidator(listed)] = []
    """Running servers to share the sampling between, each as `host:port`."""
    executable: Text | None = None
    """A `vllm` command from another environment."""
    extra_args: list[Label] = []
    """Further arguments for `vllm serve`, one word per entry."""

    @field_validator("extra_args")
    @classmethod
    def _leaves_ours_alone(cls, words: list[str]) -> list[str]:
        ours = ("--host", "--port", "--uds", "--api-key", "--api-server-count", "--served-model-name")
        for flag in (word.partition("=")[0].replace("_", "-") for word in words):
            if flag in ours:
                raise ValueError(f"has {flag}, which rlcli decides. Use `vllm.host`, `vllm.port` or RLCLI_VLLM_TOKEN")
        return words

    @property
    def gpu_count(self) -> int:
        """The fewest GPUs that the server takes."""
        return (self.tensor_parallel_size or 1) * (self.data_parallel_size or 1)


class RayConfig(Section):
    use_gpu: bool | None = None
    """Give every process a GPU. Unset: if the cluster has any now. Set it where GPU nodes start on demand."""
    vllm_servers: Count = 1
    """vLLM servers to place, each on GPUs of its own."""
    placement_timeout: Positive = 60
    """Seconds to wait for enough free CPUs and GPUs."""
    max_restarts: Whole = 3
    """How often the run goes on from its last checkpoint after losing a worker."""


class FsdpConfig(Section):
    offload_params: bool = False
    """Keep weights, gradients and the optimiser on the CPU between uses."""
    activation_checkpointing: bool = False
    """The same as `gradient_checkpointing`."""
    reshard_after_forward: bool = True
    """Free a block's gathered weights after its forward pass. `false` is faster and takes more memory."""


class RewardsConfig(Section):
    timeout: Positive = 600
    """Seconds that one call of a reward may take."""
    workers: Annotated[Whole, Field(le=256)] = 1
    """Processes that run rewards, each on its share of a step's groups. 0: the trainer's own, with no timeout."""
    on_error: Literal["fail", "skip"] = "fail"
    """When a reward raises, hangs or crashes: stop the run, or go on without its scores for that group."""


class RolloutConfig(Section):
    stop: Texts = []
    """Strings that end a completion. The string stays in the completion."""
    async_steps: Whole = 0
    """Steps that sampling may run ahead of training."""
    inflight_updates: bool = False
    """Give vLLM new weights without waiting for its running requests."""
    filter_zero_std: bool = False
    """Drop groups without signal from the step."""
    active_sampling: bool = False
    """Drop them, and sample further prompts until the step is full."""
    tools: Annotated[list[ToolConfig], BeforeValidator(listed)] = []
    """Functions that the model may call: each a path, or a mapping with `path` and `kwargs`."""
    max_tool_calls: Count = 8
    """The most calls in one completion."""
    tool_timeout: Positive = 30
    """Seconds that one call may take."""
    max_tool_output: Count = 2000
    """Characters of a result that the model gets. The middle of a longer one is left out."""
    tool_workers: Annotated[Count, Field(le=256)] = 4
    """Processes that run tools. Each makes one call at a time of a plain tool, and any number of an async one."""

    @property
    def versions_in_flight(self) -> int:
        """How many versions of the weights running requests may have begun with."""
        return 1 + self.async_steps * self.inflight_updates

    @property
    def drops_groups(self) -> bool:
        return self.filter_zero_std or self.active_sampling


class AdaptiveKl(Section):
    target: Positive = 6.0
    """The KL per token that `trl.beta` is steered towards."""
    horizon: Positive = 10_000
    """Completions over which `trl.beta` changes by at most a fifth."""


class ObjectiveConfig(Section):
    n_minibatches: Count = 1
    """Cut a step into this many updates, balanced in tokens."""
    max_reward_clip: Positive | None = None
    """Clip advantages to plus or minus this."""
    discount: Annotated[Share, Field(gt=0)] = 1.0
    """A token's advantage shrinks by this factor for each trained token after it."""
    adv_norm: bool = False
    """Normalise advantages over all trained tokens of the step."""
    adaptive_kl: AdaptiveKl | None = None
    early_stop_kl: Positive | None = None
    """Skip an update if the policy's approximate KL from the step's start is above this."""
    early_stop_imp_ratio: Positive | None = None
    """Skip an update if the mean ratio is above this."""

    @field_validator("adaptive_kl", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value


class SpecialTokens(Section):
    bos_token: Text | None = None
    """The token that begins a sequence."""
    eos_token: Text | None = None
    """A token that ends a turn, besides those in the model's own files."""
    pad_token: Text | None = None
    """The padding token of the saved tokenizer. Training pads nothing."""
    unk_token: Text | None = None
    """The token for unknown text."""
    additional_special_tokens: Texts = []
    """Further special tokens. The embeddings grow to fit new ones."""
