"""`rlcli validate`, and the same checks at the start of `train`."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from rlcli.commands.train import open_trainer
from rlcli.models.hardware import Hardware
from rlcli.models.policy import Policy
from rlcli.rewards import probes, trial
from tests.support.batches import LORA, make_policy
from tests.support.runs import saved_weights, write_jsonl
from tests.support.tiny import TEMPLATE

CHATS = {"datasets.0.system_prompt": "Be brief.", "trl.max_completion_length": 100}


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))


def probe(project, source, keys=None):
    project.write("judge.py", source)
    return project.validate({"trl.reward_funcs": ["judge.f"]} | CHATS | (keys or {}))


def test_a_valid_run_is_described_and_nothing_is_loaded_or_written(project, no_weights):
    keys = {
        "val_set_size": 2,
        "prompts_per_step": "null",
        "micro_batch_size": 8,
        "max_steps": "null",
        "sequence_len": 99,
    }
    report = project.validate(keys | {"context_parallel_size": 2, "shuffle_merged_datasets": False})
    assert (report["valid"], report["warnings"]) == (True, [])
    assert re.fullmatch(r"<s>Say \d!*", report["example"]["rendered_prompt"])
    assert report["example"]["reward_arguments"]["completions"] == ["The answ"]
    assert (report["prompts"]["training"]["rows"], report["prompts"]["evaluation"]["rows"]) == (6, 2)
    assert report["prompt_limit"] == {"tokens": 99, "reason": "`sequence_len`"}
    assert [report["plan"][key] for key in ("processes", "prompts_per_step", "steps")] == [2, 2, 3]
    assert [(c["processes"], c["prompts_per_step"]) for c in report["process_counts"]] == [
        (2, 2),
        (4, 4),
        (8, 8),
        (16, 16),
    ]
    assert not project.output.exists()


def test_the_printed_form_shows_the_prompt_the_arguments_and_the_plan(project):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "[/b]\x1b[2J", "answer": "007"}] * 2)
    printed = CliRunner().invoke(app, ["validate", str(project.config_path)], catch_exceptions=False).stdout
    for part in (r"| <s>[/b]\x1b[2J", "answer = ['007', ...]", "2 steps of 2 prompts x 4", "memory per", "is valid"):
        assert part in printed


def test_all_problems_are_listed_at_once_with_their_lines(project, no_weights):
    project.write("judge.py", "def f(completions, solution): ...")
    text = (
        project.config_path.read_text()
        .replace("rewards.letters", "judge.f")
        .replace("rewards.low_ids", "rewards.lowids")
    )
    text = text.replace(str(project.output), "/proc/out") + "adapter: lora\nlora_target_modules: [qproj]\n"
    project.config_path.write_text(
        text + "weight_decay: lots\nchat_template_jinja: '{{ 1 }}'\nchat_template: jinja\nwarmup_step: 3\n"
    )
    lines = project.config_path.read_text().splitlines()
    problems = project.validate()["problems"]
    assert {problem["file"] for problem in problems} == {str(project.config_path)}
    blamed = [lines[problem["line"] - 1].strip(" -").partition(":")[0] for problem in problems]
    assert sorted(blamed) == sorted(
        ["weight_decay", "warmup_step", "output_dir", "lora_target_modules", "judge.f", "rewards.lowids"]
    )

    project.config_path.write_text(text)
    with pytest.raises(rlcli.UserError) as raised:
        project.train()
    assert len(raised.value.args) == 4


def test_a_bad_model_does_not_hide_bad_data_or_rewards(project):
    keys = {"base_model": "./no/such/folder", "datasets.0.path": "absent.csv", "trl.reward_funcs": ["absent.f", "what"]}
    assert len(project.validate(keys)["problems"]) == 4


def test_what_only_this_machine_lacks_is_a_warning(project):
    project.write("out/metrics.jsonl", "")
    report = project.validate({"trl.use_vllm": True, "vllm.executable": "no-such-vllm"})
    assert report["valid"]
    assert [("earlier run" in text, "not a program" in text) for text in report["warnings"]] == [(1, 0), (0, 1)]


def test_the_schema_check_runs_no_user_code_and_accepts_any_workable_process_count(project):
    project.write("rewards.py", "raise SystemExit")
    keys = {"context_parallel_size": 3, "datasets.0.path": "absent.csv"}
    assert project.validate(keys, "--schema-only")["valid"]
    assert "Use --num-processes 3, 6" in project.validate(keys, "--schema-only", "--num-processes", 4)["errors"]


def test_a_reward_written_for_strings_gets_strings(project, capsys):
    source = "def f(completions): return [len(c.lower()) for c in completions]"
    report = probe(project, source)
    assert (report["valid"], report["warnings"], report["rewards"][0]["gets_strings"]) == (True, [], True)
    project.train({"trl.reward_funcs": ["judge.f"], "datasets.0.system_prompt": "Be brief."})
    assert "`f` fails on lists of messages, so it gets completions as strings" in capsys.readouterr().out
    assert all(row["rewards"]["f"] == len(row["completion"].lower()) for row in project.read("rollouts"))


def test_a_reward_that_measures_the_list_in_place_of_the_text_gets_a_warning_with_the_fix(project):
    [warning] = probe(project, "def f(completions): return [len(c) > 10 for c in completions]")["warnings"]
    assert re.search(r'varies on strings.*`completion\[0\]\["content"\]`', warning)


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ({}, False),
        ({"chat_template_jinja": TEMPLATE + "<think>\n\n"}, True),
        ({"special_tokens.additional_special_tokens": ["<think>", "</think>"]}, True),
        ({"tokens": ["<think>", "</think>"]}, False),
    ],
    ids=["plain tags", "template writes it", "special tokens", "ordinary tokens"],
)
def test_a_reward_that_needs_a_tag_which_it_can_never_get_is_flagged(project, keys, warns):
    report = probe(project, "from trl.rewards import think_format_reward as f", keys)
    assert ["gave 0 for every probe completion" in text for text in report["warnings"]] == [True] * warns
    assert report["example"]["rendered_prompt"].endswith("<think>\n") == ("chat_template_jinja" in keys)


def test_a_reward_that_never_varies_in_the_run_is_reported_once(project, capsys):
    project.write("judge.py", "def f(completions): return ['The answ' in c for c in completions]")
    project.train({"trl.reward_funcs": ["judge.f", "rewards.letters"], "prompts_per_step": 16, "max_steps": 4})
    assert re.findall("warning: (.{60})", capsys.readouterr().out) == [
        "Step 2: the reward `f` has not varied within any of 32 group"
    ]


def test_a_reward_that_fails_on_some_text_is_shown_that_text(project):
    source = "def f(completions): return [ord(c[0]['content'][0]) for c in completions]"
    assert re.search(r"(?s)fails on the completion '' for data.jsonl:1.*IndexError", probe(project, source)["errors"])
    skipping = probe(project, source, {"rewards.on_error": "skip"})
    assert (skipping["valid"], len(skipping["warnings"])) == (True, 1)


def test_a_reward_that_always_fails_is_refused_even_when_errors_are_skipped(project):
    report = probe(project, "def f(completions): raise OSError('down')", {"rewards.on_error": "skip"})
    assert "OSError: down" in report["errors"]


@pytest.mark.parametrize(("timeout", "is_valid"), [(0.2, False), (600, True)])
def test_a_reward_that_hangs_does_not_hang_the_check(project, monkeypatch, timeout, is_valid):
    for module in (probes, trial):
        monkeypatch.setattr(module, "PROBE_SECONDS", 0.2)
    report = probe(project, "def f():\n    while True: pass", {"rewards.workers": 1, "rewards.timeout": timeout})
    assert report["valid"] == is_valid
    assert "did not finish within 0.2 s" in report["errors"] + "".join(report["warnings"])


def test_blanks_in_a_column_that_a_reward_needs_are_counted(project):
    project.write("rows.csv", "prompt,answer,hint\na,1,\nb,2,\nc,,\n")
    report = probe(project, "def f(answer): return list(range(len(answer)))", {"datasets.0.path": "rows.csv"})
    [warning] = report["warnings"]
    assert "`answer`, which the reward `f` needs, is empty in 1 of 3 rows. The first is rows.csv:4" in warning


def test_a_dataset_that_lacks_a_column_or_needs_another_form_is_not_hidden_by_the_others(project):
    write_jsonl(project.folder / "chats.jsonl", [{"prompt": [{"role": "user", "content": "Hi"}], "solution": "1"}])
    project.write("judge.py", "def f(completions, answer): return [len(c) > 3 for c in completions]")
    keys = {"trl.reward_funcs": ["judge.f"], "datasets": [{"path": "data.jsonl"}, {"path": "chats.jsonl"}]}
    constant, absent = project.validate(keys)["warnings"]
    assert "varies on strings" in constant
    assert "`answer`, which the reward `f` needs, is not in `chats.jsonl`" in absent


def test_evaluating_on_training_rows_draws_a_warning(project):
    [warning] = project.validate({"test_datasets": [{"path": "data.jsonl", "split": "test[:3]"}]})["warnings"]
    assert "3 of 3 evaluation rows are trained on too" in warning


def test_a_secret_is_left_out_of_the_resolved_config_which_then_asks_for_it(project):
    project.write("judge.py", "def f(completions, **options): return list(map(len, completions))")
    options = {"judge_key": "sk-0123456789abcdef", "end_token": "</answer>", "answer_key": "solution"}
    project.train({"trl.reward_funcs": [{"path": "judge.f", "kwargs": options}]})
    assert not any(b"sk-0123" in content for content in project.files().values())
    project.config_path = project.output / "config.resolved.yaml"
    assert project.config().trl.reward_funcs[0].kwargs == options | {"judge_key": "<hidden>"}
    assert "`trl.reward_funcs[0].kwargs.judge_key` is a secret that was left out" in project.validate()["errors"]


def test_a_built_in_reward_names_the_column_that_it_lacks(project):
    rewards = [{"path": "rlcli.rewards.exact_match", "kwargs": {"column": "answers"}}]
    assert "no column `answers`. Did you mean `answer`?" in project.validate({"trl.reward_funcs": rewards})["errors"]


def test_what_user_code_prints_stays_out_of_the_json(project):
    project.write("shape.py", "print('loading')\ndef make(cfg): return lambda row: {'x': float('nan')}")
    report = probe(project, "def f(x): return [print('hi') for _ in x]", {"datasets.0.type": "shape.make"})
    assert report["example"]["reward_arguments"]["x"] == [None]


@pytest.mark.parametrize("keys", [{}, LORA])
def test_the_memory_estimate_counts_the_real_parameters(project, keys):
    policy, plan = make_policy(project.config(keys)), project.validate(keys | {"trl.beta": 0.1})["plan"]
    trained = sum(parameter.nbytes for parameter in policy.trained_parameters().values())
    assert plan["memory_bytes"]["weights"] == sum(parameter.nbytes for parameter in policy.parameters())
    assert [plan["memory_bytes"][part] / trained for part in ("gradients", "optimiser", "reference")] == [1, 2, 1]


@pytest.fixture
def small_device(monkeypatch):
    """Memory runs out in a row of more than 200 tokens."""

    def forward(self, row, *arguments, real=Policy.forward):
        if len(row.ids) > 200:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(self, row, *arguments)

    monkeypatch.setattr(Policy, "forward", forward)
    monkeypatch.setattr(Hardware, "memory_bytes", 10**5)


def test_the_worst_row_is_tried_before_the_first_step(project, small_device):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "a"}] * 99 + [{"prompt": "a" * 180}])
    keys = {"shuffle_merged_datasets": False, "prompts_per_step": 1}
    with pytest.raises(rlcli.RunError, match=r"Out of memory while trying .* of 209 tokens. Lower `pack_length`"):
        project.train(keys)
    assert not (project.output / "metrics.jsonl").exists()
    project.train(keys | {"pack_length": 200})


def test_that_rehearsal_changes_nothing(project, request):
    keys = LORA | {"lora_dropout": 0.1}
    without = saved_weights(project.train(keys | {"output_dir": str(project.folder / "without")}))
    request.getfixturevalue("small_device")
    assert torch.equal(saved_weights(project.train(keys)), without)


@pytest.mark.parametrize(("place", "phase"), [("head.Head.logits", "sampling"), ("head.Head.score", "updating")])
def test_lack_of_memory_names_the_phase_and_a_setting(project, monkeypatch, place, phase):
    with open_trainer(project.config()) as trainer:
        monkeypatch.setattr(f"rlcli.models.{place}", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(rlcli.RunError, match=f"Out of memory while {phase}.* Lower `"):
            trainer.run()
