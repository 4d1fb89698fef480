"""`rlcli merge-lora`: merge an adapter into a copy of its base model."""

from dataclasses import replace
from pathlib import Path

import torch

from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.data.renderer import Renderer, load_tokenizer
from rlcli.data.turn_end import with_end_of_template
from rlcli.models.hardware import Hardware, select_hardware
from rlcli.models.loading import end_of_turn_ids, load_model_config, load_policy
from rlcli.models.lora import stored_lora
from rlcli.models.quantised import as_stored
from rlcli.models.weights import GatheredPolicy
from rlcli.parallel.world import World
from rlcli.storage.export import Exporter
from rlcli.storage.run_folder import MERGED, input_within
from rlcli.system.errors import UserError


def merge_adapter(config: Config, adapter: Path) -> Path:
    """A QLoRA adapter is merged into the dequantised base, since that is the model that it was trained on."""
    output = resolve.output_spec(config)
    target = output.folder / MERGED
    if key := input_within(target, output):
        raise UserError(f"{target} holds `{key}`, which merging would replace. Move it, and change the config.")
    if any(target.glob("[!.]*")) and not output.overwrite_output_dir:
        raise UserError(f"{target} exists. Move it away, or replace it with --overwrite-output-dir.")
    model = replace(resolve.model_spec(config), lora=stored_lora(str(adapter.resolve())))
    tokenizer, model_config = load_tokenizer(model.tokenizer), load_model_config(model)
    model = as_stored(model, model_config)
    # The CPU has more memory, but a base must be quantised on the kind of device on which it was for training.
    device = select_hardware(model).device if model.is_quantised else torch.device("cpu")
    policy = GatheredPolicy(load_policy(model, len(tokenizer), Hardware(device, torch.float32), World()))
    end_ids = end_of_turn_ids(model, model_config, tokenizer)
    renderer = Renderer(tokenizer, config.trl.chat_template_kwargs)
    if renderer.has_template:
        end_ids = with_end_of_template(end_ids, renderer, config.rollout.stop)
    Exporter(output, model, policy, tokenizer, end_ids, model_config).save_merged(target)
    return target
