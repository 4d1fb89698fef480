"""Merge an adapter into a copy of its base model."""

import shutil
from pathlib import Path

import torch

from rlcli.config.resolve import tokenizer_spec
from rlcli.config.schema import Config
from rlcli.data.tokenizer import load_tokenizer
from rlcli.models.gathered import GatheredPolicy
from rlcli.models.hardware import Hardware, select_hardware
from rlcli.models.loading import end_of_turn_ids, load_model_config, load_policy
from rlcli.parallel.world import World
from rlcli.storage.export import Exporter
from rlcli.storage.run_folder import RunFolder
from rlcli.system.errors import UserError


def merge_adapter(config: Config, adapter: Path) -> Path:
    """A QLoRA adapter is merged into the dequantised base, since that is the model that it was trained on."""
    target = Path(config.output_dir).expanduser() / "merged"
    if target.exists() and any(target.iterdir()) and not config.overwrite_output_dir:
        raise UserError(f"{target} exists. Move it away, or replace it with --overwrite-output-dir.")
    config = config.model_copy(update={"adapter": config.adapter or "lora", "lora_model_dir": str(adapter.resolve())})
    tokenizer, model_config = load_tokenizer(tokenizer_spec(config)), load_model_config(config)
    # On the CPU, which has more memory. But a base must be quantised where it was for training.
    device = select_hardware(config).device if config.adapter == "qlora" else torch.device("cpu")
    policy = load_policy(config, len(tokenizer), Hardware(device, torch.float32), World())
    end_ids = end_of_turn_ids(config, model_config, tokenizer)
    exporter = Exporter(GatheredPolicy(policy), tokenizer, end_ids, model_config.get_text_config().vocab_size)

    draft = target.with_name(".merged.partial")
    with RunFolder(target).writing():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        exporter.save(draft, merged=True)
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    return target
