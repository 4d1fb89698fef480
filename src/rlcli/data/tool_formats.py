"""How a model is told of tools, calls them and gets their results: in its own format, or else in tags."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils as templates

from rlcli.data.messages import text_of
from rlcli.data.renderer import TAG, CompletionDecoder, Renderer
from rlcli.types import Message

Schema = dict[str, Any]  # A tool's JSON schema.

INSTRUCTIONS = """You can use these tools:
{tools}

To call one, write <tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>. \
Its result follows as <tool_response>...</tool_response>, and you go on from there."""


class NativeFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, schemas: list[Schema], variables: dict[str, Any]) -> None:
        self.renderer = Renderer(tokenizer, variables).offering(schemas)
        self.stops: list[str] = []
        self._schemas: list[Any] = schemas
        self._variables = variables
        self._tokenizer: Any = copy.deepcopy(tokenizer)
        if not getattr(tokenizer, "response_template", None):
            templates.add_response_schema(self._tokenizer)
        if not templates.is_chat_template_prefix_preserving(self._tokenizer):  # It rewrites earlier turns.
            self._tokenizer.chat_template = templates.get_training_chat_template(self._tokenizer)
        self.markers = [*special_tokens(tokenizer), *self._tags_around_results()]
        calls = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls", {})
        self._opening = re.escape(calls["open"]) if isinstance(calls.get("open"), str) else calls.get("open_pattern")

    def offering(self, schemas: list[Schema]) -> "NativeFormat":
        """The same format for other tools. This is quick, so each episode can have its own."""
        other = copy.copy(self)
        other.renderer, other._schemas = self.renderer.offering(schemas), schemas
        return other

    def parse(self, context: list[int], turn: list[int], decoder: CompletionDecoder) -> Message:
        """The turn as an assistant's message, with `tool_calls` if it ends by making any."""
        message: Message = {"role": "assistant", "content": decoder.text(turn)}
        if turn[-1] in decoder.end_ids:
            with suppress(LookupError, AttributeError, RecursionError):  # A model can write anything.
                message = templates.parse_response(self._tokenizer, turn, context, self._schemas)
            has_tried = self._opening and re.search(self._opening, self._tokenizer.decode(turn))
            if has_tried and not message.get("tool_calls"):
                message["tool_calls"] = [{}]  # The model is then told that its call is malformed.
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_call(call.get("function", call)) for call in calls]
        return message

    def encode_results(
        self, messages: Sequence[Message], decoder: CompletionDecoder, template_inputs: Mapping[str, Any]
    ) -> list[int]:
        """All tokens between the end of the model's turn and the start of its next one."""
        results = [{key: defused(value, self.markers) for key, value in message.items()} for message in messages]
        variables = self._variables | self.renderer.row_variables(template_inputs)
        added = self._added_by(results, variables, add_generation_prompt=True)
        ids: list[int] = self._tokenizer.encode(added, add_special_tokens=False, verbose=False)
        return ids[1:] if ids[0] in decoder.end_ids else ids  # Some templates open a result with the turn's last token.

    def as_history(self, exchange: list[Message]) -> list[Message]:
        """Calls, results and the answer, as the template must get them once the user has spoken again."""
        return exchange

    def _added_by(self, results: list[Message], variables: dict[str, Any], add_generation_prompt: bool) -> str:
        """What the template adds to a made-up conversation, because the real one is never rendered again."""
        call = _call({"name": results[0]["name"], "arguments": {}})
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        start = self._render(before, variables, False).rstrip()  # The model stops before any line break.
        return self._render([*before, *results], variables, add_generation_prompt)[len(start) :]

    def _tags_around_results(self) -> list[str]:
        """They need not be special tokens, nor tokens at all: Qwen's `</tool_response>` is plain text."""
        result = {"role": "tool", "name": "tool", "content": "?"}
        return TAG.findall(self._added_by([result], self._variables, add_generation_prompt=False))

    def _render(self, messages: list[Any], variables: dict[str, Any], add_generation_prompt: bool) -> str:
        options = {"add_generation_prompt": add_generation_prompt} | variables
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))


class TagFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, schemas: list[Schema], variables: dict[str, Any]) -> None:
        self.renderer = Renderer(tokenizer, variables, _instructions(schemas))
        self.stops = ["</tool_call>"]
        self._tokenizer: Any = tokenizer
        self.markers = [*special_tokens(tokenizer), "</tool_response>"]

    def offering(self, schemas: list[Schema]) -> "TagFormat":
        other = copy.copy(self)
        other.renderer = self.renderer.offering([], _instructions(schemas))
        return other

    def parse(self, context: list[int], turn: list[int], decoder: CompletionDecoder) -> Message:
        written = str(self._tokenizer.decode(turn, clean_up_tokenization_spaces=False))  # The tags may be special.
        message: Message = {"role": "assistant", "content": decoder.text(turn)}
        if found := re.match(r".*<tool_call>(.*?)</tool_call>", written, re.DOTALL):
            function: dict[str, Any] = {}  # Anything but a JSON object is a malformed call.
            with suppress(ValueError, RecursionError):
                if isinstance(call := json.loads(found[1]), dict):
                    function = {"arguments": {}} | call
            message["tool_calls"] = [_call(function)]
        return message

    def encode_results(
        self, messages: Sequence[Message], decoder: CompletionDecoder, template_inputs: Mapping[str, Any]
    ) -> list[int]:
        results = "".join(map(self.written, messages))
        return list(self._tokenizer.encode(results, add_special_tokens=False, verbose=False))

    def written(self, message: Message) -> str:
        """A result, or the assistant's text with its calls, as it stands within the assistant's one turn."""
        text = text_of(message)
        if message["role"] == "tool":
            return f"\n<tool_response>{defused(text, self.markers)}</tool_response>\n"
        if "<tool_call>" in text:
            return text
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or [])
        return text + "".join(f"<tool_call>{call}</tool_call>" for call in calls)

    def as_history(self, exchange: list[Message]) -> list[Message]:
        return [{"role": "assistant", "content": "".join(map(self.written, exchange))}]


ToolFormat = NativeFormat | TagFormat


def choose_format(tokenizer: PreTrainedTokenizerBase, schemas: list[Schema], variables: dict[str, Any]) -> ToolFormat:
    with suppress(ValueError):  # TRL cannot parse this template's calls.
        if tokenizer.chat_template and templates.supports_tool_calling(tokenizer):
            return NativeFormat(tokenizer, schemas, variables)
    return TagFormat(tokenizer, schemas, variables)


def _instructions(schemas: list[Schema]) -> str:
    listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    return INSTRUCTIONS.format(tools=listed) if schemas else ""


def _call(function: dict[str, Any]) -> dict[str, Any]:
    name = str(function.get("name", "")).encode(errors="replace").decode()
    return {"type": "function", "function": {"name": name, "arguments": function.get("arguments")}}


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def defused(text: str, markers: Sequence[str]) -> str:
    """A result or an observation stays text: it cannot end a turn or pose as another speaker."""
    for marker in markers:
        text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text
