"""Which prompts a run trained on and held out, stored so that this is still known once its data has changed."""

from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from rlcli.data.identity import RunPrompts

PROMPTS_FILE = "rlcli-prompts.npz"


def write_run_prompts(folder: Path, prompts: RunPrompts) -> None:
    draft = folder / f".{PROMPTS_FILE}.partial"
    with draft.open("wb") as file:
        np.savez(file, trained=prompts.trained, held_out=prompts.held_out)
    draft.replace(folder / PROMPTS_FILE)


def read_run_prompts(model: Path | None) -> RunPrompts | None:
    """Of the run that made this result, checkpoint or merged model. Older runs and other people's models have none."""
    if model is None:
        return None
    is_part_of_run = model.name == "merged" or model.name.startswith("checkpoint-")
    file = (model.parent if is_part_of_run else model) / PROMPTS_FILE
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(file) as stored:
        return RunPrompts(stored["trained"], stored["held_out"])
    return None
