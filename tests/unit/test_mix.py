"""Several datasets, each with its share, its rewards and its curves."""

from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlcli
from rlcli.config.mix import labels_of
from rlcli.config.sections import DatasetConfig
from rlcli.data.order import turn_at
from tests.support.runs import read_jsonl, saved_weights, write_jsonl

SOURCES = [
    {"path": "big.jsonl", "share": 1, "reward_weights": [2, 0.5]},
    {"path": "data.jsonl", "label": "small", "share": 3, "reward_funcs": ["own.length_of", "rewards.letters"]},
]
MIX = {"datasets": SOURCES, "prompts_per_step": 4, "max_steps": 4}


@pytest.fixture(autouse=True)
def files(project):
    write_jsonl(project.folder / "big.jsonl", [{"prompt": f"Big {n}"} for n in range(40)])
    # It would fail on the other dataset, which has no `answer`.
    project.write(
        "own.py",
        "def length_of(completions, answer):\n    return [len(c) + int(a) for c, a in zip(completions, answer)]",
    )


@given(st.lists(st.sampled_from([0.01, 0.1, 0.3, 1, 2, 7]), min_size=1, max_size=5), st.integers(0, 10**9))
def test_any_stretch_of_the_stream_has_each_dataset_in_its_share_with_no_row_skipped(shares, start):
    turns = [turn_at(place, shares) for place in range(start, start + 30)]
    for dataset, share in enumerate(shares):
        own = [earlier for number, earlier in turns if number == dataset]
        assert abs(len(own) - 30 * share / sum(shares)) < 2
        assert all(later == earlier + 1 for earlier, later in pairwise(own))


@pytest.mark.parametrize("rl", ["grpo", "gdpo"])
def test_each_step_has_the_mix_and_each_group_its_own_rewards_and_weights(project, rl, capsys):
    project.train(MIX | {"rl": rl})
    assert "warning" not in capsys.readouterr().out
    rollouts, weights = project.read("rollouts"), {"big": [2, 0.5, None], "small": [1, None, 1]}
    for metrics in project.read("metrics"):
        rows = [row for row in rollouts if row["step"] == metrics["step"]]
        assert Counter(row["dataset"] for row in rows) == {"big": 4, "small": 12}
        scores, totals = [], {"big": [], "small": []}
        for start in range(0, 16, 4):
            group, label = rows[start : start + 4], rows[start]["dataset"]
            columns = [[row["rewards"][name] for row in group] for name in ("letters", "low_ids", "length_of")]
            assert [column[0] is None for column in columns] == [weight is None for weight in weights[label]]
            terms = [
                (weight, torch.tensor(column).double())
                for weight, column in zip(weights[label], columns, strict=True)
                if weight
            ]
            total = sum(weight * values for weight, values in terms)
            scores += (normalised(total) if rl == "grpo" else sum(w * normalised(v) for w, v in terms)).tolist()
            totals[label] += total.tolist()
        expected = scores if rl == "grpo" else normalised(torch.tensor(scores)).tolist()
        assert [row["advantage"] for row in rows] == pytest.approx(expected, abs=1e-5)
        assert [metrics[f"datasets/{label}/reward"] for label in totals] == pytest.approx(
            list(map(fmean, totals.values()))
        )
        own = [row["rewards"]["letters"] for row in rows if row["dataset"] == "big"]
        assert metrics["datasets/big/rewards/letters/mean"] == pytest.approx(fmean(own))
    small = [row["prompt"] for row in rollouts[::4] if row["dataset"] == "small"]
    assert len(set(small[:8])) == 8  # An epoch of its own.


def normalised(values):
    return (values - values.mean()) / (values.std() + 1e-4)


def test_the_mix_survives_a_resume(project):
    keys = MIX | {"prompts_per_step": 3, "max_steps": 5, "save_steps": 2, "rollout.async_steps": 1}
    unbroken = project.train(keys)
    again = project.train(
        keys | {"resume_from_checkpoint": str(unbroken / "checkpoint-2"), "output_dir": str(project.folder / "b")}
    )
    assert read_jsonl(again / "rollouts.jsonl") == [row for row in project.read("rollouts") if row["step"] > 2]
    assert torch.equal(saved_weights(again), saved_weights(unbroken))


def test_every_dataset_is_held_out_from_and_counts_for_its_share_in_the_evaluation(project):
    project.train(MIX | {"val_set_size": 3, "max_steps": 1})
    row = project.read("eval")[-1]
    assert (row["datasets/big/groups"], row["datasets/small/groups"]) == (2, 1)
    assert row["reward"] == pytest.approx(0.25 * row["datasets/big/reward"] + 0.75 * row["datasets/small/reward"])
    scored = rlcli.evaluate(project.output, base=False)["model"]["datasets"]
    assert list(scored["small"]["rewards"]) == ["letters", "length_of", "weighted total"]
    assert scored["big"]["rewards"]["weighted total"]["mean"] == pytest.approx(row["datasets/big/reward"])


def test_an_evaluation_set_has_its_own_rewards_or_those_of_its_namesake(project, capsys):
    write_jsonl(project.folder / "test.jsonl", [{"prompt": "New", "answer": "1"}])
    tests = [{"path": "test.jsonl", "label": "small"}, {"path": "test.jsonl", "reward_funcs": "rewards.lottery"}]
    project.train(MIX | {"test_datasets": tests, "max_steps": 9})
    keys = [key for key in project.read("eval")[0] if key.startswith("datasets/") and key.endswith("/mean")]
    assert [key.split("/")[1::2] for key in keys] == [["small", "letters"], ["small", "length_of"], ["test", "lottery"]]
    assert "lottery`" not in capsys.readouterr().out  # It scores no training row, and that is no fault.


def test_validate_and_the_pilot_show_each_dataset(project):
    assert project.validate(MIX, audit=True)["datasets"] == [
        {"label": "big", "rows": 40, "played_with": None, "share": 0.25, "rewards": {"letters": 2, "low_ids": 0.5}},
        {"label": "small", "rows": 8, "played_with": None, "share": 0.75, "rewards": {"letters": 1, "length_of": 1}},
    ]
    facts = project.pilot(MIX | {"datasets.0.reward_funcs": ["rewards.constant"] * 2}, "--json", "--prompts", 6)
    assert {label: own["prompts"] for label, own in facts["datasets"].items()} == {"big": 3, "small": 3}
    assert "No group of the dataset `big` has a signal" in " ".join(facts["advice"])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"datasets.0.share": None}, "`datasets[0]` has no `share`"),
        ({"datasets.0.label": "small"}, "two datasets are called `small`"),
        ({"datasets.1.reward_weights": [1]}, "`datasets[1].reward_weights` has 1 values for 2 rewards"),
        ({"datasets.0.reward_weights": None, "trl.reward_funcs": None}, "`datasets[0]` has no rewards"),
        ({"datasets.1.reward_funcs": ["own.absent"]}, "`datasets[1].reward_funcs[0]`: cannot load `own.absent`"),
    ],
)
def test_a_mistake_is_named(project, keys, expected):
    assert expected in project.validate(MIX | keys)["errors"]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (
            [{"path": "data/math.jsonl.gz"}, {"path": "openai/gsm8k"}, {"path": "https://a.b/c.csv?token=1"}],
            "math gsm8k c",
        ),
        ([{"path": "math/train.csv"}, {"path": "code/train.csv"}], "math-train code-train"),
        ([{"path": "a/b", "name": "x"}, {"path": "a/b", "name": "y"}], "b-x b-y"),
        ([{"path": "a.csv"}, {"path": "a.csv"}], "a-1 a-2"),
        ([{"path": "a/b-v1.5"}, {"path": "a/b-v1.6"}], "b-v1.5 b-v1.6"),
    ],
)
def test_labels_come_from_the_paths_and_differ(entries, expected):
    assert labels_of([DatasetConfig(**entry) for entry in entries]) == expected.split()
