"""The installed `rlcli` command, as a shell sees it."""

import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.support.runs import RLCLI, ROOT, run_command

HEAVY = {"numpy", "torch", "transformers", "datasets", "trl", "peft"}
SCHEMA_ONLY = ["validate", ROOT / "configs/examples/gsm8k.yaml", "--schema-only", "--chat-template", "llama3"]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "absent.yaml"], SCHEMA_ONLY])
def test_help_config_mistakes_and_the_schema_check_import_no_torch(arguments):
    result = run_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "rlcli.cli" in imported
    assert not imported & HEAVY
    assert result.returncode == (2 if "absent.yaml" in arguments else 0)


def test_training_from_another_folder_with_flags_prints_plain_lines(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    result = run_command("train", project.config_path, "--max-steps", 3, "--trl.beta", "1e-2", cwd=elsewhere)
    assert (result.returncode, result.stderr) == (0, "")
    assert "step 3/3" in result.stdout
    assert "\x1b" not in result.stdout
    assert project.read("metrics")[-1]["kl"] > 0


def test_a_terminal_gets_a_live_bar(project):
    ours, theirs = pty.openpty()
    command = [RLCLI, "train", project.config_path]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux reports the end of a terminal's output as an error.
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert process.returncode == 0
    assert "━".encode() in screen
    assert b"step 2/2" in screen


def test_a_mistake_exits_with_2_and_a_failure_with_1(project):
    mistake = run_command("train", project.config_path, "--trl.bta", 1)
    assert mistake.returncode == 2
    assert mistake.stderr == "error: command line: `trl.bta` is not a known key. Did you mean `beta`?\n"

    project.write(
        "rewards.py",
        "import os\n"
        "def letters(prompts, trainer_state):\n"
        "    if trainer_state.global_step: raise OSError(os.environ['JUDGE_API_KEY'])\n"
        "    return list(range(len(prompts)))\n"
        "low_ids = letters",
    )
    failure = run_command("train", project.config_path, env=os.environ | {"JUDGE_API_KEY": "sk-0123456789"})
    assert failure.returncode == 1
    assert 'rewards.py", line 3' in failure.stderr
    assert "OSError: <hidden>" in failure.stderr
    assert "src/rlcli" not in failure.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_with_128_plus_the_signal(project, number):
    command = [RLCLI, "train", project.config_path, "--max-steps", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
