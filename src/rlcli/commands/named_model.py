"""What `--model` names: a whole model, an adapter or a checkpoint."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import file_exists

from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec
from rlcli.models.lora import stored_lora
from rlcli.storage.checkpoint_folders import STATE_FILE
from rlcli.storage.checkpoints import Checkpoint, open_checkpoint
from rlcli.system.errors import UserError, first_line

ADAPTER_FILE = "adapter_config.json"


def model_named(config: Config, name: str | None) -> tuple[ModelSpec, Checkpoint | None]:
    """The model to load, and the checkpoint whose weights then replace its own."""
    # Under QLoRA the base stays in 4 bits, so that the difference from it is what the adapter has learned.
    base = replace(resolve.model_spec(config), lora=None, is_frozen=True)
    if name is None:
        return base, None
    folder, source = config.find(name), config.locate(name)
    if name == config.lora_model_dir or _is_adapter(name, folder):
        return replace(base, lora=stored_lora(source)), None
    if folder and (folder / STATE_FILE).exists():
        return replace(base, is_quantised=False, is_frozen=False), open_checkpoint(folder)
    if folder and not (folder / "config.json").exists():
        raise UserError(f"--model: {folder} holds no model, adapter or checkpoint. Give one, or train first.")
    tokenizer = replace(base.tokenizer, name=source, key="base_model", revision=None)
    return replace(base, name=source, source=source, revision=None, tokenizer=tokenizer, is_quantised=False), None


def _is_adapter(name: str, folder: Path | None) -> bool:
    if folder:
        return (folder / ADAPTER_FILE).exists()
    try:
        return file_exists(name, ADAPTER_FILE)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        raise UserError(f"--model: there is no folder `{name}`, and the Hub says: {first_line(error)}.") from None
