import pytest

from rlcli.config.resolve import data_spec, tokenizer_spec
from rlcli.data.renderer import Renderer, load_tokenizer
from rlcli.data.tasks import load_tasks


@pytest.fixture
def project(project):
    """Rewards run in the test's own process, which saves a second per run. Tests of workers turn them on."""
    project.config_path.write_text(project.config_path.read_text() + "rewards: {workers: 0}\n")
    return project


@pytest.fixture
def load_sets(project):
    """The training and evaluation TaskSets of the given datasets."""

    def load_sets(*sources, context=256, run_prompts=None, **keys):
        config = project.config({"datasets": list(sources) or [{"path": "data.jsonl"}], **keys})
        renderer = Renderer(load_tokenizer(tokenizer_spec(config)), config.trl.chat_template_kwargs)
        return load_tasks(data_spec(config), renderer, context, run_prompts)

    return load_sets


@pytest.fixture
def load(load_sets):
    """The tasks of the given datasets as a list, and the held-out ones if there are any."""

    def load(*sources, **keys):
        training, evaluation = load_sets(*sources, **keys)
        if evaluation:
            return list(training), list(evaluation)
        return list(training)

    return load
