"""What environments and agents have in common: a process for each episode, and a failure that costs only that one."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from rlcli.config.specs import EpisodeLimits, PlayerSpec
from rlcli.data.conversation import ChatFormat, TooLong
from rlcli.environments.hosted import Start
from rlcli.rollout.dialogue import Dialogue
from rlcli.sampling.protocol import Generate, Request
from rlcli.system.errors import UserError
from rlcli.system.secrets import Secrets, hide_in_text
from rlcli.system.text import shortened
from rlcli.types import Episode, Group, Message, ModelInput, Task
from rlcli.workers.host import CallFailed
from rlcli.workers.pool import Fork, Pool
from rlcli.workers.worker import CallTimedOut

log = logging.getLogger(__name__)

SEEDS = 2**31  # Every library takes a seed below this.
LONGEST_ERROR = 4000


def row_and_seed(group: Group) -> str:
    """With these the user can play a failed episode again."""
    if group.task.columns.get("seed") not in (None, ""):
        return group.task.origin
    return f"{group.task.origin} with seed {group.seed % SEEDS}"


@dataclass
class Player(ABC):
    spec: PlayerSpec
    pool: Pool
    chat: ChatFormat
    limits: EpisodeLimits
    schemas: list[Message] | None = field(default=None, init=False)  # Of the tools that it brings, once known.
    is_quiet: bool = field(default=False, init=False)
    _secrets: Secrets = field(default_factory=Secrets.known, init=False)
    _warnings: set[str] = field(default_factory=set, init=False)

    async def __call__(self, group: Group, first: Request, generate: Generate) -> Episode:
        dialogue = Dialogue(first, generate, self.limits)
        try:
            async with self.pool.borrowed() as process:
                await self.play(group, dialogue, process)
        except (CallFailed, UserError, RecursionError) as failure:  # A model can nest a call's arguments at will.
            self.record_failure(dialogue.episode, failure)
        return self.finished(dialogue)

    @abstractmethod
    async def play(self, group: Group, dialogue: Dialogue, process: Fork) -> None: ...

    def record_failure(self, episode: Episode, failure: Exception) -> None:
        episode.stop_reason, cause = "error", str(failure)
        if isinstance(failure, CallTimedOut):
            episode.stop_reason, cause = "timeout", f"{cause} If it is only slow, raise `rollout.turn_timeout`."
        episode.error = shortened(hide_in_text(cause), LONGEST_ERROR).encode(errors="replace").decode()
        episode.own_rewards = None

    def finished(self, dialogue: Dialogue) -> Episode:
        episode = dialogue.episode
        episode.messages = dialogue.messages
        episode.text = "\n".join(self.chat.decoder.text(turn.completion.ids) for turn in episode.turns)
        episode.observations |= {
            "episodes/failure_ratio": [episode.error is not None],
            "episodes/max_turns_ratio": [episode.stop_reason == "max_turns"],
            "episodes/mean_turns": [len(episode.turns)],
            "episodes/mean_sequences": [len(episode.sequences)],
        }
        return episode

    def start_of(self, group: Group, prompt: str | list[Message], **endpoint: str) -> Start:
        return Start(group.seed % SEEDS, group.task.columns | {"prompt": prompt}, endpoint)

    def for_the_model(self, data: Any) -> Any:
        """A model can learn a key by heart, and its weights are a file too."""
        return self.chat.as_text(self._secrets.without_keys(data))

    def opened(self, episode: Episode, chat: ChatFormat, task: Task, messages: list[Message]) -> ModelInput:
        """The first context. The run has planned its memory for no longer one than the limit."""
        longest = self.limits.longest_prompt
        try:
            context = chat.first_context(task, messages)
        except TooLong:
            context = None
        if context is None or (longest and len(context.ids) > longest):
            size = f"{len(context.ids):,} tokens" if context else "too many tokens to count"
            raise UserError(f"its first prompt has {size}, and the limit is {longest:,}. Raise `sequence_len`.")
        episode.prompt = messages if chat.renderer.has_template else chat.prompt(messages)
        return context

    def warn_once(self, message: str, details: str = "") -> None:
        if message not in self._warnings and not self.is_quiet:
            self._warnings.add(message)
            log.warning(f"`{self.spec.function.key}`: {message}{details}")
