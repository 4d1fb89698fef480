"""Play an episode with the user's own agent, by answering its requests to the endpoint one at a time.

The agent sends text, but what is trained is the sampled ids. So a request that goes on from an earlier reply gets
that turn's ids back. Any other is encoded anew, and begins another sequence of the same episode.
"""

import asyncio
import json
import re
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from rlcli.data.conversation import ChatFormat, TooLong
from rlcli.data.messages import text_of, with_readable_calls
from rlcli.environments.chat_api import MODEL, Answer, Question, Refusal
from rlcli.environments.endpoint import Endpoint, Line, Waiting
from rlcli.rollout.dialogue import Dialogue
from rlcli.rollout.players import Player
from rlcli.system.errors import UserError
from rlcli.system.secrets import HIDDEN
from rlcli.types import Completion, Group, Message, ModelInput, StopReason, Task, Turn
from rlcli.workers.host import CallFailed
from rlcli.workers.pool import Fork
from rlcli.workers.worker import CallTimedOut

LIMITS = {
    "length": ("context_length_exceeded", "The episode has no room for this context. See `trl.max_completion_length`."),
    "max_turns": ("max_turns_exceeded", "The episode has used its turns. See `rollout.max_turns`."),
}
MOST_HANG_UPS = 8
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass
class AgentPlayer(Player):
    endpoint: Endpoint

    async def play(self, group: Group, dialogue: Dialogue, process: Fork) -> None:
        episode = dialogue.episode
        async with self.endpoint.line() as line:
            start = self.start_of(group, group.task.prompt, base_url=line.base_url, api_key=line.api_key, model=MODEL)
            agent = asyncio.create_task(process.call("run", start, timeout=None))
            agent.add_done_callback(lambda _: line.requests.put_nowait(None))
            try:
                await self._serve(line, _Responder(self, dialogue))
                episode.own_rewards = agent.result()
            except CallFailed as failure:
                cause = str(failure).replace(line.api_key, HIDDEN)
                if episode.stop_reason not in LIMITS or not _is_a_refusal(cause):
                    raise type(failure)(cause) from None
                self.warn_once(
                    "the agent raised when the episode reached its limit, so it gave no reward, and nothing teaches "
                    "the model to finish in time. Catch `openai.BadRequestError`, and return a low reward."
                )
            finally:
                agent.cancel()
                await asyncio.gather(agent, return_exceptions=True)
        if not episode.turns:
            raise UserError("it returned without a reply from the model. Send its requests to the `base_url` given.")

    async def _serve(self, line: Line, responder: "_Responder") -> None:
        """Until the agent returns. Only an answer winds its clock up again, so it cannot ask in vain for ever."""
        clock, timeout = asyncio.get_running_loop().time, self.limits.turn_timeout
        deadline = clock() + timeout
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    waiting = await line.requests.get()
            except TimeoutError:
                raise CallTimedOut(
                    f"For {timeout:g} s, it neither returned nor asked what could be answered."
                ) from None
            if waiting is None:
                return
            if await responder.respond(waiting):
                deadline = clock() + timeout


class _Exchange(NamedTuple):
    said: list[object]  # The `_essence` of each message, up to and including the reply.
    tools: list[Message]
    turn: Turn


@dataclass
class _Responder:
    player: AgentPlayer
    dialogue: Dialogue
    _exchanges: list[_Exchange] = field(default_factory=list)
    _hang_ups: int = 0

    async def respond(self, waiting: Waiting) -> bool:
        """Returns whether the model was asked."""
        question, episode = waiting.question, self.dialogue.episode
        if waiting.answer.done():
            return False
        for constraint in question.constraints:
            self.player.warn_once(f"the agent asks for {constraint}, which is not enforced. Ask for it in the prompt.")
        tools = self.player.for_the_model(question.tools)
        chat = self.player.chat.offering(tools)
        messages = self.player.for_the_model(with_readable_calls(question.messages))
        context = self._context(chat, messages, tools)
        if isinstance(context, str):
            episode.stop_reason, (code, explanation) = context, LIMITS[context]
            waiting.answer.set_result(Refusal(explanation, code))
            return False

        completion = _up_to_stop(await self.dialogue.ask(context, question.max_tokens), question.stops, chat)
        if waiting.answer.done():  # The agent never read it, so it has no part in the outcome.
            self._hang_ups += 1
            if self._hang_ups == MOST_HANG_UPS:
                raise CallTimedOut("It keeps hanging up before the model has answered. Raise its client's timeout.")
            return True
        if episode.turns:
            self.dialogue.messages += _after_last_reply(messages)
        else:
            self.player.schemas = tools
        turn = self.dialogue.add(context, completion)
        reply = chat.reply(turn)
        answer = _as_answer(reply, turn, len(episode.turns), question, chat)
        self.dialogue.messages.append(reply)
        [as_sent_back] = self.player.for_the_model(with_readable_calls([answer.message]))
        self._exchanges.append(_Exchange(list(map(_essence, [*messages, as_sent_back])), tools, turn))
        episode.stop_reason = "length" if answer.is_cut_off and self.dialogue.is_out_of_tokens else "done"
        waiting.answer.set_result(answer)
        return True

    def _context(self, chat: ChatFormat, messages: list[Message], tools: list[Message]) -> ModelInput | StopReason:
        """Or the limit that keeps the model from answering."""
        task = Task(messages)  # The row's images and variables are the agent's to send.
        if not self.dialogue.episode.turns:
            return self.player.opened(self.dialogue.episode, chat, task, messages)
        if self.dialogue.is_out_of_turns or self.dialogue.is_out_of_tokens:
            return "max_turns" if self.dialogue.is_out_of_turns else "length"
        try:
            context = self._going_on(chat, task, messages, tools) or chat.first_context(task, messages)
        except TooLong:
            return "length"
        return self.dialogue.limit_at(context) or context

    def _going_on(
        self, chat: ChatFormat, task: Task, messages: list[Message], tools: list[Message]
    ) -> ModelInput | None:
        said = list(map(_essence, messages))
        for earlier in reversed(self._exchanges):
            history, news = messages[: len(earlier.said)], messages[len(earlier.said) :]
            if not news or earlier.tools != tools or said[: len(earlier.said)] != earlier.said:
                continue
            if history[-1].get("tool_calls") and all(message["role"] == "tool" for message in news):
                results = [{key: message[key] for key in ("role", "name", "content")} for message in news]
                return chat.after_results(earlier.turn, results)
            return chat.after_messages(task, earlier.turn, history, news)
        return None


def _is_a_refusal(traceback: str) -> bool:
    """Whether the last exception is a client's for the endpoint's refusal, and not a bug in the code that caught it."""
    last = traceback.rpartition("Traceback (most recent call last):")[2]
    exception = "\n".join(line for line in last.splitlines() if not line.startswith("  "))
    return bool(re.search(r"\b400\b|BadRequest", exception)) or any(said in exception for _, said in LIMITS.values())


def _essence(message: Message) -> object:
    """Frameworks trim a reply, add keys to it and write its calls' JSON anew, and still mean the same."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    text = text_of(message)
    return message["role"], text.strip() if message["role"] == "assistant" else text, calls


def _after_last_reply(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", reversed(messages)))[::-1]


def _up_to_stop(completion: Completion, stops: list[str], chat: ChatFormat) -> Completion:
    """The agent must not be credited with tokens that it never got."""

    def has_stop(end: int) -> bool:
        return bool(stops) and any(stop in chat.decoder.whole_text(completion.ids[:end]) for stop in stops)

    if not has_stop(len(completion.ids)):
        return completion
    end = bisect_left(range(len(completion.ids) + 1), True, key=has_stop)
    by_token: dict[str, Any] = {
        name: getattr(completion, name) for name in ("ids", "logprobs", "candidates", "likeliest")
    }
    return replace(completion, stop_reason="stop", **{name: own and own[:end] for name, own in by_token.items()})


def _as_answer(reply: Message, turn: Turn, number: int, question: Question, chat: ChatFormat) -> Answer:
    content, functions = text_of(reply), [call["function"] for call in reply.get("tool_calls") or []]
    reasoning = next((str(reply[key]) for key in REASONING_KEYS if reply.get(key)), "")
    if not all(function["name"] and isinstance(function["arguments"], dict) for function in functions):
        # A server passes a malformed call on as text.
        content, reasoning, functions = chat.decoder.text(turn.completion.ids), "", []
    elif functions and "<tool_call>" in content:
        content = content.rpartition("<tool_call>")[0]
    for stop in question.stops:
        content = content.partition(stop)[0]
    # Mistral's templates want an id of just nine letters and digits.
    calls = [
        {"id": f"c{number:05}{index:03}", "name": function["name"], "arguments": json.dumps(function["arguments"])}
        for index, function in enumerate(functions)
    ]
    is_cut_off = turn.completion.stop_reason == "length"
    return Answer(number, content, reasoning, calls, is_cut_off, len(turn.context.ids), len(turn.completion.ids))
