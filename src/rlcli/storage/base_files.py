"""What a base model's files hold that transformers does not load, and that a result needs to be as complete."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

from rlcli.config.specs import ModelSpec
from rlcli.data.processor import load_processor
from rlcli.models.anatomy import is_multimodal

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def save_processor(spec: ModelSpec, model: Any, folder: Path) -> None:
    """Call this before the tokenizer is saved, whose files and chat template must win."""
    if not is_multimodal(model.config):
        return
    if spec.images.processor_kwargs:  # The result then sees images as it did in training.
        load_processor(spec).save_pretrained(folder)
        return
    for name in PROCESSOR_FILES:
        if file := _find(spec, name):
            shutil.copyfile(file, folder / name)


def unloaded_weights(spec: ModelSpec, model: Any, written: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Such as the layers for multi-token prediction, with which vLLM drafts tokens."""
    patterns = model._keys_to_ignore_on_load_unexpected
    if not patterns:
        return
    names = ["model.safetensors"]
    if index := _find(spec, "model.safetensors.index.json"):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    for file in filter(None, (_find(spec, name) for name in names)):
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is no dict)
                if key not in written and any(re.search(pattern, key) for pattern in patterns):
                    tensor = stored.get_tensor(key)
                    yield key, tensor.to(torch.float32) if tensor.is_floating_point() else tensor


def _find(spec: ModelSpec, name: str) -> str | None:
    """With the Hub out of reach, its cache answers."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(spec.source, name, revision=spec.revision, **quiet)
