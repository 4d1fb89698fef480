"""Compare a run's output folder with what the released version wrote in tests/stored/golden."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

GOLDEN = Path(__file__).parents[1] / "stored/golden"
ROUNDING = 1e-5
TIMES_AND_RATES = ("time/", "tokens_per")
# Under active sampling the release averaged these over calls of unequal size, some of which belonged to other steps.
# They are now means over the step's own groups, which tests/unit/test_stream.py works out by hand.
CORRECTED = {
    "active-ahead": ("guessed", "scored_after_step"),
    "controls": ("tools/call_frequency", "tools/failure_frequency"),
}


def copy_project(destination):
    """The inputs alone, so that no stored result can pass for a new one."""
    return shutil.copytree(GOLDEN, destination, ignore=shutil.ignore_patterns("finished", "halfway"))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def differences(actual, stored, place):
    """Where `actual` lacks or contradicts something in `stored`. It may have further keys."""
    if isinstance(stored, dict) and isinstance(actual, dict):
        for key, value in stored.items():
            if key not in actual:
                yield f"{place}.{key} is missing"
            elif not key.startswith(TIMES_AND_RATES):
                yield from differences(actual[key], value, f"{place}.{key}")
    elif isinstance(stored, list) and isinstance(actual, list) and len(stored) == len(actual):
        for index, pair in enumerate(zip(actual, stored, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif actual != (pytest.approx(stored, rel=ROUNDING, abs=ROUNDING) if isinstance(stored, float) else stored):
        yield f"{place} is {actual!r:.200}, but was {stored!r:.200}"


def assert_same_log(output, name, log):
    actual, stored = read_rows(output / log), read_rows(GOLDEN / "finished" / name / log)
    assert len(actual) == len(stored) > 0
    for row, old in zip(actual, stored, strict=True):
        if log == "metrics.jsonl":
            old.update({key: row[key] for key in CORRECTED.get(name, ())})
    found = list(differences(actual, stored, log))
    assert not found, "\n".join(found[:30])


def assert_same_figures(output, name):
    assert_same_log(output, name, "metrics.jsonl")
    if (GOLDEN / "finished" / name / "eval.jsonl").exists():
        assert_same_log(output, name, "eval.jsonl")


def assert_same_weights(output, name):
    [file] = (GOLDEN / "finished" / name).glob("*.safetensors")
    actual = load_file(output / file.name)
    torch.testing.assert_close(actual, load_file(file), atol=ROUNDING, rtol=0)
    # An adapter's B matrices start at zero. Its A matrices start at random values, which are not stored.
    start = load_file(GOLDEN / "model/model.safetensors")
    moves = [(tensor - start.get(key, 0)).abs().max() for key, tensor in actual.items() if "lora_A" not in key]
    assert max(moves) > 1000 * ROUNDING, "agreement would prove nothing if the weights had hardly moved"
