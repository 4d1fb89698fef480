"""Whole runs on a tiny model, through the Python API."""

import re
from collections import Counter

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.models.rows import Segment, build_row
from tests.support.batches import CPU, LORA, trained_weights
from tests.support.plain import gradient_of, load_plain, plain_logprobs, relative_error
from tests.support.runs import read_jsonl, saved_weights, write_jsonl
from tests.support.tiny import BOS, EOS, make_tokenizer

METRICS = {"step", "reward", "rewards/letters/mean", "rewards/low_ids/mean", "frac_reward_zero_std", "loss", "kl"}
METRICS |= {"entropy", "grad_norm", "learning_rate", "completions/mean_length", "completions/clipped_ratio"}
METRICS |= {"sampler/logprob_gap", "time/step"}
ROLLOUT_KEYS = {
    "dataset",
    "stop_reason",
    "step",
    "group",
    "prompt",
    "completion",
    "prompt_ids",
    "completion_ids",
    "finish_reason",
    "rewards",
}
ROLLOUT_KEYS |= {"advantage", "policy_version"}


def test_the_logs_describe_the_run(project, capsys):
    project.train({"max_steps": 3, "trl.beta": 0.1, "trl.reward_weights": [1, 3], "val_set_size": 2, "eval_steps": 2})
    metrics, rollouts = project.read("metrics"), project.read("rollouts")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert [row["step"] for row in project.read("eval")] == [0, 2, 3]
    assert all(isinstance(row[key], int | float) for row in metrics for key in METRICS)
    assert metrics[0]["kl"] == 0 < metrics[1]["kl"]
    assert max(row["sampler/logprob_gap"] for row in metrics) < 1e-5

    assert all(set(row) == ROLLOUT_KEYS and row["policy_version"] == row["step"] - 1 for row in rollouts)
    assert Counter((row["step"], row["group"]) for row in rollouts) == {(s, g): 4 for s in (1, 2, 3) for g in (0, 1)}
    totals = [row["rewards"]["letters"] + 3 * row["rewards"]["low_ids"] for row in rollouts[:8]]
    assert metrics[0]["reward"] == pytest.approx(sum(totals) / 8)
    assert rollouts[0]["completion"] == make_tokenizer().decode(rollouts[0]["completion_ids"], skip_special_tokens=True)

    printed = capsys.readouterr().out
    line = next(line for line in printed.splitlines() if line.startswith("step 1/3"))
    places = [
        line.index(part) for part in ("letters", "low_ids", "no signal", "grad norm", "KL", "loss", "tokens/s", "left")
    ]
    assert places == sorted(places)
    assert "\x1b" not in printed
    assert "warning" not in printed


def test_the_logged_rollouts_are_what_was_trained_on_when_pad_is_eos(project):
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    write_jsonl(project.folder / "data.jsonl", [{"prompt": turns}] * 2)
    keys = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "rollout.stop": list("abcd")}
    project.train(
        keys | {"trl.num_generations": 48, "trl.max_completion_length": 24, "trl.mask_truncated_completions": True}
    )

    rollouts = project.read("rollouts")
    ended = [row for row in rollouts if row["finish_reason"] == "stop"]
    assert len(ended) < len(rollouts)
    assert {row["completion_ids"][-1] == EOS for row in ended} == {True, False}
    assert (ended[0]["prompt_ids"].count(BOS), ended[0]["prompt_ids"].count(EOS)) == (1, 3)
    assert [row["completion_ids"] for row in rollouts[:48]] != [row["completion_ids"] for row in rollouts[48:]]

    plain, tokens = load_plain(project.config().base_model), sum(len(row["completion_ids"]) for row in ended)
    for row in ended:
        (row["advantage"] * plain_logprobs(plain, row["prompt_ids"], row["completion_ids"]).sum() / tokens).backward()
    change = trained_weights(load_plain(project.output)) - trained_weights(plain)
    assert relative_error(change, gradient_of(plain)) < 1e-4


@pytest.mark.parametrize("rl", ["grpo", "gdpo"])
def test_a_tiny_model_learns_both_rewards(project, rl):
    project.train(
        {"rl": rl, "max_steps": 30, "val_set_size": 2, "trl.num_generations": 8, "trl.reward_weights": [1, 8]}
    )
    before, after = project.read("eval")
    assert after["rewards/letters/mean"] > before["rewards/letters/mean"] + 2
    assert after["rewards/low_ids/mean"] > before["rewards/low_ids/mean"] + 0.3


@pytest.mark.parametrize("special_tokens", [{}, {"eos_token": "<end>"}], ids=["same tokens", "new token"])
@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_the_result_loads_with_the_stock_libraries(project, keys, special_tokens):
    with open_trainer(project.config(keys | {"special_tokens": special_tokens})) as trainer:
        trainer.run()
    prompt, completion = [5, 6], [7, 8, 257 + len(special_tokens)]
    trained = trainer.learner.policy(build_row([Segment(prompt, [completion])], CPU.device), 1.0).logprobs
    loaded = (AutoPeftModelForCausalLM if keys else AutoModelForCausalLM).from_pretrained(project.output)
    torch.testing.assert_close(plain_logprobs(loaded, prompt, completion), trained)
    assert AutoTokenizer.from_pretrained(project.output).eos_token == special_tokens.get("eos_token", "</s>")


def test_the_resolved_config_repeats_the_run_from_anywhere(project, tmp_path_factory, monkeypatch):
    project.train(LORA | {"lora_dropout": 0.1, "prompts_per_step": None, "micro_batch_size": 8})
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    again = rlcli.train(rlcli.load_config(project.output / "config.resolved.yaml", {"output_dir": "again"}))
    assert read_jsonl(again / "rollouts.jsonl") == project.read("rollouts")
    assert torch.equal(saved_weights(again), saved_weights(project.output))


def test_each_epoch_has_every_prompt_once_in_a_new_order(project):
    project.train({"max_steps": None, "num_epochs": 2})
    prompts = [row["prompt"] for row in project.read("rollouts")][::4]
    assert sorted(prompts[:8]) == sorted(prompts[8:]) == sorted(set(prompts))
    assert prompts[:8] != prompts[8:]


def test_the_schedule_counts_steps_not_updates(project):
    project.train({"max_steps": 4, "lr_scheduler": "linear", "warmup_steps": 2, "trl.num_iterations": 2})
    assert [row["learning_rate"] for row in project.read("metrics")] == pytest.approx([0, 0.005, 0.01, 0.005])


def test_a_loss_of_zero_with_signal_updates_the_weights_without_alarm(project, capsys):
    project.write("pattern.py", "def alternating(prompts): return [0, 1] * (len(prompts) // 2)")
    project.train({"trl.reward_funcs": ["pattern.alternating"], "trl.loss_type": "grpo", "max_steps": 1})
    [metrics] = project.read("metrics")
    assert metrics["loss"] == pytest.approx(0, abs=1e-6)
    assert not torch.equal(saved_weights(project.output), saved_weights(project.config().base_model))
    assert "warning" not in capsys.readouterr().out


def test_groups_that_each_score_the_same_get_a_warning(project, capsys):
    project.write("pattern.py", "def by_group(group_id): return group_id")
    project.train({"trl.reward_funcs": ["pattern.by_group"]})
    assert re.findall(r"warning: Step (\d+): no group has a signal", capsys.readouterr().out) == ["1"]
    assert [(row["frac_reward_zero_std"], row["grad_norm"]) for row in project.read("metrics")] == [(1, 0)] * 2


def test_masking_everything_suggests_a_higher_limit(project, capsys):
    project.train({"trl.max_completion_length": 2, "trl.mask_truncated_completions": True, "trl.top_k": 2})
    assert "Raise `trl.max_completion_length`" in capsys.readouterr().out
    assert [row["loss"] for row in project.read("metrics")] == [0, 0]


def test_gpu_settings_fall_back_with_one_note(project, capsys):
    project.train({"tf32": True, "flash_attention": True})
    [note] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note")]
    assert "`tf32`" in note
    assert "`flash_attention`" in note


def test_printed_text_stays_text(project, capsys):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "[/b]\x1b[2J"}] * 2)
    project.train({"trl.log_completions": True, "trl.num_completions_to_print": 3, "max_steps": 1})
    printed = capsys.readouterr().out
    assert printed.count(r"[/b]\x1b[2J") == 3
    assert "\x1b" not in printed


def test_logging_can_be_thinned_out(project, capsys):
    project.train(
        {"max_steps": 5, "log_rollouts_steps": 2, "logging_steps": 3, "val_set_size": 1, "eval_on_start": False}
    )
    assert {row["step"] for row in project.read("rollouts")} == {2, 4}
    assert (len(project.read("metrics")), len(project.read("eval"))) == (5, 1)
    assert [line[5] for line in capsys.readouterr().out.splitlines() if line.startswith("step")] == ["1", "3", "5"]


def test_an_earlier_run_is_replaced_only_when_told_and_only_by_one_that_starts(project):
    project.train(LORA)
    project.write("out/notes.txt", "mine")
    earlier = project.files()
    with pytest.raises(rlcli.UserError, match="holds an earlier run"):
        project.train()
    with pytest.raises(rlcli.UserError, match="no layer"):
        project.train({"overwrite_output_dir": True, "adapter": "lora", "lora_target_modules": ["nothing"]})
    assert project.files() == earlier

    project.train({"overwrite_output_dir": True, "max_steps": 1})
    assert len(project.read("metrics")) == 1
    assert not list(project.output.glob("adapter*"))
    assert (project.output / "notes.txt").read_text() == "mine"


def test_files_of_the_users_own_with_our_names_are_not_replaced(project):
    project.write("out/eval.jsonl", '{"prompt": "mine"}')
    with pytest.raises(rlcli.UserError, match=r"a run would replace .*eval.jsonl"):
        project.train()
    with pytest.raises(rlcli.UserError, match=r"holds `test_datasets\[0\].path`"):
        project.train({"test_datasets": [{"path": "out/eval.jsonl"}], "overwrite_output_dir": True})
    assert project.read("eval") == [{"prompt": "mine"}]


def test_a_folder_in_use_or_holding_the_base_model_is_refused(project):
    with open_trainer(project.config()), pytest.raises(rlcli.UserError, match="another run is writing"):
        project.train({"overwrite_output_dir": True})
    with pytest.raises(rlcli.UserError, match="holds `base_model`"):
        project.train({"output_dir": project.config().base_model, "overwrite_output_dir": True})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trl.reward_funcs": ["needy.score"]}, r"needs the argument `solution`.*only \['answer'\]"),
        ({"lr_scheduler_kwargs": {"cycles": 2}}, "`lr_scheduler_kwargs` do not fit `cosine`"),
        ({"output_dir": "/proc/out"}, "`output_dir`: cannot write"),
        ({"base_model": "./no/such/folder"}, "`base_model`: cannot load"),
    ],
)
def test_cheap_mistakes_surface_before_weights_load(project, keys, message, monkeypatch):
    project.write("needy.py", "def score(completions, solution): ...")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(rlcli.UserError, match=message):
        project.train(keys)


def test_the_summary_shows_a_reward_whatever_its_name(project, capsys):
    project.write("constant.py", "def score(prompts): return [0.125] * len(prompts)")
    rewards = [{"path": "constant.score", "name": name} for name in ("length", "tokens", "total reward")]
    project.train({"trl.reward_funcs": rewards, "val_set_size": 1, "max_steps": 1})
    assert capsys.readouterr().out.count("| 0.125  | 0.125 |") == 3
