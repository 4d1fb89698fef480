"""How a run turns messages into tokens and back: its renderer, its tool format, and where a completion ends."""

import logging
from collections.abc import Sequence
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from rlcli.config.players import brings_own_tools, players
from rlcli.config.schema import Config
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.data.tool_formats import TagFormat, ToolFormat, choose_format
from rlcli.data.turn_end import with_end_of_template
from rlcli.tools.toolbox import Tool

log = logging.getLogger(__name__)


def make_renderer(
    config: Config, tokenizer: PreTrainedTokenizerBase, tools: Sequence[Tool], now: datetime
) -> tuple[Renderer, ToolFormat | None]:
    """An environment without tools has a format too, which knows how the model sets its reasoning apart."""
    variables, tool_format = config.trl.chat_template_kwargs, None
    if tools or players(config):
        tool_format = choose_format(tokenizer, [tool.schema for tool in tools], variables)
    if isinstance(tool_format, TagFormat) and _may_call_tools(config):
        log.info("The chat template has no tool format that TRL knows, so tools are offered and called in tags.")
    renderer = tool_format.renderer if tool_format else Renderer(tokenizer, variables)
    renderer.fix_date(now)
    return renderer, tool_format


def make_decoder(
    config: Config, renderer: Renderer, tool_format: ToolFormat | None, own_end_ids: list[int], has_chats: bool
) -> CompletionDecoder:
    stops = list(config.rollout.stop)
    if tool_format and _may_call_tools(config):
        stops = tool_format.stops + stops
    end_ids = with_end_of_template(own_end_ids, renderer, stops) if has_chats else own_end_ids
    return CompletionDecoder(renderer.tokenizer, end_ids, stops, kept=config.tokens)


def _may_call_tools(config: Config) -> bool:
    return bool(config.rollout.tools) or brings_own_tools(config)
