"""OpenAI's Responses API, which its Agents SDK speaks by default, in the terms of `chat_api.py`."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rlcli.environments.chat_api import (
    MODEL,
    Answer,
    Events,
    Function,
    Json,
    Question,
    Refusal,
    Role,
    Text,
    constraints,
    tool_call,
)
from rlcli.types import Message


class _Tool(Function):
    type: Literal["function"]


class _Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Role = "user"
    content: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Text = ""


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class ResponsesRequest(BaseModel):
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    text: dict[str, Json | str | None] | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool | None = None

    def question(self, earlier: dict[str, list[Message]]) -> Question:
        text_format = (self.text or {}).get("format")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Question(
            messages=[*system, *self.history(earlier)],
            tools=[tool.as_schema() for tool in self.tools or [] if self.tool_choice != "none"],
            max_tokens=self.max_output_tokens,
            constraints=constraints(self.tool_choice, text_format if isinstance(text_format, dict) else None),
        )

    def history(self, earlier: dict[str, list[Message]]) -> list[Message]:
        """`earlier` has the conversation up to each of the episode's responses, by its id."""
        if self.previous_response_id and self.previous_response_id not in earlier:
            raise Refusal("This episode has no such previous response.", "previous_response_not_found")
        messages = [dict(message) for message in earlier.get(self.previous_response_id or "", [])]
        reasoning: Message = {}
        for item in self.input:
            if item.type == "reasoning":
                reasoning = {"reasoning_content": item.content} if item.content else {}
                continue
            if item.type == "message":
                messages.append({"role": item.role, "content": item.content} | reasoning)
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            else:  # A call is an item of its own here, and part of the assistant's message there.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""} | reasoning)
                call = tool_call(item.call_id, item.name, item.arguments)
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), call]
            reasoning = {}
        if not messages:
            raise Refusal("`input` has no message.")
        return messages

    def reply(self, answer: Answer) -> Json:
        return {
            "id": response_id(answer),
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "incomplete" if answer.is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
            "output": list(_output(answer)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def events(self, answer: Answer) -> Events:
        whole = self.reply(answer)
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            events += [(name, data | {"output_index": index}) for name, data in _events_of(item)]
        events.append((whole["status"], {"response": whole}))
        return [
            (f"response.{name}", data | {"type": f"response.{name}", "sequence_number": number})
            for number, (name, data) in enumerate(events)
        ]


def response_id(answer: Answer) -> str:
    return f"resp_{answer.turn}"


def _output(answer: Answer) -> Iterator[Json]:
    done = {"status": "completed"}
    if answer.reasoning:
        content = [{"type": "reasoning_text", "text": answer.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{answer.turn}", "summary": [], "content": content} | done
    if answer.content or not answer.calls:
        parts = [{"type": "output_text", "text": answer.content, "annotations": []}]
        yield {"type": "message", "id": f"msg_{answer.turn}", "role": "assistant", "content": parts} | done
    for call in answer.calls:
        yield call | {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]} | done


def _events_of(item: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"item_id": item["id"]}
    if item["type"] == "message":
        [part], place = item["content"], place | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    elif item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    else:
        yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}
