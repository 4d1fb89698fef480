"""`rlcli chat`, and the commands that take a run's folder."""

import json
import shlex

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from rlcli.cli import app
from rlcli.reporting.terminal import plain
from rlcli.sampling.builtin.sampler import BuiltinSampler
from rlcli.types import Completion
from tests.support.batches import LORA
from tests.support.replay import load_published
from tests.support.runs import write_jsonl
from tests.support.tiny import EOS, make_tokenizer
from tests.support.tool_use import TOOLS, call

CHATS = {"datasets.0.prompt_field": "prompt", "datasets.0.system_prompt": "Be brief."}


def run(*arguments, typed=None, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def script(monkeypatch):
    """The model says these in turn. The list that is returned fills with the prompts that it got."""

    def install(*turns):
        prompts, waiting, tokenizer = [], list(turns), make_tokenizer()

        async def generate(self, request):
            prompts.append(tokenizer.decode(request.prompt.ids))
            ids = tokenizer.encode(text := waiting.pop(0), add_special_tokens=False)
            return Completion(ids + [EOS] * (not text.endswith("</tool_call>")), None, "stop")

        monkeypatch.setattr(BuiltinSampler, "generate", generate)
        return prompts

    return install


def test_a_moved_run_folder_serves_every_command_that_the_run_printed(project, capsys, monkeypatch):
    project.train(
        LORA | CHATS | {"val_set_size": 2, "learning_rate": 0.1, "output_dir": str(project.folder / "my run")}
    )
    lines = capsys.readouterr().out.partition("\nNext\n")[2].replace("my run", "moved run").splitlines()
    moved = (project.folder / "my run").rename(project.folder / "moved run")
    commands = {words[1]: words[1:] for words in (shlex.split(line, comments=True) for line in lines)}
    assert list(commands) == ["chat", "eval", "merge-lora"]
    assert json.loads(run(*commands["eval"], "--json").stdout)["model"]["name"] == str(moved)
    run(*commands["merge-lora"])

    for name in ("data.jsonl", "rewards.py"):  # A chat needs neither.
        (project.folder / name).unlink()
    tokenizer, model = make_tokenizer(), load_published(project.config().base_model, moved)
    prompt = tokenizer.encode("[system]Be brief.</s>[user]Hi</s>[assistant]")
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    replies = {
        run("chat", folder, "--message", "Hi", "--temperature", 0).stdout
        for folder in (moved, moved / "merged", moved / "checkpoint-2")
    }
    shown = plain(tokenizer.decode(ids, skip_special_tokens=True), Console())
    assert replies == {f"{shown}\n"}


def test_a_conversation_keeps_its_history_until_it_is_cleared_and_replies_stay_text(project, script):
    project.train(CHATS)
    prompts = script("One.", "[red]Two\x1b[2J", "Three.")
    said = run("chat", project.output, typed=f"A\n\nB\n{'x' * 300}\n/clear\nC\n/exit\nD\n")
    assert said.stdout == "One.\n[red]Two\\x1b[2J\nThree.\n"
    assert "The conversation has 3" in said.stderr
    assert prompts[1:] == [
        "<s>[system]Be brief.</s>[user]A</s>[assistant]One.</s>[user]B</s>[assistant]",
        "<s>[system]Be brief.</s>[user]C</s>[assistant]",
    ]


def test_the_rows_own_system_prompt_is_used_unless_a_flag_gives_another(project, script):
    rows = [{"prompt": [{"role": "system", "content": "Own."}, {"role": "user", "content": f"{n}"}]} for n in range(2)]
    write_jsonl(project.folder / "data.jsonl", rows)
    project.train({"log_rollouts_steps": 0})
    prompts = script("a", "b")
    run("chat", project.config_path, "--message", "Hi")
    run("chat", project.config_path, "--message", "Hi", "--system", "Other.")
    assert [prompt.partition("</s>")[0] for prompt in prompts] == ["<s>[system]Own.", "<s>[system]Other."]


def test_a_run_on_plain_text_gets_plain_text(project, script):
    project.train({"log_rollouts_steps": 0})
    prompts = script("a")
    assert "plain text" in run("chat", project.output, "--message", "Say 3").stderr
    assert prompts == ["<s>Say 3"]


def test_the_runs_tools_are_offered_and_called(project, tiny_model, script):
    project.write("kit.py", TOOLS)
    prompts = script(added := call("add", '{"a": 2, "b": 3}'), "It is 5.", "Welcome.")
    flags = "--rollout.tools", "kit.add", "--trl.max-completion-length", 300
    said = run(
        "chat",
        project.config_path,
        *flags,
        "--base-model",
        tiny_model(max_position_embeddings=4096),
        typed="2 + 3?\nThanks\n",
    )
    exchange = f"{added}\n<tool_response>5</tool_response>\nIt is 5."
    assert said.stdout == f"{exchange}\nWelcome.\n"
    assert "Add two numbers." in prompts[0]
    assert prompts[2] == f"{prompts[0]}{exchange}</s>[user]Thanks</s>[assistant]"


@pytest.mark.parametrize("command", ["chat", "eval", "merge-lora"])
def test_a_folder_without_a_run_is_named(tmp_path, command):
    assert "holds no run" in run(command, tmp_path, status=2).stderr
