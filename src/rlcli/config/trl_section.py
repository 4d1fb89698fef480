"""The keys under `trl:`. The docstrings here are the reference in docs/config.md."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from rlcli.config.fields import (
    Count,
    Integer,
    NonNegative,
    Number,
    PathAlone,
    Port,
    Positive,
    Section,
    Share,
    Text,
    Whole,
    listed,
)
from rlcli.config.specs import CorrectionMode, LossType, RewardScale


class RewardConfig(PathAlone):
    path: Text
    """`module.function`, `file.py:function`, or a reward model's Hub id or folder."""
    name: Text | None = None
    """The name in logs. Unset: the function's own."""
    kwargs: dict[str, Any] | None = None
    """Arguments for a factory or class that makes the reward, or further arguments for the reward itself."""
    per_group: bool | None = None
    """Call it once for each group, as soon as that is sampled. It must keep no state between calls."""


class FactoryConfig(PathAlone):
    path: Text
    """A class or factory as TRL takes it, as `module.Class` or `file.py:Class`."""
    kwargs: dict[str, Any] | None = None
    """Arguments for it."""


def _one_or_by_name(value: Any) -> Any:
    try:
        if isinstance(value, dict) and value and not value.keys() & {"path", "kwargs"}:
            return {str(name): FactoryConfig.model_validate(entry) for name, entry in value.items()}
        return FactoryConfig.model_validate(value)
    except ValidationError:
        raise ValueError(
            "should be a path, a mapping with `path` and `kwargs`, or a mapping of names to those"
        ) from None


Factories = Annotated[FactoryConfig | dict[str, FactoryConfig], BeforeValidator(_one_or_by_name)]


class TrlConfig(Section):
    reward_funcs: Annotated[list[RewardConfig], BeforeValidator(listed)] = []
    """The rewards: each a path, or a mapping with `path`, `name` and `kwargs`. RL needs them, or another signal."""
    reward_weights: list[Number] | None = None
    """One weight per reward. Unset: all 1."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] | None = None
    """GRPO's or GDPO's way to combine rewards. Unset: as `rl` says."""
    scale_rewards: RewardScale = "group"
    """Whose standard deviation divides GRPO's advantages. `true` is `group`, `false` is `none`. `mean` is MaxRL."""

    num_generations: Count = 8
    """Completions per prompt: at least 2, unless there is a `teacher`."""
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
    max_tool_calling_iterations: Whole | None = None
    """The most turns whose tool calls are run. `rollout.max_tool_calls` applies too."""
    environment_factory: Factories | None = None
    """An environment whose methods are tools, as in TRL. Or a mapping of them, chosen by the column `environment`."""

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
    """The ratio is clipped below 1 - `epsilon`. Under `dppo` it is how far a token's probability may move."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above 1 + this. Unset: `epsilon`. Under `cispo` it is the cap itself, by default 5."""
    delta: Positive | None = None
    """Also cap the ratio at this where the advantage is negative. It should be above 1 + `epsilon`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives all tokens of a completion the geometric mean of their ratios, as in GSPO."""
    sapo_temperature_pos: Positive = 1.0
    """The sharpness of `sapo`'s gate for positive advantages."""
    sapo_temperature_neg: Positive = 1.05
    """The same for the others."""
    vespo_k_pos: NonNegative = 2.0
    """The power of `vespo`'s weight for advantages of 0 or more."""
    vespo_lambda_pos: Positive = 3.0
    """How fast that weight decays as the ratio grows."""
    vespo_k_neg: NonNegative = 3.0
    """The power for negative advantages."""
    vespo_lambda_neg: Positive = 2.0
    """The decay for negative advantages."""
    dppo_kl_coef: NonNegative = 0.001
    """The weight of `dppo`'s squared log-ratio between the policy and the sampler."""
    num_sampler_logprobs: Annotated[Count, Field(le=64)] = 8
    """The sampler's likeliest tokens from which `score_centering` takes the expected score."""
    score_centering_min: Share = 0.5
    """`score_centering` drops a token whose ratio to the sampler is below this."""
    score_centering_max: Annotated[Number, Field(ge=1)] = 5.0
    """It also drops one whose ratio is above this."""
    off_policy_mask_threshold: NonNegative | None = None
    """Drop a completion of negative advantage whose mean log-prob is this far below the sampler's."""
    top_entropy_quantile: Share = 1.0
    """Only this share of an update's tokens, those of highest entropy, keep the policy term."""
    entropy_coef: NonNegative = 0.0
    """The weight of a bonus for the mean entropy of trained tokens."""
    use_adaptive_entropy: bool = False
    """Steer `entropy_coef`, and give the bonus only while the entropy is at or under `entropy_target`."""
    entropy_target: NonNegative = 0.2
    """In nats per token."""
    entropy_coef_delta: NonNegative = 0.005
    """How far each update moves `entropy_coef`."""
    entropy_coef_min: NonNegative = 0.0
    """The least that it is steered to."""
    entropy_coef_max: NonNegative = 1.0
    """The most that it is steered to."""
    cast_lm_head_to_fp32: bool = False
    """Under `bf16`, the trainer computes its logits in float32."""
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

    @property
    def upper_epsilon(self) -> float:
        default = 5.0 if self.loss_type == "cispo" else self.epsilon
        return default if self.epsilon_high is None else self.epsilon_high

    @property
    def loss_keys(self) -> list[str]:
        """Those that shape the loss of RL."""
        keys = list(type(self).model_fields)
        loss = keys[keys.index("loss_type") : keys.index("log_completions")]
        return [key for key in loss if key not in ("router_aux_loss_coef", "cast_lm_head_to_fp32")]

    @property
    def uses_sampler_logprobs(self) -> bool:
        is_in_loss = self.loss_type in ("dppo", "score_centering") or self.off_policy_mask_threshold is not None
        return is_in_loss or self.vllm_importance_sampling_correction

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.reward_funcs)
