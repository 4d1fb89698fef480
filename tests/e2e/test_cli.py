"""The installed `rlcli` command, as a shell sees it."""

import os
import pty
import re
import signal
import subprocess
import sys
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


def on_terminal(*arguments, **variables):
    """The exit status, and all that a terminal of 100 columns was sent."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"} | variables
    with subprocess.Popen([RLCLI, *arguments], stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux reports the end of a terminal's output as an error.
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    return process.returncode, screen.decode()


def test_a_terminal_gets_a_live_bar_and_step_lines_that_fit(project):
    status, screen = on_terminal("train", project.config_path, "--val-set-size", "2")
    assert (status, "━" in screen) == (0, True)
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", screen).splitlines()
    steps = [line for line in lines if line.startswith(("step ", "eval at step "))]
    assert len(steps) == 4
    assert all(len(line) <= 100 and "reward" in line for line in steps)


@pytest.mark.parametrize("command", ["train", "validate", "eval", "pilot", "chat"])
def test_a_terminal_gets_a_sign_of_life_before_the_slow_imports(project, command):
    for name in HEAVY:
        project.write(f"stubs/{name}.py", "import os; os._exit(7)")
    flags = "--val-set-size", "2"
    status, screen = on_terminal(command, project.config_path, *flags, PYTHONPATH=str(project.folder / "stubs"))
    assert (status, bool(screen.strip())) == (7, True)


def test_help_shows_switches_without_a_value():
    shown = run_command("validate", "--help").stdout
    assert re.search(r"--strict +Make unknown keys errors", shown)
    assert "bool" not in shown.lower()


@pytest.mark.parametrize(
    ("variables", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
def test_idle_threads_soon_give_way_to_other_processes_unless_the_user_says_otherwise(variables, spins):
    """OpenMP prints the settings that it took when torch loaded it."""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= variables | {"OMP_DISPLAY_ENV": "verbose"}
    result = subprocess.run([sys.executable, "-c", "import rlcli, torch"], env=environment, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr.decode()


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
