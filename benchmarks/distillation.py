"""The distillation example: how near the model comes to its teacher, and how many sums each of them gets right."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import rlcli

EXAMPLES = Path(__file__).parents[1] / "configs/examples"


def right_answers(model):
    """The quickstart has the same held-out prompts, and a reward to score them with."""
    results = rlcli.evaluate(EXAMPLES / "quickstart.yaml", model=model, base=False)
    [scores] = (results[role] for role in ("model", "base") if role in results)
    return scores["rewards"]["correctness"]["mean"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="outputs/quickstart", help="the quickstart's result")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        keys = {"seed": options.seed, "output_dir": folder, "teacher.model": options.teacher}
        config = rlcli.load_config(EXAMPLES / "distillation.yaml", keys)
        output = rlcli.train(config)
        before, after = (json.loads(line)["teacher/kl"] for line in (output / "eval.jsonl").read_text().splitlines())
        accuracies = [right_answers(model) for model in (config.base_model, output, options.teacher)]
    print("| | Before | After | The teacher |\n|---|---|---|---|")
    print(f"| KL from the teacher, per token | {before:.2f} | {after:.2f} | 0 |")
    print(f"| Right answers | {' | '.join(f'{accuracy:.2f}' for accuracy in accuracies)} |")


if __name__ == "__main__":
    main()
