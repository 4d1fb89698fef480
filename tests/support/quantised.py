"""Checkpoints that are stored in few bits, made from ordinary ones."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def copy_with(source, folder, **settings):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def in_nf4(source, folder):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(source, quantization_config=four_bits).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def in_mxfp4(source, folder):
    """The experts get random codes: two numbers in a byte, and an exponent for each 32."""
    weights = load_file(Path(source, "model.safetensors"))
    for name in [name for name, weight in weights.items() if name.endswith("_proj") and weight.dim() == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    return _save(source, folder, weights, quant_method="mxfp4")


def in_fp8(source, folder):
    weights = load_file(Path(source, "model.safetensors"))
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.25)
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
    return _save(source, folder, weights, quant_method="fp8", weight_block_size=[32, 32], activation_scheme="dynamic")


def _save(source, folder, weights, **settings):
    copy_with(source, folder, quantization_config=settings)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
