"""The extraction example: held-out reward at the start, after the warm start and after RL, on several seeds."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import rlcli

EXAMPLE = Path(__file__).parents[1] / "configs/examples/extraction.yaml"


def held_out_rewards(folder):
    return [json.loads(line)["reward"] for line in (folder / "eval.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    print(
        "| Seed | Pilot's verdict on RL alone | At the start | After the warm start | After RL |\n|---|---|---|---|---|"
    )
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            keys = {"seed": seed, "output_dir": folder}
            verdict = rlcli.pilot(rlcli.load_config(EXAMPLE, keys | {"warm_start": None}), prompts=8)["verdict"]
            output = rlcli.train(rlcli.load_config(EXAMPLE, keys))
            figures = [*held_out_rewards(output / "warm-start"), held_out_rewards(output)[-1]]
        print(f"| {seed} | `{verdict}` | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
