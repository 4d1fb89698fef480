"""The ways to play an episode. Each is a coroutine over the sampler's `generate`, and waits for no other episode.

A single turn and tools are here. `environments.py` and `agents.py` have those that the user's code takes part in.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rlcli.config.specs import EpisodeLimits
from rlcli.data.conversation import ChatFormat, TooLong
from rlcli.data.renderer import CompletionDecoder
from rlcli.rollout.dialogue import Dialogue
from rlcli.sampling.protocol import Generate, Request
from rlcli.tools.toolbox import Toolbox, ToolResult
from rlcli.types import Episode, Group, Message, ModelInput, Turn

Play = Callable[[Group, Request, Generate], Awaitable[Episode]]  # The request is for the episode's first turn.
RunCalls = Callable[[list[Message]], Awaitable[list[ToolResult]]]


@dataclass(frozen=True)
class SingleTurn:
    decoder: CompletionDecoder

    async def __call__(self, group: Group, request: Request, generate: Generate) -> Episode:
        completion = await generate(request)
        return Episode([Turn(request.prompt, completion)], completion.stop_reason, self.decoder.text(completion.ids))


@dataclass(frozen=True)
class ToolUse:
    chat: ChatFormat
    toolbox: Toolbox
    limits: EpisodeLimits

    async def __call__(self, group: Group, first: Request, generate: Generate) -> Episode:
        dialogue = Dialogue(first, generate, self.limits)
        await Speaker(dialogue, self.chat, side_by_side(self.toolbox), self.limits.max_tool_calls).answer(first.prompt)
        episode, decoder = dialogue.episode, self.chat.decoder
        episode.messages, end = dialogue.messages, len(first.prompt.ids)
        for turn in episode.turns:
            episode.text += decoder.whole_text(turn.context.ids[end:]) + decoder.text(turn.completion.ids)
            end = len(turn.context.ids) + len(turn.completion.ids)
        return episode


def side_by_side(toolbox: Toolbox) -> RunCalls:
    async def run(calls: list[Message]) -> list[ToolResult]:
        return await asyncio.gather(*(toolbox.run(call["name"], call["arguments"]) for call in calls))

    return run


@dataclass
class Speaker:
    """Has the model answer, which takes several turns if it calls tools.

    Each context is the last one with more tokens added, so that what is trained is exactly what was sampled.
    """

    dialogue: Dialogue
    chat: ChatFormat
    run_calls: RunCalls | None
    max_calls: int | None
    _results: list[ToolResult] = field(default_factory=list)
    _rounds: int = 0  # The turns whose calls were run.

    async def answer(self, context: ModelInput) -> Turn | None:
        """The turn that calls no tool. None if a limit comes first, which is then the episode's stop reason."""
        try:
            return await self._answer(context)
        except TooLong:
            self.dialogue.episode.stop_reason = "length"
            return None
        finally:
            if self.run_calls:
                observations = self.dialogue.episode.observations
                observations["tools/call_frequency"] = [len(self._results)]
                observations["tools/failure_frequency"] = [result.is_error for result in self._results]

    async def _answer(self, context: ModelInput) -> Turn | None:
        dialogue, episode = self.dialogue, self.dialogue.episode
        while True:
            turn = dialogue.add(context, await dialogue.ask(context))
            dialogue.messages.append(self.chat.reply(turn))
            episode.stop_reason = turn.completion.stop_reason

            calls = [call["function"] for call in dialogue.messages[-1].get("tool_calls") or []]
            if not calls or turn.completion.stop_reason == "length":
                return turn
            if self._allowed(len(calls)) < 1 or self._rounds == dialogue.limits.max_tool_calling_iterations:
                episode.stop_reason = "max_tool_calls"
                return None
            if dialogue.is_out_of_turns:
                episode.stop_reason = "max_turns"
                return None

            replies = await self._replies_to(calls)
            context = self.chat.after_results(turn, replies)
            if limit := dialogue.limit_at(context):
                episode.stop_reason = limit
                return None
            dialogue.messages += replies

    def _allowed(self, wanted: int) -> int:
        return wanted if self.max_calls is None else self.max_calls - len(self._results)

    async def _replies_to(self, calls: list[Message]) -> list[Message]:
        assert self.run_calls
        allowed = self._allowed(len(calls))
        results = await self.run_calls(calls[:allowed])
        results += [ToolResult.error(call["name"], "No calls are left.") for call in calls[allowed:]]
        self._results += results
        self._rounds += 1
        return [{"role": "tool", "name": result.tool, "content": result.text} for result in results]
