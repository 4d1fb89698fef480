"""A run with a warm start and a teacher, and each of its updates done again in plain transformers and peft."""

import torch

from tests.support.plain import flat, plain_logprobs, relative_error
from tests.support.replay import load_published, weights_of
from tests.support.runs import read_jsonl, write_jsonl

PLAIN = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "lr_scheduler": "constant", "max_steps": 1}
WARM_RATE = 0.25
ONE_WARM_STEP = {"response_field": "answer", "max_steps": 1, "examples_per_step": 5, "learning_rate": WARM_RATE}


def write_rows(project, count=8):
    rows = [
        {"prompt": f"Say {n}" + "!" * n, "answer": f" it is {n}" * (1 + n % 3), "hint": f"Psst, {n}."}
        for n in range(count)
    ]
    write_jsonl(project.folder / "data.jsonl", rows)
    return rows


def sampled(values, rollout):
    return values[list(map(bool, rollout.get("loss_mask") or [1] * len(values)))]


def assert_moved_by_its_gradient(model, rate, base, result, tolerance=1e-4):
    before, after = weights_of(model), weights_of(load_published(base, result))
    gradient = flat(weight.grad for weight in model.parameters() if weight.requires_grad)
    assert relative_error(flat(after.values()) - flat(before.values()), -rate * gradient) < tolerance


def assert_warm_step_is_a_plain_one(base, output, tolerance=1e-4):
    """The mean over the step's response tokens of -logp."""
    folder = output / "warm-start"
    model, examples = load_published(base), read_jsonl(folder / "rollouts.jsonl")
    if (folder / "adapter_config.json").exists():  # The first step leaves A as it was, since B was 0.
        model = load_published(base, folder)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
    sequences = [sequence for row in examples for sequence in row.get("sequences") or [row]]
    logprobs = [sampled(plain_logprobs(model, one["prompt_ids"], one["completion_ids"]), one) for one in sequences]
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    assert_moved_by_its_gradient(model, WARM_RATE, base, folder, tolerance)
    assert abs(read_jsonl(folder / "metrics.jsonl")[0]["loss"] - loss.item()) < tolerance


def assert_distillation_is_a_plain_one(
    base, start, output, teacher, weight=1.0, temperature=1.0, prompt_of=None, tolerance=1e-4
):
    """`start` is the result that RL began from, if it is not the base. `prompt_of` gives the teacher's own prompt."""
    model, rollouts = load_published(base, start), read_jsonl(output / "rollouts.jsonl")
    objective, gaps = [], []
    for row in rollouts:
        ours = sampled(plain_logprobs(model, row["prompt_ids"], row["completion_ids"], temperature), row)
        prompt = prompt_of(row) if prompt_of else row["prompt_ids"]
        theirs = sampled(plain_logprobs(teacher, prompt, row["completion_ids"], temperature), row)
        gaps.append((theirs - ours).detach())
        objective.append((row["advantage"] + weight * gaps[-1]) * ours)
    (-torch.cat(objective).mean()).backward()
    assert_moved_by_its_gradient(model, PLAIN["learning_rate"], base, output, tolerance)
    assert abs(read_jsonl(output / "metrics.jsonl")[0]["teacher/kl"] + torch.cat(gaps).mean().item()) < tolerance


def check_both_stages_in_bfloat16(project, tiny_model, tuning):
    """Against the replay in float32, within the limit that docs/models.md gives for a dense model."""
    write_rows(project)
    shape = {"hidden_size": 64, "intermediate_size": 64, "dtype": "bfloat16"}
    base, teacher = tiny_model(**shape, initializer_range=0.05), tiny_model("qwen3", **shape, initializer_range=0.1)
    keys = {"base_model": base, "bf16": True, "warm_start": ONE_WARM_STEP, "teacher": {"model": teacher}}
    project.train(PLAIN | tuning | keys | {"val_set_size": 2, "trl.reward_funcs": None})
    start = project.output / "warm-start"
    assert_warm_step_is_a_plain_one(base, project.output, tolerance=0.06)
    assert_distillation_is_a_plain_one(base, start, project.output, load_published(teacher), tolerance=0.06)
