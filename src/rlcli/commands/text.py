"""How a run turns messages into tokens and back: its renderer, its tool format, and where a completion ends."""

from collections.abc import Sequence
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from rlcli.config.schema import Config
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.data.tool_formats import ToolFormat, choose_format
from rlcli.data.turn_end import with_end_of_template
from rlcli.tools.toolbox import Tool


def make_renderer(
    config: Config, tokenizer: PreTrainedTokenizerBase, tools: Sequence[Tool], now: datetime
) -> tuple[Renderer, ToolFormat | None]:
    variables = config.trl.chat_template_kwargs
    tool_format = choose_format(tokenizer, [tool.schema for tool in tools], variables) if tools else None
    renderer = tool_format.renderer if tool_format else Renderer(tokenizer, variables)
    renderer.fix_date(now)
    return renderer, tool_format


def make_decoder(
    config: Config, renderer: Renderer, tool_format: ToolFormat | None, own_end_ids: list[int], has_chats: bool
) -> CompletionDecoder:
    stops = [*(tool_format.stops if tool_format else []), *config.rollout.stop]
    end_ids = with_end_of_template(own_end_ids, renderer, stops) if has_chats else own_end_ids
    return CompletionDecoder(renderer.tokenizer, end_ids, stops, kept=config.tokens)
