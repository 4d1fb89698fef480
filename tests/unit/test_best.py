"""Keeping the best model, and stopping early."""

import pytest
import torch

import rlcli
from tests.support.batches import LORA
from tests.support.runs import saved_weights, write_jsonl
from tests.support.stages import write_rows

# Its mean follows the step, whatever the model does, and it varies within a group, so that the weights move.
SCHEDULED = """
def scheduled(completions, trainer_state, log_metric, curve=()):
    log_metric("doubled", 2 * curve[trainer_state.global_step])
    return [curve[trainer_state.global_step] + (-1) ** n for n in range(len(completions))]
"""
PEAK_AT_2 = [1, 3, 9, 4, 9, 2, 0]
BEST = {"load_best_model_at_end": True, "save_total_limit": 1}
RESUME = {"auto_resume_from_checkpoints": True}


@pytest.fixture
def keys(project):
    project.write("judge.py", SCHEDULED)
    return following(PEAK_AT_2) | {"val_set_size": 2, "eval_steps": 1, "max_steps": 6, "lr_scheduler": "constant"}


def following(curve):
    return {"trl.reward_funcs": [{"path": "judge.scheduled", "kwargs": {"curve": curve}}]}


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def weights_after(project, keys, steps):
    return saved_weights(project.train(keys | {"max_steps": steps, "output_dir": str(project.folder / f"{steps}")}))


@pytest.mark.parametrize(("more", "kept"), [({}, [2, 6]), (LORA | {"save_strategy": "no"}, [2])], ids=["full", "lora"])
def test_the_result_is_the_first_best_model_and_its_checkpoint_outlives_the_limit(project, keys, more, kept, capsys):
    project.train(keys | more | BEST)
    said = capsys.readouterr().out
    assert "Kept the model of step 2, whose `reward` of 9 was the best." in said
    assert "| total reward | 1.000  | 9.000 |" in said
    assert "weights of step 2" in (project.output / "README.md").read_text()
    assert checkpoints(project.output) == kept
    assert torch.equal(saved_weights(project.output), weights_after(project, keys | more, 2))


@pytest.mark.parametrize(
    ("metric", "greater", "step"),
    [("eval_reward", False, 6), ("scheduled", None, 2), ("doubled", None, 2), ("loss", False, 2)],
)
def test_the_metric_is_any_key_of_an_evaluation_or_a_rewards_name(project, keys, metric, greater, step, capsys):
    project.train(keys | BEST | {"metric_for_best_model": metric, "greater_is_better": greater})
    assert f"Kept the model of step {step}," in capsys.readouterr().out


def test_a_run_that_only_gets_worse_keeps_the_model_that_it_began_from_and_says_so(project, keys, capsys):
    project.train(keys | BEST | following([5, 4, 3]) | {"max_steps": 2})
    assert "No step improved on the model that they began from." in capsys.readouterr().out
    assert torch.equal(saved_weights(project.output), saved_weights(project.config().base_model))


@pytest.mark.parametrize("loads_best", [True, False])
def test_patience_runs_out_at_the_same_step_after_a_resume_and_the_run_stays_finished(
    project, keys, loads_best, capsys
):
    def interrupt(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    patient = keys | BEST | RESUME | {"early_stopping_patience": 2, "load_best_model_at_end": loads_best}
    with pytest.raises(KeyboardInterrupt):
        project.train(patient, on_step=interrupt)
    for _ in range(2):
        project.train(patient)
        assert "Stopped early at step 4" in capsys.readouterr().out
        assert [row["step"] for row in project.read("eval")] == [0, 1, 2, 3, 4]
    assert checkpoints(project.output) == [2, 4]
    assert torch.equal(saved_weights(project.output), weights_after(project, keys, 2 if loads_best else 4))


def test_a_finished_run_goes_on_from_its_last_step_and_not_from_its_best(project, keys):
    rising_again = keys | following([1, 9, 2, 3, 10])
    project.train(rising_again | BEST | {"max_steps": 3})
    project.train(rising_again | BEST | RESUME | {"max_steps": 4})
    assert checkpoints(project.output) == [4]
    assert torch.equal(saved_weights(project.output), weights_after(project, rising_again, 4))


def test_plain_sft_keeps_the_model_of_the_lowest_held_out_loss(project):
    write_rows(project, 2)
    write_jsonl(project.folder / "test.jsonl", [{"prompt": "Say 7", "answer": " it is 7, I think"}])
    keys = {"warm_start": {"response_field": "answer", "max_steps": 40, "examples_per_step": 2}, "max_steps": 0}
    keys |= {"trl": None, "test_datasets": [{"path": "test.jsonl"}], "early_stopping_patience": 2}
    project.train(keys | BEST)
    losses = [row["loss"] for row in project.read("warm-start/eval")]
    assert losses.index(min(losses)) == len(losses) - 3 > 0
    assert rlcli.evaluate(project.output, base=False)["model"]["loss"] == pytest.approx(min(losses), rel=1e-5)


def test_a_metric_that_no_evaluation_has_is_refused_before_any_step(project, keys):
    plain = BEST | {"val_set_size": 2, "metric_for_best_model": "rewards/leters/mean"}
    assert "Did you mean `rewards/letters/mean`?" in project.validate(plain)["errors"]
    with pytest.raises(rlcli.UserError, match="Did you mean `doubled`"):
        project.train(keys | BEST | {"metric_for_best_model": "dubled"})
    assert not (project.output / "metrics.jsonl").exists()


def test_without_evaluation_data_the_keys_are_noted_as_idle(project):
    assert "No effect without evaluation data: load_best_model_at_end." in project.validate(BEST)["notes"]
