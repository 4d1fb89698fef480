"""The data of a step, in the order in which it is made.

Task --play--> Episode --score--> Group --credit--> Sample --learner--> new weights
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:  # Reward workers import this file, and start faster without numpy.
    from numpy.typing import NDArray

Message = dict[str, Any]
Metrics = dict[str, float | None]
OnStep = Callable[[dict[str, Any]], object]  # It gets each step's row of metrics.jsonl.
Observations = dict[str, list[float]]  # By name, values whose mean over a step becomes a metric.
Likeliest = list[tuple[int, float]]  # The sampler's likeliest tokens at one place, with their log-probs.
Rewards = dict[str, float | None]  # By name. None is no score.
StopReason = Literal[
    "stop",  # An end token or a stop string.
    "length",
    "max_tool_calls",
    "max_turns",
    "done",  # The environment said so, or the agent returned.
    "truncated",  # By the environment's own limit.
    "error",  # The environment or the agent raised or died.
    "timeout",
]


@dataclass(frozen=True)
class Image:
    """The bytes of a picture's file. They travel with it, so that no other process needs to find the file."""

    data: bytes = field(repr=False)
    path: str | None = field(default=None, compare=False)  # Or its URL, as the dataset gives it.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Task:
    """One row of a dataset."""

    prompt: str | list[Message]  # Before any chat template.
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # Its file and line, for messages.
    dataset: str = ""  # The label of its entry in the config.
    images: tuple[Image, ...] = ()
    template_inputs: dict[str, Any] = field(default_factory=dict)  # The row's own variables, such as `tools`.
    answer: list[Message] = field(default_factory=list)  # How the row's own conversation goes on, for the warm start.
    # Its dataset's weight for each of the run's rewards, or None for one that does not score it.
    reward_weights: tuple[float | None, ...] = ()
    player: str = ""  # The config's key for the environment or agent that it is played with, if there is one.

    def is_scored_by(self, reward: int) -> bool:
        return not self.reward_weights or self.reward_weights[reward] is not None

    def weights_or(self, usual: list[float]) -> list[float]:
        return [weight or 0.0 for weight in self.reward_weights] or usual


@dataclass(frozen=True)
class ModelInput:
    """What the model reads."""

    ids: list[int]
    images: tuple[Image, ...] = ()
    # Those of its task, with which the template also renders what follows a tool call.
    template_inputs: dict[str, Any] = field(default_factory=dict, compare=False)
    # With images, `ids` has all of their tokens, and this has one placeholder for each, which vLLM expands itself.
    unexpanded_ids: list[int] | None = field(default=None, compare=False)

    def followed_by(self, ids: list[int]) -> "ModelInput":
        return replace(self, ids=self.ids + ids, unexpanded_ids=self.unexpanded_ids and self.unexpanded_ids + ids)


class Continuation(NamedTuple):
    """Tokens to score, after what the model has read before them."""

    prompt: ModelInput
    ids: list[int]

    def known_part(self, vocabulary_size: int) -> list[int]:
        """A model's head is often padded beyond its tokenizer, so it may sample an id that another model lacks."""
        return list(takewhile(lambda token: token < vocabulary_size, self.ids))


class ScoresTokens(Protocol):
    def logprobs(self, continuations: list[Continuation], temperature: float) -> "list[NDArray[Any]]":
        """Of each one's tokens. NaN where the model cannot tell."""


@dataclass(frozen=True)
class Completion:
    """All that a sampler returns."""

    ids: list[int]
    logprobs: Sequence[float] | None  # None, or NaN for one token, where they cannot be compared with the trainer's.
    stop_reason: StopReason
    policy_version: int = 0  # The steps that the sampler's weights had been trained for.
    # After top-k or top-p, the tokens that each log-prob is normalised over.
    candidates: Sequence[list[int]] | None = None
    likeliest: list[Likeliest] | None = None


@dataclass(frozen=True)
class Turn:
    context: ModelInput
    completion: Completion
    rewards: Rewards = field(default_factory=dict)  # What an environment paid for it.


@dataclass(frozen=True)
class TokenSequence:
    """Turns of which each goes on from the last, token for token, so that one forward pass scores them all."""

    turns: list[Turn]

    @property
    def prompt(self) -> ModelInput:
        return self.turns[0].context

    @property
    def ids(self) -> list[int]:
        """All that follows the prompt, with what tools wrote."""
        last = self.turns[-1]
        return last.context.ids[len(self.prompt.ids) :] + last.completion.ids

    @property
    def loss_mask(self) -> list[int]:
        """1 for each of `ids` that the model sampled."""
        mask: list[int] = []
        for turn in self.turns:
            mask += [0] * (len(turn.context.ids) - len(self.prompt.ids) - len(mask))
            mask += [1] * len(turn.completion.ids)
        return mask

    def is_continued_by(self, context: ModelInput) -> bool:
        so_far = self.prompt.ids + self.ids
        return context.ids[: len(so_far)] == so_far and context.images == self.prompt.images


@dataclass
class Episode:
    """One attempt at a task."""

    turns: list[Turn]  # Only an episode that has failed can have none.
    stop_reason: StopReason
    text: str = ""  # All that follows the prompt. With an environment or an agent, only the model's replies.
    messages: list[Message] | None = None  # What follows the prompt as a conversation, unless it is a single turn.
    observations: Observations = field(default_factory=dict)

    # An environment or an agent fills these in.
    prompt: str | list[Message] | None = None  # What the model first read, in place of the task's prompt.
    last_observation: str = ""  # What came after the last turn, which the model never read.
    own_rewards: Rewards | None = None  # A name that it lacks counts as 0. None: it was given no score at all.
    error: str | None = None  # Why it failed. It is then neither scored nor trained on.

    # Scoring, credit and the teacher fill these in.
    rewards: Rewards = field(default_factory=dict)
    total_reward: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # From a reward's `log_extra`.
    advantage: float = 0.0
    teacher_logprobs: "list[NDArray[Any]] | None" = None  # For each of its sequences, of all that follows the prompt.

    @property
    def sampled_length(self) -> int:
        return sum(len(turn.completion.ids) for turn in self.turns)

    @property
    def policy_version(self) -> int | None:
        return self.turns[0].completion.policy_version if self.turns else None

    @property
    def sequences(self) -> list[TokenSequence]:
        """There is more than one only if a turn's context rewrites what came before."""
        sequences: list[TokenSequence] = []
        for turn in self.turns:
            if sequences and sequences[-1].is_continued_by(turn.context):
                sequences[-1].turns.append(turn)
            else:
                sequences.append(TokenSequence([turn]))
        return sequences


@dataclass
class Group:
    """The episodes of one task, which are compared with each other."""

    task: Task
    episodes: list[Episode] = field(default_factory=list)  # Empty until all of them have ended.
    seed: int = 0  # Of its samples and its rewards.
    place: int = 0  # In the run's stream of tasks, or in the evaluation set.
    number: int = 0  # Among the groups that were started with it. Rewards get this as `group_id`.
    steps_done: int = 0  # When it was started.
    is_scored: bool = False
    observations: Observations = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def has_signal(self) -> bool:
        return any(episode.advantage for episode in self.episodes)

    def prompt_of(self, episode: Episode) -> str | list[Message]:
        return episode.prompt or self.task.prompt


@dataclass
class Batch:
    """The scored groups of one step or evaluation, and what was measured while they were made."""

    groups: list[Group]
    dropped: list[Group] = field(default_factory=list)  # Sampled, but left out for having no signal.
    metrics: Metrics = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)  # Of the datasets that get metrics of their own.
    shares: dict[str, float] = field(default_factory=dict)  # In an evaluation, what each label counts for.

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def sampled(self) -> list[Group]:
        return self.groups + self.dropped


@dataclass(frozen=True)
class Sample:
    """All that the learner sees. Each array has a value for each of `ids`."""

    prompt: ModelInput
    ids: list[int]
    group: int  # The learner skips a group whose samples have no advantage.
    is_sampled: "NDArray[Any]"  # False for what tools wrote.
    weights: "NDArray[Any]"  # A token's share of its update's loss.
    advantages: "NDArray[Any]"
    sampler_logprobs: "NDArray[Any]"  # NaN where the sampler gave none.
    needs_correction: "NDArray[Any]"  # Older weights sampled it, or the sampler's numerics are corrected for.
    candidates: Sequence[list[int]] | None = None
    likeliest: Sequence[Likeliest] | None = None
    teacher_logprobs: "NDArray[Any] | None" = None  # NaN where the teacher gave none.


@dataclass(frozen=True)
class Minibatch:
    """The samples of one update of the weights."""

    samples: list[Sample]
    episodes: int


@dataclass(frozen=True)
class Controls:
    """Where the learner has steered the weights of its loss terms."""

    beta: float | None
    entropy_coef: float | None = None
    is_entropy_low: bool = False
