"""The two examples of several turns: held-out figures at the start, after the warm start and after RL."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import rlcli

EXAMPLES = Path(__file__).parents[1] / "configs/examples"
FIGURES = {"guess": ["rewards/won/mean", "rewards/wasted/mean"], "products": ["reward", "tools/call_frequency"]}


def evaluations(folder):
    return [json.loads(line) for line in (folder / "eval.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=FIGURES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print("| Seed | Held out | At the start | After the warm start | After RL |\n|---|---|---|---|---|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            config = rlcli.load_config(EXAMPLES / f"{options.example}.yaml", {"seed": seed, "output_dir": folder})
            output = rlcli.train(config)
            rows = [*evaluations(output / "warm-start"), evaluations(output)[-1]]
        for key in FIGURES[options.example]:
            print(f"| {seed} | `{key}` | {' | '.join(f'{row[key]:.2f}' for row in rows)} |", flush=True)


if __name__ == "__main__":
    main()
