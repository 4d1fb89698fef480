"""Every example is validated in full, with a tiny model in place of the large one and local rows for Hub data."""

import shutil

import pytest

from configs.examples.calculator import calculate
from configs.examples.stock.search import search
from rlcli import load_config
from rlcli.config.notes import config_notes
from tests.support.runs import ROOT, Project
from tests.support.word_problems import write_word_problems

EXAMPLES = sorted((ROOT / "configs/examples").glob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_valid_without_warnings(path, tmp_path, tiny_model, published_model):
    config = load_config(path)
    assert [note for note in config_notes(config, processes=2) if "No effect" in note] == []

    project = Project(tmp_path, tiny_model(max_position_embeddings=2**16))
    project.config_path = shutil.copytree(path.parent, tmp_path / "examples") / path.name
    write_word_problems(project.config_path.with_name("openai") / "gsm8k")
    keys = {"base_model": tiny_model(max_position_embeddings=2**16), "output_dir": str(project.output)}
    if config.processor_kwargs:
        keys["base_model"] = published_model("idefics3")
    if config.teacher:
        keys["teacher.model"] = keys["base_model"]
    if config.warm_start:  # The tiny model has a token for each byte.
        keys["trl.max_completion_length"] = 128
    report = project.validate(keys | {"trl.use_vllm": False}, "--strict", audit=True)
    assert (report["errors"], report["warnings"]) == ("", [])
    assert all(len(reward["probe_scores"]) > 1 for reward in report["rewards"])


def test_the_examples_tools_work():
    assert calculate("-(12 + 5) * 3 / 2") == -25.5
    with pytest.raises(ValueError, match="only numbers"):
        calculate("print(1)")
    assert search("Where are the oak dowels?")[0] == "The oak dowels are kept on shelf E6."
