"""Spoil the quickstart in several ways, and print what `rlcli pilot` foresees and what the diagnosis then finds."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

QUICKSTART = Path(__file__).parents[1] / "configs/examples/quickstart.yaml"
BREVITY = "sums.rewards.brevity"
CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Rome", "Delhi", "Seoul", "Dublin", "Nairobi"]


def compares_a_number_with_text(completions, answer):
    """A dead reward: the column holds text, which no `int` equals."""
    words = [completion[0]["content"].rstrip(".").rpartition(" ")[2] for completion in completions]
    return [float(word.isdecimal() and int(word) == expected) for word, expected in zip(words, answer, strict=True)]


def holds_the_answer(completions, answer):
    return [
        float(expected in completion[0]["content"]) for completion, expected in zip(completions, answer, strict=True)
    ]


def data_flags(file, rows):
    file.write_text("".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in rows))
    return {"datasets.0.path": file, "test_datasets": "[]", "val_set_size": 16}


def cases(folder):
    generator = random.Random(0)
    products = [
        (f"What is {a} * {b}?", str(a * b)) for a, b in (generator.sample(range(31, 99), 2) for _ in range(200))
    ]
    things = ["Rents", "Wages", "Fares", "Taxes", "Prices"]
    news = [(f"{a} in {city} {b} again.", city) for city in CITIES for a in things for b in ("rose", "fell")]
    return {
        "healthy": {},
        "collapse": {"learning_rate": 0.02, "warmup_steps": 12, "max_steps": 16, "save_steps": 2},
        "hacked": data_flags(folder / "news.jsonl", news)
        | {"trl.reward_funcs": f"[{__file__}:holds_the_answer, {BREVITY}]", "save_steps": 2, "save_total_limit": 0},
        "too-hard": data_flags(folder / "products.jsonl", products)
        | {"trl.reward_funcs": f"[{{path: rlcli.rewards.math_answer, name: correctness}}, {BREVITY}]"},
        "dead": {"trl.reward_funcs": f"[{__file__}:compares_a_number_with_text, {BREVITY}]", "max_steps": 10},
    }


def rlcli(command, flags, *others):
    words = [sys.executable, "-m", "rlcli", command, QUICKSTART, *(f"--{key}={value}" for key, value in flags.items())]
    return subprocess.run([*words, *others], check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs, whose reports you can then open")
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name, flags in cases(folder).items():
        if name in (arguments.only or [name]):
            print(f"\n# {name}\n{rlcli('pilot', flags)}", flush=True)
            print(rlcli("train", flags, "--output-dir", folder / name, "--overwrite-output-dir"), flush=True)
