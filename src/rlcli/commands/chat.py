"""`rlcli chat`: a conversation with a run's result, rendered as the run rendered its prompts. It needs no data."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from rlcli.commands import build
from rlcli.commands.named_model import model_named
from rlcli.commands.players import Playing
from rlcli.commands.text import make_decoder, make_renderer
from rlcli.config import resolve
from rlcli.config.origin import dotted
from rlcli.config.players import players
from rlcli.config.schema import Config
from rlcli.data.prompts import opening_of
from rlcli.data.renderer import Renderer, load_tokenizer
from rlcli.data.tool_formats import ToolFormat
from rlcli.models.loading import end_of_turn_ids, load_model_config
from rlcli.parallel.world import World
from rlcli.reporting.logs import first_prompt
from rlcli.rollout.play import Play
from rlcli.sampling.builtin.sampler import BuiltinSampler
from rlcli.sampling.protocol import Request, Sampler
from rlcli.storage.ownership import Record
from rlcli.system.errors import Problems, UserError
from rlcli.system.event_loop import EventLoop
from rlcli.system.secrets import hidden_keys
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.tools.toolbox import describe_tools
from rlcli.types import Episode, Group, Message, Task

log = logging.getLogger(__name__)


@dataclass
class Chat:
    renderer: Renderer
    tool_format: ToolFormat | None
    play: Play
    sampler: Sampler
    loop: EventLoop
    seed: int
    context_length: int | None
    max_tokens: int
    opening: list[Message] | None  # Any system prompt. None if the run's prompts were plain text.
    _history: list[Message] = field(default_factory=list)
    _replies: int = 0

    def reply(self, text: str) -> Episode:
        asked: Message = {"role": "user", "content": text}
        task = Task(text if self.opening is None else [*self.opening, *self._history, asked])
        prompt = self.renderer.render(task)
        room = self.context_length - len(prompt.ids) if self.context_length else self.max_tokens
        if room < 1:
            raise UserError(
                f"The conversation has {len(prompt.ids):,} tokens, and the model reads at most "
                f"{self.context_length:,}. Type /clear, or write less."
            )
        self._replies += 1
        request = Request(
            prompt, derive_seed(self.seed, Purpose.CHAT, self._replies), max_tokens=min(room, self.max_tokens)
        )
        episode = self.loop.wait_for(self._played(task, request))
        exchange: list[Message] = [{"role": "assistant", "content": episode.text}]
        if self.tool_format and episode.messages:
            exchange = self.tool_format.as_history(episode.messages)
        self._history += [asked, *exchange]
        return episode

    def clear(self) -> None:
        self._history = []

    async def _played(self, task: Task, request: Request) -> Episode:
        return await self.play(Group(task), request, self.sampler.generate)


@contextmanager
def open_chat(config: Config, name: str | None, system_prompt: str | None) -> Iterator[Chat]:
    """With no name, the config's base model. It runs on one device, with the built-in sampler."""
    model, checkpoint = model_named(config, name)
    model = replace(model, most_images=0, gradient_checkpointing=False)
    model_config, tokenizer = load_model_config(model), load_tokenizer(model.tokenizer)
    problems = Problems(config._origin.locate)
    for path in hidden_keys({"tools": config.as_written()["rollout"]["tools"]}):
        problems.add(
            f"`rollout.{dotted(path)}` is a secret that the run's folder lacks. Chat with the run's own config."
        )
    tools = describe_tools(resolve.tools_spec(config), problems) if config.rollout.tools else []
    problems.raise_any()
    if players(config):
        log.info("You take the place of the run's environment or agent, so its prompts and its tools are not here.")
    renderer, tool_format = make_renderer(config, tokenizer, tools, datetime.now())
    opening = _opening(config, renderer, system_prompt)
    own_end_ids = end_of_turn_ids(model, model_config, tokenizer)
    decoder = make_decoder(config, renderer, tool_format, own_end_ids, has_chats=opening is not None)
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    limits = positions, config.trl.max_completion_length

    spec = build.EngineSpec(model, len(tokenizer), resolve.sampling_spec(config), decoder, Path(config.output_dir))
    engine = build.build_engine(spec, World())
    if checkpoint:
        engine.tensors.load(checkpoint.path, checkpoint.format, with_optimizer=False)
    with closing(EventLoop()) as loop, ExitStack() as stack:
        play = Playing(config, decoder, tools, tool_format).start({}, loop, stack)[""]
        stack.callback(loop.cancel_all)
        sampler = BuiltinSampler(engine.batches, loop)
        yield Chat(renderer, tool_format, play, sampler, loop, config.seed, *limits, opening)


def _opening(config: Config, renderer: Renderer, system_prompt: str | None) -> list[Message] | None:
    """What the rows or a transform put before the user's words is in the run's record, or in an older run's log."""
    folder = Path(config.output_dir).expanduser()
    recorded = Record.read(folder).opening
    if recorded is None and (logged := first_prompt(folder)):
        recorded = opening_of(logged)
    if not renderer.has_template or (recorded == "" and system_prompt is None):
        log.info("The run's prompts are plain text, so the model continues each message alone, with no chat template.")
        return None
    configured = list(dict.fromkeys(source.system_prompt for source in config.datasets))
    if system_prompt is None and configured[1:]:
        log.info("The datasets have different system prompts, and this is the first one's. --system gives another.")
    if system_prompt is None:
        system_prompt = configured[0]
    if system_prompt is None:
        return recorded or []
    return [{"role": "system", "content": system_prompt}] if system_prompt else []
