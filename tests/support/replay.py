"""A run's step done again in plain transformers and peft: one rollout at a time, through the model's processor."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import PeftModel
from PIL import Image

from tests.support.published import MULTIMODAL
from tests.support.runs import write_jsonl

PLAIN_STEP = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler": "constant"}
PLAIN_STEP |= {"max_steps": 1, "prompts_per_step": 3, "trl.num_generations": 3, "gradient_checkpointing": True}
SIZES = {"wide.png": (32, 16), "tall.png": (16, 24), "small.png": (16, 16)}
# Two images of different sizes in one prompt, one image, and none.
ROWS = [
    {"prompt": [{"role": "user", "content": "Same?"}], "images": ["wide.png", "tall.png"]},
    {"prompt": [{"role": "user", "content": "What is it?"}], "images": ["small.png"]},
    {"prompt": [{"role": "user", "content": "Say a"}], "images": []},
]


def write_pictures(folder, rows=ROWS):
    generator = np.random.default_rng(0)
    for name, (width, height) in SIZES.items():
        Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8)).save(folder / name)
    write_jsonl(folder / "data.jsonl", rows)


def write_data(project, name):
    if name in MULTIMODAL:
        write_pictures(project.folder)
    else:  # Phi's positions switch at 32 tokens. These rollouts end below that, pass it, and begin above it.
        write_jsonl(project.folder / "data.jsonl", [{"prompt": "Say" + "!" * count} for count in (4, 24, 50)])


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def load_published(base, result=None):
    """A result on its published class, as a user would load it. No weight may be missing or left over."""
    is_adapter = result and Path(result, "adapter_config.json").exists()
    folder = base if is_adapter or not result else result
    [name] = json.loads(Path(base, "config.json").read_text())["architectures"]
    assert json.loads(Path(folder, "config.json").read_text())["architectures"] == [name]
    options = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
    model, report = getattr(transformers, name).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return PeftModel.from_pretrained(model, result, is_trainable=True).eval() if is_adapter else model.eval()


class Replay:
    def __init__(self, base, data_folder):
        self._base, self._data_folder = base, data_folder
        self._processor = None

    def logprobs(self, model, rollout):
        prompt, completion = rollout["prompt_ids"], rollout["completion_ids"]
        inputs = {"input_ids": torch.tensor([prompt])}
        if rollout.get("images"):
            inputs = self._processed(rollout)
            assert inputs["input_ids"].tolist() == [prompt]
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            more = {"input_ids": completion, "attention_mask": [1] * len(completion)}.get(name, [0] * len(completion))
            inputs[name] = torch.cat([inputs[name], torch.tensor([more])], dim=1)
        logits = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(completion)), completion]

    def step(self, model, rollouts):
        """The change of each weight under SGD at rate 1, with the default loss."""
        tokens = sum(len(rollout["completion_ids"]) for rollout in rollouts)
        for rollout in rollouts:
            (rollout["advantage"] * self.logprobs(model, rollout).sum() / tokens).backward()
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        return {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad for name, weight in trained.items()
        }

    def _processed(self, rollout):
        self._processor = self._processor or transformers.AutoProcessor.from_pretrained(self._base)
        text = self._processor.apply_chat_template(rollout["prompt"], add_generation_prompt=True)
        pictures = [Image.open(self._data_folder / image["path"]) for image in rollout["images"]]
        inputs = self._processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        return dict(inputs.to(torch.float32))
