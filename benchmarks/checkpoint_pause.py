"""How long a checkpoint holds up training, when all of a model's weights are trained with AdamW."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from workloads import base_config, prepare_model, write_prompts

from rlcli.commands.train import open_trainer
from rlcli.config.loading import parse_config

SAVES = 3


def measure(model, folder):
    settings = base_config(prepare_model(model, folder), write_prompts("random", "short", folder), Path(folder, "out"))
    settings = {key: value for key, value in settings.items() if key != "adapter" and not key.startswith("lora_")}
    settings["trl"] |= {"num_generations": 2, "max_completion_length": 2, "beta": 0}
    settings |= {"prompts_per_step": 1, "max_steps": SAVES}
    held, whole = [], []
    with open_trainer(parse_config(settings)) as trainer:
        checkpointer = trainer.checkpointer
        for step in range(1, SAVES + 1):
            trainer.train_step()
            started = time.perf_counter()
            path = checkpointer.begin(Path(folder, "out"), step, trainer.stream.state(step), trainer.learner.controls)
            held.append(time.perf_counter() - started)
            checkpointer.finish()
            whole.append(time.perf_counter() - started)
    size = sum(file.stat().st_size for file in path.iterdir())
    print("| Checkpoint, GB | Training is held, s | Until it is whole, s |\n|---|---|---|")
    print(f"| {size / 1e9:.2f} | {median(held):.2f} | {median(whole):.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args().model, folder)
