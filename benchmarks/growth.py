"""How time and memory grow with ten times the work, and over a thousand steps, on a tiny random model."""

import tempfile
from pathlib import Path
from statistics import median

import psutil
from trainers import in_new_process, run_rlcli
from workloads import base_config, prepare_model, write_prompts

CASES = {
    "4 prompts x 8 completions x 64 tokens": (4, 8, 64),
    "10 x the group size": (4, 80, 64),
    "10 x the prompts": (40, 8, 64),
    "10 x the completion length": (4, 8, 640),
}


def settings_for(model, folder, prompts, group, length, steps):
    settings = base_config(model, write_prompts("random", "short", folder), Path(folder, "out"))
    settings["trl"] |= {"num_generations": group, "max_completion_length": length}
    return settings | {"prompts_per_step": prompts, "max_steps": steps, "logging_steps": 500}


def megabytes_along(settings, marks):
    from rlcli.commands.train import open_trainer
    from rlcli.config.loading import parse_config

    measured = []
    with open_trainer(parse_config(settings)) as trainer:
        while trainer.steps_done < max(marks):
            trainer.train_step()
            if trainer.steps_done in marks:
                ours = psutil.Process()
                measured.append(sum(one.memory_info().rss for one in [ours, *ours.children(recursive=True)]) / 1e6)
    return measured


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = in_new_process(prepare_model, "random-tiny", folder)
        print("| Case | Seconds per step | Ratio | Peak MB |\n|---|---|---|---|")
        first = None
        for name, sizes in CASES.items():
            run = in_new_process(run_rlcli, settings_for(model, folder, *sizes, steps=5))
            seconds = median(step["step"] for step in run.steps)
            first = first or seconds
            print(f"| {name} | {seconds:.2f} | {seconds / first:.1f} | {run.peak_bytes / 1e6:.0f} |", flush=True)
        marks = (100, 250, 500, 750, 1000)
        measured = in_new_process(megabytes_along, settings_for(model, folder, 2, 4, 4, steps=1000), marks)
        print(
            "\nMB with the workers, by step:",
            ", ".join(f"{s}: {mb:.0f}" for s, mb in zip(marks, measured, strict=True)),
        )
