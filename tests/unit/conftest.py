import tempfile
from pathlib import Path

import pytest

from rlcli.config.resolve import tokenizer_spec
from rlcli.data.prompts import load_prompts
from rlcli.data.tokenizer import load_tokenizer


@pytest.fixture
def project(project):
    """Rewards run in the test's own process, which saves a second per run. Tests of workers turn them on."""
    project.config_path.write_text(project.config_path.read_text() + "rewards: {workers: 0}\n")
    return project


@pytest.fixture
def load(project):
    """The prompts of the given datasets, and the held-out ones if there are any."""

    def load(*sources, context=256, **keys):
        config = project.config({"datasets": list(sources) or [{"path": "data.jsonl"}], **keys})
        sets = load_prompts(config, load_tokenizer(tokenizer_spec(config)), context, Path(tempfile.mkdtemp()))
        training, evaluation = ([prompts[i] for i in range(len(prompts))] if prompts else None for prompts in sets)
        return (training, evaluation) if evaluation else training

    return load
