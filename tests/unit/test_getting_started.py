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
    page, results = (ROOT / "docs/getting-started.md").read_text(), {}
    if not IS_REAL:
        page = re.sub("base_model: .*", f"base_model: {tiny_model()}", page).replace("max_steps: 20", "max_steps: 5")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "sh":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif not block.startswith("rlcli"):
            subprocess.run(["bash", "-ec", block], check=True)
        else:
            for _, command, *arguments in (shlex.split(line, comments=True) for line in block.splitlines()):
                results[command] = result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
                print(result.output)
                assert result.exit_code == 0

    assert list(results) == ["validate", "pilot", "train", "eval", "merge-lora", "chat"]
    assert all("a list of guesses" in results[command].output for command in ("validate", "pilot"))
    assert "Kept the model of step" in results["train"].output
    assert (tmp_path / "outputs/cities/merged/model.safetensors").exists()
    assert results["chat"].stdout.strip()
    if IS_REAL:
        assert max(row["reward"] for row in read_jsonl(tmp_path / "outputs/cities/eval.jsonl")) > 0.7
        assert results["chat"].stdout.strip(". \n") == "Lisbon"
