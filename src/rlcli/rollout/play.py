"""The ways to play an episode. Each is a coroutine over the sampler's `generate`, and waits for no other episode."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from rlcli.data.renderer import CompletionDecoder
from rlcli.data.tool_formats import ToolFormat
from rlcli.sampling.protocol import Generate, Request
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.tools.toolbox import Toolbox, ToolResult
from rlcli.types import Episode, Message, ModelInput, Turn

Play = Callable[[Request, Generate], Awaitable[Episode]]  # The request is for the episode's first turn.


@dataclass(frozen=True)
class SingleTurn:
    decoder: CompletionDecoder

    async def __call__(self, request: Request, generate: Generate) -> Episode:
        completion = await generate(request)
        return Episode([Turn(request.prompt, completion)], completion.stop_reason, self.decoder.text(completion.ids))


@dataclass(frozen=True)
class ToolUse:
    """The model goes on until it calls no tool, or runs out of calls or tokens.

    Each context is the last one with more tokens added, so that what is trained is exactly what was sampled.
    """

    decoder: CompletionDecoder
    toolbox: Toolbox
    format: ToolFormat
    max_calls: int
    max_rounds: int | None  # Turns whose calls are run.
    max_length: int  # Of all that follows the prompt.

    async def __call__(self, first: Request, generate: Generate) -> Episode:
        episode, request = Episode([], "stop"), replace(first, shared_by=1)
        messages: list[Message] = []
        results: list[ToolResult] = []
        while True:
            context, completion = request.prompt, await generate(request)
            episode.turns.append(Turn(context, completion))
            episode.text += self.decoder.text(completion.ids)
            episode.stop_reason = completion.stop_reason
            messages.append(self.format.parse(context.ids, completion.ids, self.decoder))

            calls = [call["function"] for call in messages[-1].get("tool_calls") or []]
            if not calls or completion.stop_reason == "length":
                break
            if len(results) >= self.max_calls or len(episode.turns) - 1 == self.max_rounds:
                episode.stop_reason = "max_tool_calls"
                break

            answers = await self._answer(calls, allowed=self.max_calls - len(results))
            results += answers
            replies = [{"role": "tool", "name": answer.tool, "content": answer.text} for answer in answers]
            reply_ids = self.format.encode_results(replies, self.decoder, first.prompt.template_inputs)
            request = self._next_request(first, context.followed_by(completion.ids + reply_ids))
            if not request.max_tokens:
                episode.stop_reason = "length"
                break
            messages += replies
            episode.text += self.decoder.whole_text(reply_ids)

        episode.messages = messages
        episode.observations["tools/call_frequency"] = [len(results)]
        episode.observations["tools/failure_frequency"] = [result.is_error for result in results]
        return episode

    async def _answer(self, calls: list[Message], allowed: int) -> list[ToolResult]:
        made = await asyncio.gather(*(self.toolbox.run(call["name"], call["arguments"]) for call in calls[:allowed]))
        return [*made, *(ToolResult.error(call["name"], "No calls are left.") for call in calls[allowed:])]

    def _next_request(self, first: Request, context: ModelInput) -> Request:
        used = len(context.ids) - len(first.prompt.ids)
        episode_seed = derive_seed(first.seed, Purpose.TURNS, first.number)
        seed, left = derive_seed(episode_seed, Purpose.TURNS, used), max(0, self.max_length - used)
        return Request(context, seed, max_tokens=left, group=first.group)
