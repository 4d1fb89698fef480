"""The model's side of an episode of several turns: what it has said so far, and how much more it may say."""

from dataclasses import dataclass, field, replace

from rlcli.config.specs import EpisodeLimits
from rlcli.sampling.protocol import Generate, Request
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Completion, Episode, Message, ModelInput, StopReason, TokenSequence, Turn


@dataclass
class Dialogue:
    first: Request
    generate: Generate
    limits: EpisodeLimits
    episode: Episode = field(default_factory=lambda: Episode([], "stop"))
    messages: list[Message] = field(default_factory=list)  # Those that follow the prompt.
    _used: list[int] = field(default_factory=list)  # After each turn, the tokens that have followed a prompt.

    @property
    def is_out_of_turns(self) -> bool:
        return len(self.episode.turns) == self.limits.max_turns

    @property
    def is_out_of_tokens(self) -> bool:
        return bool(self._used) and self._used[-1] >= self.limits.max_completion_length

    def limit_at(self, context: ModelInput) -> StopReason | None:
        """Why the model may not answer this context, if it may not."""
        if self.is_out_of_turns:
            return "max_turns"
        return "length" if self._room(context) < 1 else None

    async def ask(self, context: ModelInput, max_tokens: int | None = None) -> Completion:
        """The completion becomes part of the episode only through `add`."""
        bounds = self._room(context), self.limits.max_turn_length, max_tokens
        if not self.episode.turns:
            most = min(filter(None, [*bounds, self.first.max_tokens]))
            return await self.generate(replace(self.first, prompt=context, max_tokens=most, shared_by=1))
        episode_seed = derive_seed(self.first.seed, Purpose.TURNS, self.first.number)
        seed = derive_seed(episode_seed, Purpose.TURNS, self._used_with(context))
        return await self.generate(Request(context, seed, max_tokens=min(filter(None, bounds)), group=self.first.group))

    def add(self, context: ModelInput, completion: Completion) -> Turn:
        self._used.append(self._used_with(context) + len(completion.ids))
        self.episode.turns.append(Turn(context, completion))
        return self.episode.turns[-1]

    def _room(self, context: ModelInput) -> int:
        room = self.limits.max_completion_length - self._used_with(context)
        if self.limits.longest_prompt is None:
            return room
        # A rewritten history is a new prompt and costs nothing, but it must fit where the run has planned for.
        return min(room, self.limits.longest_prompt + self.limits.max_completion_length - len(context.ids))

    def _used_with(self, context: ModelInput) -> int:
        if not self.episode.turns:
            return 0
        last = self.episode.turns[-1]
        if not TokenSequence([last]).is_continued_by(context):
            return self._used[-1]
        return self._used[-1] + len(context.ids) - len(last.context.ids) - len(last.completion.ids)
