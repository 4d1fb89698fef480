"""Train one config with rlcli or with TRL's GRPOTrainer, and measure each step. Each run gets a process to itself."""

import json
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median


@dataclass
class Run:
    steps: list[dict]  # Each with `tokens`, and seconds under `step`, `sampling`, `rewards` and `sync`.
    peak_bytes: int

    @property
    def seconds_per_token(self):
        return median(step["step"] / step["tokens"] for step in self.steps)

    def share(self, phase):
        return median(step.get(phase, 0) / step["step"] for step in self.steps)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_print_to_stderr) as process:
        return process.submit(function, *arguments).result()


def _print_to_stderr():
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def has_gpu():
    import torch

    return torch.accelerator.is_available()


def peak_bytes():
    import torch

    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated()
    status = Path("/proc/self/status")  # Unlike ru_maxrss, this does not inherit the parent's peak.
    if status.exists():
        return 1024 * next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_rlcli(settings, is_tuned_for_cpu=True):
    """Untuned, a CPU has the matrix library and the allocator that TRL has, as a GPU does."""
    from rlcli.commands.train import open_trainer
    from rlcli.config.loading import parse_config
    from rlcli.models import onednn
    from rlcli.system import heap

    if not is_tuned_for_cpu:
        onednn.CAPABILITY = None
        heap.keeping_freed_memory = nullcontext
    config = parse_config(settings)
    with open_trainer(config) as trainer:
        for _ in range(trainer.schedule.steps):
            trainer.train_step()
    completions = trainer.schedule.prompts_per_step * config.trl.num_generations
    rows = map(json.loads, Path(config.output_dir, "metrics.jsonl").read_text().splitlines())
    steps = [
        {phase: row[f"time/{phase}"] for phase in ("step", "sampling", "rewards", "sync", "update")}
        | {"tokens": row["completions/mean_length"] * completions}
        for row in rows
    ]
    return Run(steps, peak_bytes())


def run_trl(settings, micro_batch):
    trainer = make_trl_trainer(settings, micro_batch)
    trainer.train()
    return Run(trainer.steps, peak_bytes())


def make_trl_trainer(settings, micro_batch, after_step=lambda trainer: None):
    """The same run in TRL, without gradient checkpointing, which would slow it down."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOTrainer

    from rlcli.config.loading import parse_config
    from rlcli.config.resolve import rewards_spec
    from rlcli.workers.importing import import_callable

    config = parse_config(settings)

    def now():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()

    class Timed(GRPOTrainer):
        steps: list[dict]

        def _generate(self, *arguments, **options):
            started, result = now(), super()._generate(*arguments, **options)
            self.steps[-1] |= {"sampling": now() - started, "tokens": sum(map(len, result[1]))}
            return result

        def _calculate_rewards(self, *arguments, **options):
            started, result = now(), super()._calculate_rewards(*arguments, **options)
            self.steps[-1]["rewards"] = now() - started
            return result

    class Clock(TrainerCallback):
        def on_step_begin(self, *arguments, **options):
            trainer.steps.append({"step": -now()})

        def on_step_end(self, arguments, state, control, **options):
            trainer.steps[-1]["step"] += now()
            control.should_training_stop |= bool(after_step(trainer))

    lora = LoraConfig(r=config.lora_r, lora_alpha=config.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = Timed(
        config.base_model,
        reward_funcs=list(map(import_callable, rewards_spec(config).functions)),
        args=_trl_arguments(config, micro_batch),
        train_dataset=Dataset.from_list(list(map(json.loads, Path(config.datasets[0].path).read_text().splitlines()))),
        peft_config=lora if config.adapter else None,
        callbacks=[Clock()],
    )
    trainer.steps = []
    return trainer


def _trl_arguments(config, micro_batch):
    from trl import GRPOConfig

    is_on_gpu = has_gpu()
    return GRPOConfig(
        output_dir=config.output_dir,
        model_init_kwargs={"dtype": "bfloat16" if is_on_gpu and config.adapter else "float32"},
        multi_objective_aggregation="normalize_then_sum",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.prompts_per_step * config.trl.num_generations // micro_batch,
        shuffle_dataset=config.shuffle_merged_datasets,
        lr_scheduler_type=config.lr_scheduler,
        bf16=is_on_gpu,
        use_cpu=not is_on_gpu,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **config.model_dump(include={"max_steps", "learning_rate", "seed"}),
        **config.trl.model_dump(include={"num_generations", "max_completion_length", "beta", "reward_weights"}),
    )
