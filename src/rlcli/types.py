"""The data that flows through a step: Prompt -> Rollout -> Group -> Batch."""

from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Metrics = dict[str, float | None]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Image:
    """A picture as a dataset holds it: the bytes of a file, or that file's path."""

    data: bytes | None = field(default=None, repr=False)
    path: str | None = None


@dataclass(frozen=True)
class Task:
    """One row of a dataset."""

    prompt: str | list[Message]  # Before any chat template.
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # Its file and line, for messages.
    dataset: str = ""  # The path of its entry in the config.
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class ModelInput:
    """What the model reads."""

    ids: list[int]
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: str | list[Message]  # As the dataset has it, before any chat template.
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # The dataset and row, for messages.


@dataclass
class Rollout:
    """One completion. The blocks are filled in by the sampler, by tools, by scoring and by credit assignment."""

    ids: list[int]
    sampler_logprobs: list[float] | None  # None, or NaN for a token, where the trainer has no equivalent.
    finish_reason: FinishReason
    policy_version: int = 0  # Steps that the weights had been trained for when it began.
    candidates: list[list[int]] | None = None  # If the log-probs are of a cut distribution, what each token beat.

    loss_mask: list[int] | None = None  # 0 for the tokens that tools wrote.
    messages: list[Message] | None = None

    text: str = ""
    rewards: dict[str, float | None] = field(default_factory=dict)
    total_reward: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # From `log_extra`.

    advantage: float = 0.0
    token_advantages: list[float] | None = None  # If they differ from `advantage`.
    minibatch: int = 0
    token_weight: float = 0.0  # Each token's share of its update's loss. 0 masks the completion.

    @property
    def sampled_length(self) -> int:
        return sum(self.loss_mask) if self.loss_mask else len(self.ids)


@dataclass
class Group:
    """The completions of one prompt, which are compared with each other."""

    prompt: Prompt
    rollouts: list[Rollout]
    seed: int = 0  # Of its samples and its rewards.
    has_signal: bool = False


@dataclass
class Batch:
    """The scored groups of one step or evaluation, and what was measured while making them."""

    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    dropped: list[Group] = field(default_factory=list)  # Sampled, but without signal.

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]

    @property
    def sampled(self) -> list[Group]:
        return self.groups + self.dropped
