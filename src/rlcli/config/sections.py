"""The nested sections of a config. The docstrings here are the reference in docs/config.md."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from rlcli.config.fields import (
    Count,
    Label,
    NonNegative,
    Number,
    PathAlone,
    Port,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
    listed,
)
from rlcli.config.trl_section import RewardConfig


class PlayerConfig(PathAlone):
    path: Text
    """`module.name` or `file.py:name`, or a built-in one such as `rlcli.environments.textarena`."""
    kwargs: dict[str, Any] | None = None
    """Arguments for it."""
    weights: dict[Label, Number] = {}
    """The weights of the rewards that it gives, by name. Any other has weight 1."""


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
    label: Annotated[Label, Field(pattern=r"^[^/]+$")] | None = None
    """The dataset's name in logs, without a slash. Unset: from its path."""
    share: Positive | None = None
    """Its share of the prompts, whatever its size. Shares are normalised. Give one to every entry, or to none."""
    reward_funcs: Annotated[list[RewardConfig], BeforeValidator(listed)] | None = None
    """This dataset's rewards, in place of `trl.reward_funcs`."""
    reward_weights: list[Number] | None = None
    """Their weights. Unset: all 1, or `trl.reward_weights` for the run's rewards."""
    environment: PlayerConfig | None = None
    """This dataset's environment, with the keys of `rollout.environment`, in place of the run's."""


class WarmStartConfig(Section):
    response_field: Text | None = None
    """The column with the response to imitate. Unset: the rows' own assistant messages."""
    max_steps: Count | None = None
    """Supervised steps before RL. Unset: one pass over the examples."""
    learning_rate: NonNegative | None = None
    """Their peak learning rate. Unset: the run's."""
    examples_per_step: Count = 16
    """Their batch size, on all processes together."""
    datasets: list[DatasetConfig] = []
    """The examples, with the keys of `datasets`. Unset: the training rows."""


class TeacherConfig(Section):
    model: Text | None = None
    """A Hub id or a folder, which may hold an adapter. Unset: the server's model, or the policy as RL began."""
    weight: Positive = 1.0
    """A token's advantage gains this times the teacher's log-prob of it, less the policy's."""
    context_field: Text | None = None
    """A column that only the teacher reads, before the prompt."""
    server: Text | None = None
    """A running vLLM server that holds the teacher, as `host:port` or `http://host:port`."""

    @field_validator("server")
    @classmethod
    def _is_an_address(cls, value: str) -> str:
        found = re.fullmatch(r"(?:http://)?(?P<address>[^/@\s]+:(?P<port>\d{1,5}))(?:/v1)?/?", value)
        if not found or int(found["port"]) >= 2**16:
            raise ValueError("should be `host:port` or `http://host:port`")
        return found["address"]

    @property
    def is_the_policy(self) -> bool:
        return not self.model and not self.server


class ToolConfig(PathAlone):
    path: Text
    """`module.function` or `file.py:function`, or the built-in `rlcli.tools.python`."""
    kwargs: dict[str, Any] | None = None
    """Arguments for a factory that returns the tool."""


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
    reshard_after_forward: bool | None = None
    """Free a block's gathered weights after its forward pass. Unset: they are kept where memory allows."""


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
    """The most calls in one episode. It does not count the methods of a `trl.environment_factory`."""
    tool_timeout: Positive = 30
    """Seconds that one call may take."""
    max_tool_output: Count = 2000
    """Characters of a result that the model gets. The middle of a longer one is left out."""
    tool_workers: Annotated[Count, Field(le=256)] = 4
    """Processes that run tools. Each makes one call at a time of a plain tool, and any number of an async one."""
    environment: PlayerConfig | None = None
    """A class or factory whose objects have `reset` and `step`: a path, or a mapping with the keys below."""
    agent: PlayerConfig | None = None
    """A function that plays an episode through an OpenAI-compatible endpoint, with the keys of `environment`."""
    max_turns: Count | None = None
    """The most turns that the model takes in an episode. Unset: until `trl.max_completion_length` is used up."""
    max_turn_length: Count | None = None
    """The most tokens in one of several turns. Unset: what is left of `trl.max_completion_length`."""
    turn_timeout: Positive = 300
    """Seconds for one call of an environment, and for an agent to make its next request or to return."""
    max_concurrent_episodes: Annotated[Count, Field(le=8192)] = 256
    """Episodes of environments and agents that run at once, each in a process of its own."""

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
