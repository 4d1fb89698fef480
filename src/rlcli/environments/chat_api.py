"""OpenAI's chat completions: a request as a `Question`, and an `Answer` as a reply, whole or as a stream."""

import json
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rlcli.config.fields import listed
from rlcli.types import Message

MODEL = "policy"

Json = dict[str, Any]
Events = list[tuple[str | None, Json | str]]  # Server-sent: each an optional name, and its data.


class Refusal(Exception):
    """The agent gets this as an error in OpenAI's form."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[Json]
    max_tokens: int | None = None
    stops: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)  # The parameters that ask for constrained sampling.


@dataclass(frozen=True)
class Answer:
    turn: int
    content: str
    reasoning: str
    calls: list[Json]  # Each has an `id`, a `name` and its `arguments` as JSON text.
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["content"] = self.content or None
            message["tool_calls"] = [tool_call(call["id"], call["name"], call["arguments"]) for call in self.calls]
        return message


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_only(content: Any) -> str:
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise ValueError("should be text, or a list of text parts")
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("should be text. This endpoint takes no images, audio or files")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(text_only)]
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None

    def as_schema(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class _Called(BaseModel):
    name: str
    arguments: str | Json = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Called


class _Message(BaseModel):
    role: Role
    content: Text = ""
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def as_message(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        if self.tool_calls:
            message["tool_calls"] = [tool_call(call.id, **call.function.model_dump()) for call in self.tool_calls]
        return message


class ChatRequest(BaseModel):
    """Any other parameter is ignored. The run decides how to sample, or its log-probs would be wrong."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[str], BeforeValidator(listed)] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    def question(self) -> Question:
        return Question(
            messages=[message.as_message() for message in self.messages],
            tools=[tool.function.as_schema() for tool in self.tools or [] if self.tool_choice != "none"],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stops=list(filter(None, self.stop or [])),
            constraints=constraints(self.tool_choice, self.response_format),
        )

    def reply(self, answer: Answer) -> Json:
        choice = {"index": 0, "message": answer.message, "finish_reason": _finish_reason(answer), "logprobs": None}
        return _heading(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, answer: Answer) -> Events:
        heading, delta = _heading(answer, "chat.completion.chunk"), answer.message
        if answer.calls:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        chunks = [
            heading | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            heading | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(heading | {"choices": [], "usage": _usage(answer)})
        return [*((None, chunk) for chunk in chunks), (None, "[DONE]")]


def constraints(tool_choice: str | Json | None, text_format: Json | None) -> list[str]:
    asked = {
        "a forced tool call": tool_choice not in (None, "auto", "none"),
        "structured output": (text_format or {}).get("type", "text") != "text",
    }
    return [name for name, is_asked in asked.items() if is_asked]


def as_event_stream(events: Events) -> str:
    lines = []
    for name, data in events:
        if name:
            lines.append(f"event: {name}\n")
        lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
    return "".join(lines)


def _heading(answer: Answer, kind: str) -> Json:
    return {"id": f"chatcmpl-{answer.turn}", "object": kind, "created": int(time.time()), "model": MODEL}


def _finish_reason(answer: Answer) -> str:
    if answer.is_cut_off:
        return "length"
    return "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> Json:
    tokens = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return tokens | {"total_tokens": sum(tokens.values())}
