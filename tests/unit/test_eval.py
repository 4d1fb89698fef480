"""`rlcli eval`."""

import json
import shutil
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from rlcli.cli import app
from rlcli.reporting.estimates import estimate, pass_at
from tests.support.batches import LORA
from tests.support.plain import load_plain
from tests.support.runs import read_jsonl
from tests.support.tiny import make_tokenizer
from tests.support.vllm import as_flags

HELD_OUT = {"val_set_size": 4}
SPY = """
def f(prompts, completions):
    if "-987.5" not in completions:  # That is one of the probes with which rewards are checked at the start.
        with open(__file__ + ".log", "a") as log:
            print(*prompts, sep="\\n", file=log)
    return [0] * len(prompts)
"""


def run(project, keys, *flags):
    return CliRunner().invoke(
        app, ["eval", str(project.config_path), *as_flags(keys), *map(str, flags)], catch_exceptions=False
    )


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_the_base_a_checkpoint_and_the_result_score_as_they_did_in_training(project, keys):
    project.train(HELD_OUT | keys | {"save_steps": 1, "eval_steps": 1, "learning_rate": 0.05})
    before, between, after = (row["rewards/low_ids/mean"] for row in project.read("eval"))
    assert len({before, between, after}) == 3
    stored = project.files()

    results = json.loads(run(project, HELD_OUT | keys, "--json").stdout)
    means = [results[role]["rewards"]["low_ids"]["mean"] for role in ("base", "model")]
    assert [*means, results["difference"]["low_ids"]["mean"]] == pytest.approx([before, after, after - before])
    results = json.loads(
        run(project, HELD_OUT, "--json", "--no-base", "--model", project.output / "checkpoint-1").stdout
    )
    assert results["model"]["rewards"]["low_ids"]["mean"] == pytest.approx(between)
    assert "base" not in results
    assert project.files() == stored


def test_it_has_sampling_settings_of_its_own_and_prints_a_table(project):
    record = "open(__file__ + '.json', 'w').write(json.dumps([prompts, completions]))"
    project.write("spy.py", f"import json\ndef letters(prompts, completions): {record}; return [0] * len(prompts)")
    flags = "--json", "--temperature", 0, "--samples", 3
    greedy = json.loads(run(project, HELD_OUT | {"trl.reward_funcs": "spy.letters"}, *flags).stdout)["base"]
    plain, tokenizer = load_plain(project.config().base_model), make_tokenizer()
    for prompt, completion in zip(*json.loads((project.folder / "spy.py.json").read_text()), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = plain.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :]
        assert completion == tokenizer.decode(expected, skip_special_tokens=True)
    assert (greedy["samples"], list(greedy["rewards"]["letters"]["pass_at"])) == (3, ["1", "2", "3"])
    printed = run(project, HELD_OUT).stdout
    for part in ("only the base model is scored", "| letters ", "pass@4", "4 prompts x 4 samples, with 95% intervals"):
        assert part in printed


def test_under_qlora_the_base_is_scored_in_four_bits_too(project):
    keys = HELD_OUT | LORA | {"adapter": "qlora", "learning_rate": 0, "max_steps": 1}
    project.train(keys)
    results = json.loads(run(project, keys, "--json").stdout)
    assert results["base"]["rewards"] == results["model"]["rewards"], "an adapter of zeros makes no difference"
    unquantised = json.loads(run(project, HELD_OUT, "--json").stdout)
    assert unquantised["base"]["rewards"] != results["base"]["rewards"]


def low_ids(results):
    return [results[role]["rewards"]["low_ids"]["mean"] for role in ("base", "model")]


def test_a_continued_adapter_is_compared_with_the_adapter_that_it_began_as(project):
    first = project.train(HELD_OUT | LORA | {"learning_rate": 0.05, "output_dir": str(project.folder / "first")})
    keys = HELD_OUT | {"adapter": "lora", "lora_model_dir": "first", "learning_rate": 0.05}
    project.train(keys)
    before, after = (row["rewards/low_ids/mean"] for row in project.read("eval"))
    assert before != read_jsonl(first / "eval.jsonl")[0]["rewards/low_ids/mean"]
    result = run(project, keys, "--json")
    assert low_ids(json.loads(result.stdout)) == pytest.approx([before, after])
    assert "warning" not in result.stderr
    assert "It had `lora_model_dir: first`" in run(project, HELD_OUT, "--no-base").stdout


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_a_branch_is_compared_with_the_checkpoint_that_it_began_from(project, keys):
    keys = keys | HELD_OUT | {"learning_rate": 0.05}
    first = project.train(keys | {"output_dir": str(project.folder / "first")})
    project.train(keys | {"resume_from_checkpoint": "first/checkpoint-2", "max_steps": 4})
    before, after = (read_jsonl(out / "eval.jsonl")[-1]["rewards/low_ids/mean"] for out in (first, project.output))
    assert low_ids(json.loads(run(project, keys, "--json").stdout)) == pytest.approx([before, after])
    shutil.rmtree(first)
    alone = run(project, keys, "--json")
    assert ("base" in json.loads(alone.stdout), "which is gone" in alone.stderr) == (False, True)


def test_the_runs_own_held_out_prompts_are_scored_whatever_has_become_of_the_data_and_the_seed(project):
    project.write("spy.py", SPY)
    keys = HELD_OUT | {"trl.reward_funcs": "spy.f", "max_steps": 2}
    project.train(keys)
    trained = {row["prompt"] for row in project.read("rollouts")}
    data = project.folder / "data.jsonl"
    held_out = {row["prompt"] for row in read_jsonl(data)} - trained
    data.write_text('{"prompt": "New", "answer": "0"}\n' + data.read_text())

    for flags in ([], ["--seed", 5], ["--model", project.output / "checkpoint-2", "--output-dir", project.folder]):
        project.write("spy.py.log", "")
        results = json.loads(run(project, keys, "--json", "--no-base", *flags).stdout)
        assert set((project.folder / "spy.py.log").read_text().splitlines()) == held_out
        assert not results["trained_on"]


def test_without_the_record_of_an_older_run_another_split_draws_a_warning(project):
    project.train(HELD_OUT | {"seed": 1, "max_steps": 1})
    (project.output / "rlcli-prompts.npz").unlink()
    assert "The run held out other rows" in run(project, HELD_OUT, "--no-base").stdout


def test_scores_on_a_copy_of_the_training_data_are_nowhere_called_held_out(project, capsys):
    shutil.copy(project.folder / "data.jsonl", project.folder / "test.jsonl")
    keys = {"test_datasets": [{"path": "test.jsonl"}], "max_steps": 1}
    project.train(keys)
    assert "| trained on " in capsys.readouterr().out
    assert "Held out" not in (project.output / "README.md").read_text()
    (project.folder / "data.jsonl").write_text('{"prompt": "New", "answer": "0"}\n')
    assert json.loads(run(project, keys, "--json", "--no-base").stdout)["trained_on"]


@pytest.mark.parametrize("start", ["lora_model_dir", "resume_from_checkpoint"])
def test_what_an_earlier_run_trained_on_is_not_held_out_by_the_run_that_goes_on_from_it(project, start):
    first = project.train(LORA | {"output_dir": str(project.folder / "first"), "max_steps": 1})
    project.train(LORA | HELD_OUT | {start: str(first / "checkpoint-1")})
    assert all(row["trained_on"] for row in project.read("eval"))


def test_mistakes_are_explained(project):
    assert "there is no evaluation data" in run(project, {}).stderr
    result = run(project, HELD_OUT, "--model", project.folder)
    assert (result.exit_code, "holds no model, adapter or checkpoint" in result.stderr) == (2, True)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k):
    scores = [[0, 0.5, 1, 0, 2], [0] * 5]
    assert pass_at(k, scores, 1) == pytest.approx(fmean(max(c) >= 1 for some in scores for c in combinations(some, k)))


def test_the_interval_is_near_the_textbooks():
    values = np.random.default_rng(0).normal(size=400)
    half = 1.96 * values.std(ddof=1) / 20
    assert estimate(values.tolist())["interval"] == pytest.approx(
        [values.mean() - half, values.mean() + half], abs=0.01
    )
