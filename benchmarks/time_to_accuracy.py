"""The training time that rlcli and TRL take to reach one held-out accuracy on the quickstart's task.

Both trainers' adapters are scored by the same evaluation, whose time does not count.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from trainers import in_new_process, make_trl_trainer

import rlcli

QUICKSTART = Path(__file__).parents[1] / "configs/examples/quickstart.yaml"


def settings_for(seed, folder):
    config = rlcli.load_config(QUICKSTART, {"seed": seed, "output_dir": f"{folder}/out", "max_steps": 40})
    rows = map(json.loads, (QUICKSTART.parent / "sums/train.jsonl").read_text().splitlines())
    chats = (json.dumps(row | {"prompt": [{"role": "user", "content": row["question"]}]}) for row in rows)
    Path(folder, "train.jsonl").write_text("\n".join(chats))
    keys = {"datasets": [{"path": f"{folder}/train.jsonl"}], "warmup_steps": 0, "overwrite_output_dir": True}
    return config.as_written() | keys


def race(settings, arguments, with_trl):
    """The steps and seconds until the target is met, and the accuracy then."""
    import torch

    from rlcli.commands.train import open_trainer
    from rlcli.config.loading import parse_config
    from rlcli.reporting.metrics import batch_metrics

    with open_trainer(parse_config(settings)) as ours:
        seconds, accuracies = [], [0.0]

        def is_done():
            if len(seconds) >= arguments.first_check and len(seconds) % arguments.every == 0:
                accuracies.append(batch_metrics(ours.evaluation_after(ours.steps_done))["rewards/correctness/mean"])
            return accuracies[-1] >= arguments.target

        def after_trl_step(theirs):
            seconds.append(theirs.steps[-1]["step"])
            with torch.no_grad():
                for name, parameter in ours.learner.policy.trained_parameters().items():
                    parameter.copy_(theirs.model.get_parameter(name))
            return is_done()

        if with_trl:
            make_trl_trainer(
                settings | {"output_dir": f"{settings['output_dir']}-trl"}, arguments.micro_batch, after_trl_step
            ).train()
        while not with_trl and not is_done() and ours.steps_done < ours.schedule.steps:
            started = time.perf_counter()
            ours.train_step()
            seconds.append(time.perf_counter() - started)
    return len(seconds), sum(seconds), accuracies[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--target", type=float, default=0.6)
    parser.add_argument("--first-check", type=int, default=4)
    parser.add_argument("--every", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, default=16)
    arguments = parser.parse_args()
    print("| Seed | Trainer | Steps | Seconds | Accuracy |\n|---|---|---|---|---|")
    for seed in arguments.seeds:
        for name in ("TRL", "rlcli"):
            with tempfile.TemporaryDirectory() as folder:
                steps, seconds, accuracy = in_new_process(race, settings_for(seed, folder), arguments, name == "TRL")
            print(f"| {seed} | {name} | {steps} | {seconds:.0f} | {accuracy:.2f} |", flush=True)
