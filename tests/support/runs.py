"""A small project folder, and ways to train in it and read the result."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from tests.support.plain import flat

ROOT = Path(__file__).parents[2]
RLCLI = str(Path(sys.executable).with_name("rlcli"))

# For runs that must draw the same tokens on weights that differ by rounding. Among 258 candidates, one draw in
# thousands falls close enough to a boundary to flip.
FEW_CANDIDATES = {"trl.top_k": 8}
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler": "constant", "trl.beta": 0.1}
SGD |= FEW_CANDIDATES


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def without_timings(rows):
    return [{key: value for key, value in row.items() if not key.startswith(("time/", "tokens_per"))} for row in rows]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def saved_weights(folder):
    [file] = Path(folder).glob("*.safetensors")
    return flat(tensor for _, tensor in sorted(load_file(file).items()))


def run_command(*arguments, timeout=600, **options):
    return subprocess.run([RLCLI, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def train_quickly(*arguments):
    """What `rlcli train` prints. With one process it runs in this one, which saves importing torch again."""
    arguments = ["train", *map(str, arguments)]
    if dict(pairwise(arguments)).get("--num-processes", "1") == "1":
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    else:
        result = run_command(*arguments, timeout=3600)
        assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Project:
    def __init__(self, folder, model):
        self.folder = folder
        self.config_path = folder / "config.yaml"
        self.output = folder / "out"
        write_jsonl(folder / "data.jsonl", [{"prompt": f"Say {n}" + "!" * n, "answer": str(n)} for n in range(8)])
        (folder / "rewards.py").write_text((Path(__file__).parent / "rewards.py").read_text())
        settings = {
            "base_model": model,
            "rl": "grpo",
            "trl": {
                "reward_funcs": ["rewards.letters", "rewards.low_ids"],
                "num_generations": 4,
                "max_completion_length": 8,
            },
            "datasets": [{"path": "data.jsonl"}],
            "prompts_per_step": 2,
            "max_steps": 2,
            "learning_rate": 0.01,
            "output_dir": str(self.output),
        }
        self.config_path.write_text(yaml.safe_dump(settings, sort_keys=False))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def config(self, overrides=None):
        return rlcli.load_config(self.config_path, overrides)

    def train(self, overrides=None, **options):
        return rlcli.train(self.config(overrides), **options)

    def validate(self, overrides=None, *flags, audit=False):
        """What `rlcli validate --json` prints. The toy rewards pay for junk, so the audit is off unless asked for."""
        flags += () if audit else ("--no-audit",)
        result = self._invoke("validate", overrides, "--json", *flags)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["valid"] else 2)
        return report | {"errors": "\n".join(problem["message"] for problem in report["problems"])}

    def pilot(self, overrides=None, *flags):
        result = self._invoke("pilot", overrides, *flags)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in flags else result.stdout

    def _invoke(self, command, overrides, *flags):
        given = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in (overrides or {}).items()]
        arguments = [command, str(self.config_path), *given, *map(str, flags)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    def files(self):
        return {file: file.read_bytes() for file in self.output.rglob("*") if file.is_file()}

    def read(self, name):
        return read_jsonl(self.output / f"{name}.jsonl")
