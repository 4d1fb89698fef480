"""Today's models in their published classes: the update is right, and the result loads, merges and trains on."""

import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from rlcli.commands.merge import merge_adapter
from rlcli.commands.train import open_trainer
from rlcli.models.rows import Segment, build_row
from tests.support.batches import LORA, perturb
from tests.support.plain import flat, relative_error
from tests.support.published import MODELS, MULTIMODAL
from tests.support.replay import PLAIN_STEP, Replay, load_published, weights_of, write_data
from tests.support.runs import ROOT

TOWERS = re.compile(r"vis(ual|ion)|multi_modal_projector|connector")


def stored_names(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        return set(file.keys())


def trainers_logprobs(trainer, rollouts):
    """Also shows that the trainer computes the same after its own step."""
    policy, values = trainer.learner.policy, []
    tasks = {str(task.prompt): task for task in map(trainer.stream.tasks.__getitem__, range(3))}
    for rollout in rollouts:
        segment = Segment(rollout["prompt_ids"], [rollout["completion_ids"]], tasks[str(rollout["prompt"])].images)
        values.append(policy.logprobs(build_row([segment], policy.hardware.device), 1.0))
    return torch.cat(values)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("name", MODELS)
def test_the_update_equals_a_plain_replay_and_the_result_loads_merges_and_trains_on(
    name, tuning, project, published_model
):
    base, start = published_model(name), None
    write_data(project, name)
    keys = PLAIN_STEP | {"base_model": base} | (LORA if tuning == "lora" else {})
    with open_trainer(project.config(keys)) as trainer:
        assert trainer.learner.policy.shares_prompts
        if tuning == "lora":
            perturb(trainer.learner.policy)
            trainer.exporter.save_adapter(start := project.folder / "start")
        trainer.run()
        rollouts = project.read("rollouts")
        expected_logprobs = trainers_logprobs(trainer, rollouts[::3])

    replay, plain, result = (
        Replay(base, project.folder),
        load_published(base, start),
        load_published(base, project.output),
    )
    before, after = weights_of(plain), weights_of(result)
    expected = replay.step(plain, rollouts)
    frozen = [weight for weight in before if TOWERS.search(weight)]
    assert bool(frozen) == (name in MULTIMODAL and tuning == "full")
    assert all(torch.equal(before[weight], after[weight]) for weight in frozen)
    trained = [weight for weight in before if weight not in frozen]
    assert relative_error(flat(after[w] - before[w] for w in trained), flat(expected[w] for w in trained)) < 2e-4
    if name != "phi3":  # A rollout that passes its switch was begun with the other positions.
        assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-4

    whole, going_on = project.output, {"base_model": str(project.output)}
    if tuning == "lora":
        whole, going_on = merge_adapter(project.config(keys), project.output), {"lora_model_dir": str(project.output)}
    assert stored_names(whole) == stored_names(base)
    assert {file.name for file in Path(base).iterdir()} <= {file.name for file in whole.iterdir()}
    with open_trainer(project.config(keys | going_on | {"output_dir": str(project.folder / "next")})) as trainer:
        torch.testing.assert_close(trainers_logprobs(trainer, rollouts[::3]), expected_logprobs, atol=1e-3, rtol=0)
    for model in (result, load_published(base, whole)):
        logprobs = torch.cat([replay.logprobs(model, rollout) for rollout in rollouts[::3]])
        torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_docs_say_what_each_model_can_do(name, project, published_model):
    """tests/e2e/test_layouts.py splits the rows of all that may, and test_vllm_models.py serves all."""
    keys = {"base_model": published_model(name), "trl.max_completion_length": 3}
    lengths = []
    with open_trainer(project.config(keys)) as trainer:
        trainer.learner.policy.register_forward_pre_hook(lambda _, inputs: lengths.append(len(inputs[0].ids)))
        trainer.train_step()
    rollouts = project.read("rollouts")
    alone = sum(len(rollout["prompt_ids"]) + len(rollout["completion_ids"]) - 1 for rollout in rollouts)
    splits_rows = project.validate(keys | {"context_parallel_size": 2, "output_dir": str(project.folder / "next")})[
        "valid"
    ]
    assert splits_rows == MODELS[name].splits_rows

    facts = [name in MULTIMODAL, len(lengths) == 1, sum(lengths) < alone / 2, splits_rows]
    cells = [MODELS[name].title, f"`{MODELS[name].model_class}`", *("Yes" if fact else "No" for fact in facts)]
    assert f"| {' | '.join(cells)} |" in (ROOT / "docs/models.md").read_text().splitlines()
