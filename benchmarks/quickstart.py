"""Run the quickstart for several seeds, and report held-out scores and wall time. Other flags go to `rlcli train`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

QUICKSTART = Path(__file__).parents[1] / "configs/examples/quickstart.yaml"


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run(seed, flags):
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "rlcli", "train", QUICKSTART, "--seed", str(seed), "--output-dir", output]
        started = time.perf_counter()
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        evaluations = [json.loads(line) for line in Path(output, "eval.jsonl").read_text().splitlines()]
    before, after = evaluations[0], evaluations[-1]
    keys = ("rewards/correctness/mean", "rewards/brevity/mean")
    print(f"| {seed} |", *(f"{before[key]:.2f} to {after[key]:.2f} |" for key in keys), f"{seconds:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--beside-busy", action="store_true", help="keep another process busy meanwhile")
    arguments, flags = parser.parse_known_args()
    print("| Seed | Correctness | Brevity | Seconds |\n|---|---|---|---|")
    with busy_process() if arguments.beside_busy else nullcontext():
        for seed in arguments.seeds:
            run(seed, flags)
