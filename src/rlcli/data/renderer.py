"""The tokenizer and its chat template: prompts to token ids, and completions back to text, for every sampler."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from rlcli.config.axolotl.templates import FALLBACK_PREFIX, template_files, unknown_template
from rlcli.config.specs import TokenizerSpec
from rlcli.data.processor import Processor, processors_template
from rlcli.system.errors import UserError, first_line
from rlcli.types import Message, ModelInput, StopReason, Task

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # A template's marker, such as `<|im_end|>` or `[/INST]`.
MOST_CHARACTERS_PER_TOKEN = 128
_CALL_OF_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Renderer:
    """Renders and tokenises prompts. A tokenizer that adds BOS gets exactly one, whoever else writes it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any], instructions: str = ""
    ) -> None:
        self._instructions = instructions
        self.tokenizer = tokenizer
        self._template_kwargs = template_kwargs
        self._date: datetime | None = None
        self.processor: Processor | None = None  # Of a model that takes images.
        with_markers, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        # What the tokenizer puts before any text, which is usually BOS or nothing.
        self._prefix = with_markers[: with_markers.index(bare[0])] if bare else []

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def offers_tools(self) -> bool:
        return bool(self._instructions or self._template_kwargs.get("tools"))

    @cached_property
    def template_source(self) -> str:
        """A tokenizer may have several templates, such as one for tools."""
        own = self.tokenizer.chat_template or ""
        sources = own.values() if isinstance(own, dict) else [own]
        return "\n".join([*sources, str(self._template_kwargs.get("chat_template", ""))])

    @cached_property
    def template_words(self) -> set[str]:
        """The template reads no variable, and knows no role, that is not among these."""
        return set(re.findall(r"\w+", self.template_source))

    def offering(self, tools: list[dict[str, Any]], instructions: str = "") -> "Renderer":
        """A copy that tells the model of other tools, through the template or else in `instructions`."""
        other = copy.copy(self)
        other._template_kwargs = {**self._template_kwargs, "tools": tools or None}
        other._instructions = instructions
        return other

    def fix_date(self, now: datetime) -> None:
        """Some templates write today's date, with which a prompt would change at midnight and on resuming."""
        self._date = now

    def render(self, task: Task) -> ModelInput:
        return self.render_all([task])[0]

    def render_all(self, tasks: Sequence[Task]) -> list[ModelInput]:
        """The tokenizer shares a list of texts out over all cores."""
        texts = [self.text(task.prompt, task.template_inputs) for task in tasks]
        return list(map(self._as_input, tasks, texts, self.encode(texts))) if tasks else []

    def _as_input(self, task: Task, text: str, ids: list[int]) -> ModelInput:
        if not task.images:
            return ModelInput(ids, (), task.template_inputs)
        assert self.processor
        expanded = self._with_one_prefix(self.processor.inputs(text, task.images)["input_ids"][0].tolist())
        return ModelInput(expanded, task.images, task.template_inputs, unexpanded_ids=ids)

    def text(self, prompt: str | list[Message], template_inputs: Mapping[str, Any] | None = None) -> str:
        """The prompt as the model sees it."""
        if isinstance(prompt, str):
            return f"{self._instructions}\n\n{prompt}" if self._instructions else prompt
        messages, variables = self.with_instructions(prompt), self.row_variables(template_inputs or {})
        if prompt[-1]["role"] != "assistant":
            return self.apply_template(messages, variables, add_generation_prompt=True)
        text = self.apply_template(messages, variables, continue_final_message=True)
        return _with_one_opening_tag(text, prompt[-1].get("content"))

    def conversation(self, messages: list[Message], template_inputs: Mapping[str, Any]) -> str:
        """As `text`, for a conversation whose last turn has ended."""
        return self.apply_template(self.with_instructions(messages), self.row_variables(template_inputs))

    def row_variables(self, template_inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a row's inputs that the template gets. The config's tools replace a row's, as only they can run."""
        variables = {name: value for name, value in template_inputs.items() if name in self.template_words}
        variables.pop("chat_template", None)  # A row fills the template in, and cannot replace it.
        if self.offers_tools:
            variables.pop("tools", None)
        return variables

    def apply_template(self, messages: list[Message], row_variables: Mapping[str, Any], **options: Any) -> str:
        variables = {**self._template_kwargs, **row_variables}
        template = self.tokenizer.get_chat_template(variables.get("chat_template"), variables.get("tools"))
        variables["chat_template"] = _with_date(template, self._date) if self._date else template
        if self._reads_only_blocks:
            messages = list(map(_in_blocks, messages))
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **variables))

    @cached_property
    def _reads_only_blocks(self) -> bool:
        """Some templates of multimodal models take a message's plain text for a list of blocks, and print nothing."""

        def shows(message: Message) -> bool:
            with suppress(Exception):  # A template can raise anything.
                return "rlclimark" in self.tokenizer.apply_chat_template([message], tokenize=False)
            return False

        plain = {"role": "user", "content": "rlclimark"}
        return not shows(plain) and shows(_in_blocks(plain))

    def with_instructions(self, messages: list[Message]) -> list[Message]:
        if not self._instructions:
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": self._instructions}, *messages]
        system = messages[0]["content"]
        if isinstance(system, list):
            system = [*system, {"type": "text", "text": f"\n\n{self._instructions}"}]
        else:
            system = f"{system}\n\n{self._instructions}"
        return [{"role": "system", "content": system}, *messages[1:]]

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._with_one_prefix(ids) for ids in encoded["input_ids"]]

    def _with_one_prefix(self, ids: list[int]) -> list[int]:
        while self._prefix and ids[: len(self._prefix)] == self._prefix:
            ids = ids[len(self._prefix) :]
        return self._prefix + ids


def _in_blocks(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


@lru_cache
def _with_date(template: str, now: datetime) -> str:
    return _CALL_OF_CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), template)


def _with_one_opening_tag(text: str, prefill: Any) -> str:
    """Templates for reasoning put an empty `<think></think>`, or half of it, before a prefill that opens its own."""
    opening = re.match(r"\s*<(\w+)>", prefill) if isinstance(prefill, str) else None
    if not opening:
        return text
    header, written, rest = text.rpartition(prefill.strip())
    for tag in (f"</{opening[1]}>", f"<{opening[1]}>"):
        if header.rstrip().endswith(tag):
            header = header.rstrip().removesuffix(tag)
    return header + written + rest


class CompletionDecoder:
    """Knows where a completion ends, and what text a reward gets for it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, end_ids: Sequence[int], stops: Sequence[str], kept: Sequence[str] = ()
    ) -> None:
        """The tokens in `kept` stay in the text, even if the tokenizer has them as special ones."""
        self._tokenizer = tokenizer
        self.end_ids = frozenset(end_ids)
        self.stops = list(stops)
        added = tokenizer.added_tokens_decoder
        self._kept_ids = {number for number, token in added.items() if token.content in kept} - self.end_ids
        special_ids = {number for number in added if not self._decode([number], skip_special_tokens=True)}
        self._hidden_ids = special_ids - self._kept_ids
        # A token has at least one byte. One more token keeps a leading space from being stripped.
        self._tail = max((len(stop.encode()) for stop in stops), default=0) + 1

    def has_ended(self, ids: list[int]) -> bool:
        """Whether the last token ends the turn or completes a stop string."""
        if ids[-1] in self.end_ids:
            return True
        if not self.stops:
            return False
        tail = self._decode(ids[-self._tail :], skip_special_tokens=False)
        return any(stop in tail for stop in self.stops)

    def stop_reason(self, ids: list[int]) -> StopReason:
        return "stop" if self.has_ended(ids) else "length"

    def up_to_end(self, ids: list[int]) -> list[int]:
        return next((ids[:end] for end in range(1, len(ids)) if self.has_ended(ids[:end])), ids)

    def text(self, ids: list[int]) -> str:
        """The completion without special tokens, up to and including its stop string."""
        text = self.whole_text(ids)
        ends = [text.index(stop) + len(stop) for stop in self.stops if stop in text]
        return text[: min(ends, default=None)]

    def whole_text(self, ids: list[int]) -> str:
        if self._kept_ids.isdisjoint(ids):
            return self._decode(ids, skip_special_tokens=True)
        return self._decode([token for token in ids if token not in self._hidden_ids], skip_special_tokens=False)

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        # transformers would check the type of each item of a list, which takes a third of the time.
        return str(self._tokenizer.decode(np.array(ids), skip_special_tokens, clean_up_tokenization_spaces=False))


def load_tokenizer(spec: TokenizerSpec) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            spec.search.locate(spec.name), revision=spec.revision, trust_remote_code=spec.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = f"cannot load a tokenizer from `{spec.name}`: {first_line(error)}"
        raise UserError(f"`{spec.key}`: {cause}. Check the folder or Hub id.") from None

    named = dict(spec.special_tokens)
    additional = named.pop("additional_special_tokens")
    tokenizer.add_special_tokens(named)
    tokenizer.add_tokens(additional, special_tokens=True)
    tokenizer.add_tokens(list(spec.tokens))
    own = tokenizer.chat_template
    if tokenizer.init_kwargs.get("processor_class") or not own:
        own = processors_template(spec.search.locate(spec.name), spec.revision) or own
    tokenizer.chat_template = _chat_template(spec, own)
    return tokenizer


def _chat_template(spec: TokenizerSpec, own: str | None) -> str | None:
    if text := spec.chat_template_jinja:
        if file := spec.search.find(text):
            try:
                return file.read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise UserError(f"`chat_template_jinja`: {first_line(error)}. Give a UTF-8 file.") from None
        if "{" not in text:
            raise UserError(f"`chat_template_jinja`: there is no file `{text}`. Give a file or a template.")
        return text
    name = spec.chat_template
    if name == "tokenizer_default" and not own:
        raise UserError("`chat_template`: this tokenizer has no template. Name one, such as `chatml`.")
    if name is None or name in ("tokenizer_default", "jinja"):
        return own
    if problems := list(unknown_template(name)):
        raise UserError(*problems)
    if own and name.startswith(FALLBACK_PREFIX):
        return own
    return template_files()[name.removeprefix(FALLBACK_PREFIX)].read_text(encoding="utf-8")
