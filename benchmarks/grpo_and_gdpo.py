"""GRPO and GDPO on the quickstart's task, with equal weights for a reward of 0 or 1 and one that counts tokens."""

import argparse
import subprocess
import sys
from pathlib import Path

from rlcli.reporting.logs import History, mean_of

HERE = Path(__file__).parent
REWARDS = "[sums.rewards.correctness, grpo_and_gdpo.tokens_saved]"


def tokens_saved(completion_ids):
    return [20 - len(ids) for ids in completion_ids]


def run(algorithm, seed, output):
    command = [sys.executable, "-m", "rlcli", "train", HERE.parent / "configs/examples/quickstart.yaml"]
    command += ["--rl", algorithm, "--seed", str(seed), "--output-dir", output, "--overwrite-output-dir"]
    command += ["--search-paths", f"[{HERE}]", "--trl.reward-funcs", REWARDS, "--trl.reward-weights", "[1, 1]"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    history = History.read(output)
    before, after = history.evaluations
    scores = [
        f"{before[key]:.2f} to {after[key]:.2f}" for key in ("rewards/correctness/mean", "completions/mean_length")
    ]
    shares = history.influence()["correctness"], mean_of(history.steps, "frac_ranked_differently")
    print(
        "|", " | ".join([algorithm.upper(), str(seed), *scores, *(f"{share:.0%}" for share in shares)]), "|", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("outputs/grpo-and-gdpo"))
    arguments = parser.parse_args()
    print("| | Seed | Correctness | Tokens | Correctness's share | Ranked differently |\n" + "|---" * 6 + "|")
    for algorithm in ("grpo", "gdpo"):
        for seed in arguments.seeds:
            run(algorithm, seed, arguments.output / f"{algorithm}-{seed}")
