"""Follow docs/getting-started.md: save each file that it shows, and run each command.

A tiny model stands in for the page's, unless RLCLI_TEST_REAL_MODEL is set.
"""

import os
import re
import shlex
import subprocess

from typer.testing import CliRunner

from rlcli.cli import app
from tests.support.runs import ROOT, read_jsonl

IS_REAL = bool(os.environ.get("RLCLI_TEST_REAL_MODEL"))


def test_the_page_leads_from_a_csv_file_to_a_chat_with_the_merged_model(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, results = (ROOT / "docs/getting-started.md").read_text(), []
    if not IS_REAL:
        page = re.sub("base_model: .*", f"base_model: {tiny_model()}", page).replace("max_steps: 10", "max_steps: 2")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "sh":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif not block.startswith("rlcli"):
            subprocess.run(["bash", "-ec", block], check=True)
        else:
            for _, command, *arguments in (shlex.split(line, comments=True) for line in block.splitlines()):
                result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
                print(result.output)
                assert result.exit_code == 0
                results.append(result)

    validate, pilot, second_pilot, train, _eval, _merge, _chat = (result.output for result in results)
    assert "a list of guesses" in validate and "a list of guesses" in pilot
    assert "Verdict, no signal" in second_pilot
    assert "warm start step 4/4" in train and "Kept the model of step" in train
    assert (tmp_path / "outputs/cities/merged/model.safetensors").exists()
    assert results[-1].stdout.strip()
    if IS_REAL:
        assert max(row["reward"] for row in read_jsonl(tmp_path / "outputs/cities/eval.jsonl")) > 0.7
        assert results[-1].stdout.strip(". \n") == "Lisbon"
