"""Runs on images. test_published_models.py holds each model's update to a plain replay."""

import json

import datasets
import pytest
import torch
from transformers import AutoProcessor

from rlcli import UserError
from rlcli.commands.train import open_trainer
from rlcli.models import probe
from rlcli.models.vision import Vision
from tests.support.batches import LORA, perturb
from tests.support.plain import flat, relative_error
from tests.support.replay import PLAIN_STEP, Replay, load_published, weights_of, write_pictures
from tests.support.runs import saved_weights

TOWER_TOO = {"freeze_mm_modules": False}


@pytest.fixture
def keys(project, published_model):
    write_pictures(project.folder)
    return {"base_model": published_model("qwen3_vl"), "prompts_per_step": 3, "lr_scheduler": "constant"}


def assert_equals_replay(project, base, keys):
    start = None
    with open_trainer(project.config(PLAIN_STEP | keys | {"base_model": base})) as trainer:
        if "adapter" in keys:
            perturb(trainer.learner.policy)
            trainer.exporter.save_adapter(start := project.folder / "start")
        trainer.run()
    plain, after = load_published(base, start), weights_of(load_published(base, project.output))
    before, expected = weights_of(plain), Replay(base, project.folder).step(plain, project.read("rollouts"))
    for is_tower in (True, False):
        names = [name for name in before if ("vis" in name) == is_tower]
        change = flat(after[name] - before[name] for name in names)
        assert relative_error(change, flat(expected[name] for name in names)) < 1e-3
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("name", "more"), [("qwen3_vl", {"pack_length": 1}), ("gemma3", {"pad_to_multiple_of": 50}), ("gemma4", LORA)]
)
def test_a_tower_that_the_user_unfreezes_gets_the_update_of_a_plain_replay(project, published_model, keys, name, more):
    assert_equals_replay(project, published_model(name), TOWER_TOO | more)


def test_a_model_that_cannot_be_packed_still_trains_on_images(project, published_model, keys, monkeypatch):
    monkeypatch.setattr(probe, "can_follow_rows", lambda *_: False)
    assert_equals_replay(project, published_model("qwen3_5"), TOWER_TOO)


def test_a_model_that_reads_images_in_another_way_is_refused(project, keys, monkeypatch):
    monkeypatch.setattr("rlcli.models.vision._place_image", lambda positions, offsets: None)
    with pytest.raises(UserError, match="cannot be trained on images: it reads them in a way"):
        project.train(keys)


def test_a_frozen_tower_encodes_each_image_once_for_sampling_the_reference_and_the_update(project, keys, monkeypatch):
    encoded, run_tower = [], Vision._run_tower
    monkeypatch.setattr(Vision, "_run_tower", lambda self, image: encoded.append(image.path) or run_tower(self, image))
    project.train(keys | {"trl.beta": 0.1, "pack_length": 1})
    assert sorted(filter(None, encoded)) == ["small.png", "tall.png", "wide.png"]


def test_the_model_never_writes_a_placeholder(project, keys):
    with open_trainer(project.config(keys | {"max_steps": 1})) as trainer:
        head = trainer.learner.policy.head.layer
        head.bias = torch.nn.Parameter(torch.zeros(272).index_fill(0, torch.tensor([260, 261]), 8.0), False)
        trainer.train_step()
    assert {260, 261}.isdisjoint(token for row in project.read("rollouts") for token in row["completion_ids"])


@pytest.mark.parametrize("more", [LORA | {"rollout.async_steps": 1}, TOWER_TOO | {"bf16": True}], ids=["ahead", "bf16"])
def test_a_resumed_run_ends_with_the_same_bits(project, keys, more):
    keys |= more | {"max_steps": 3, "save_steps": 1, "trl.beta": 0.1}
    straight = project.train(keys | {"output_dir": str(project.folder / "straight")})
    project.train(keys | {"resume_from_checkpoint": str(straight / "checkpoint-1")})
    assert torch.equal(saved_weights(project.output), saved_weights(straight))


def test_every_command_works_and_logs_hold_references_to_images(project, keys):
    rows = [{"prompt": "Look", "image": str(project.folder / name)} for name in ("wide.png", "tall.png", "small.png")]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).save_to_disk(project.folder / "saved")
    project.write(
        "sees.py",
        "def wide(completion_ids, image): return [i.width * c[0] / 1e4 for c, i in zip(completion_ids, image)]",
    )
    keys |= LORA | {"datasets": [{"path": "saved"}], "val_set_size": 1, "prompts_per_step": 2, "max_steps": 1}
    keys |= {"trl.reward_funcs": ["sees.wide"], "processor_kwargs": {"min_pixels": 64, "max_pixels": 256}}
    report = project.validate(keys, audit=True)
    assert report["errors"] == ""
    assert "<|vision_start|><|image_pad|><|vision_end|>Look" in report["example"]["rendered_prompt"]
    assert project.pilot(keys, "--json")["rewards"]["wide"]["frac_groups_varying"] == 1

    project.train(keys)
    [first, *_] = project.read("rollouts")
    assert first["prompt"][0]["content"] == [{"type": "image"}, {"type": "text", "text": "Look"}]
    assert (project.output / f"thumbnails/{first['images'][0]['sha256']}.webp").exists()
    assert len(json.dumps(first)) < 1000
    assert (project.output / "report.html").read_text().count('"data:image/webp;base64,UklGR') == 2
    assert AutoProcessor.from_pretrained(project.output).image_processor.size["longest_edge"] == 256
    assert project._invoke("eval", keys).exit_code == 0

    project.write("text.txt", "Say a\nSay b\n")
    project.train({"overwrite_output_dir": True, "datasets": [{"path": "text.txt", "prompt_field": "text"}]})
    assert not (project.output / "thumbnails").exists()


def test_keys_for_images_get_a_note_in_a_run_without_any(project):
    assert "No effect without images in the data: image_size." in project.validate({"image_size": 64})["notes"]
