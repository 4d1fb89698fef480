import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import ModelOption, RunPath, TemperatureOption, clean_exit, run_from, show_sign_of_life
from rlcli.reporting.terminal import say, showing_notes
from rlcli.system.errors import UserError

if TYPE_CHECKING:
    from rlcli.commands.chat import Chat


def chat(
    context: typer.Context,
    config: RunPath,
    message: Annotated[str | None, typer.Option(help="Print the reply to this, and exit.")] = None,
    model: ModelOption = None,
    system: Annotated[str | None, typer.Option(help="A system prompt in place of the run's.")] = None,
    temperature: TemperatureOption = None,
) -> None:
    """Talk to a trained model, with its run's chat template, system prompt and tools."""
    from rlcli.commands.results import trained_model, with_sampling

    notes = Console(stderr=True)  # So that the output is the replies alone.
    with clean_exit(), showing_notes(notes):
        settings, within = run_from(config, context)
        if message is not None and not message.strip():
            raise UserError("--message is empty. Give some text, or leave the flag out to type messages.")
        name = model or within or trained_model(settings, "loaded")
        show_sign_of_life()

        from rlcli.commands.chat import open_chat
        from rlcli.reporting.display import without_library_bars

        with without_library_bars(notes), open_chat(with_sampling(settings, None, temperature), name, system) as talk:
            if message is None:
                _converse(talk, notes)
            else:
                _answer(talk, message, notes)


def _converse(talk: "Chat", notes: Console) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        say(notes, "/clear starts a new conversation, and /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while (text := input("> " if is_typed else "").strip()) != "/exit":
            try:
                if text == "/clear":
                    talk.clear()
                elif text:
                    _answer(talk, text, notes)
            except UserError as error:
                say(notes, str(error), "error", "bold red")


def _answer(talk: "Chat", text: str, notes: Console) -> None:
    episode = talk.reply(text.encode(errors="replace").decode())
    say(Console(), episode.text)
    if episode.stop_reason == "length":
        say(notes, "The reply was cut off. --trl.max-completion-length allows more tokens.", "note", "cyan")
