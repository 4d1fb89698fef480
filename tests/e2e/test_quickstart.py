from tests.support.runs import ROOT, read_jsonl, run_command

QUICKSTART = ROOT / "configs/examples/quickstart.yaml"


def test_the_quickstart_makes_a_real_model_better(tmp_path):
    result = run_command("train", QUICKSTART, "--max-steps", 10, "--output-dir", tmp_path, timeout=1800)
    assert result.returncode == 0, result.stderr
    before, after = read_jsonl(tmp_path / "eval.jsonl")
    assert after["rewards/correctness/mean"] >= before["rewards/correctness/mean"] + 0.3
    assert after["rewards/brevity/mean"] > before["rewards/brevity/mean"]
    assert "| held-out " in result.stdout
    assert "What is 8 + 6?" in result.stdout
    assert "warning" not in result.stdout


def test_no_held_out_sum_is_trained_on_in_either_order():
    def pairs(name):
        rows = read_jsonl(QUICKSTART.with_name("sums") / name)
        numbers = [sorted(int(word) for word in row["question"].rstrip("?").split()[2::2]) for row in rows]
        assert [str(sum(pair)) for pair in numbers] == [row["answer"] for row in rows]
        return set(map(tuple, numbers))

    assert pairs("train.jsonl").isdisjoint(pairs("test.jsonl"))


def test_the_starter_validates_and_trains_as_it_is_and_is_never_overwritten(tmp_path):
    folder = tmp_path / "my task"
    assert run_command("init", folder).returncode == 0
    for command in (["validate", "--strict"], ["train", "--max-steps", 2, "--val-set-size", 2]):
        result = run_command(command[0], "config.yaml", *command[1:], cwd=folder)
        assert (result.returncode, result.stderr, "warning" in result.stdout) == (0, "", False)
    assert read_jsonl(folder / "outputs/first-run/metrics.jsonl")[0]["grad_norm"] > 0

    (folder / "rewards.py").write_text("mine")
    assert (run_command("init", folder).returncode, (folder / "rewards.py").read_text()) == (2, "mine")
