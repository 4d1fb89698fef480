"""The result's README.md. It may be pushed to the Hub, so it holds no local path and no prompt."""

import html
import os
import re
from pathlib import Path

import yaml

from rlcli.config.specs import ReportSpec
from rlcli.reporting.best import Ranking
from rlcli.reporting.logs import History, Row, mean_of, where_it_trained
from rlcli.system.secrets import Secrets

CARD = "README.md"
MARK = "<!-- Written by rlcli, which replaces this file only while this line is in it. -->"
SETTINGS = {"rl", "adapter", "prompts_per_step", "max_steps", "learning_rate", "lr_scheduler", "optimizer", "seed"}
TRL_SETTINGS = {"reward_weights", "num_generations", "max_completion_length", "temperature", "loss_type", "beta"}
WARM_START_SETTINGS = {"max_steps", "learning_rate", "examples_per_step"}


def is_model_card(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and MARK.encode() in path.read_bytes()


def write_model_card(folder: Path, spec: ReportSpec) -> bool:
    """A README.md of the user's own is left alone."""
    card = folder / CARD
    if os.path.lexists(card) and not is_model_card(card):
        return False
    library, kind, shown = "transformers", "A fine-tune of", SETTINGS
    if spec.adapter:
        library, kind, shown = "peft", "A LoRA adapter for", SETTINGS | {"lora_r", "lora_alpha"}
    methods = spec.algorithm.lower().split(" and ")
    about = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["rlcli", *methods]}
    base = spec.base_model
    if spec.is_model_local:
        base = Path(base).name
    else:
        about["base_model"] = base
    settings = {key: value for key, value in spec.settings.items() if key in shown}
    settings["trl"] = {key: value for key, value in spec.settings["trl"].items() if key in TRL_SETTINGS}
    if objective := spec.changed_settings.get("objective"):
        settings["objective"] = objective
    if warm_start := spec.settings["warm_start"]:
        settings["warm_start"] = {key: value for key, value in warm_start.items() if key in WARM_START_SETTINGS}
    if spec.has_teacher:
        settings["teacher"] = {"weight": spec.settings["teacher"]["weight"]}
    card.write_text(
        f"---\n{yaml.safe_dump(about)}---\n{MARK}\n\n"
        f"# {_escaped(base)}, trained with {spec.algorithm}\n\n"
        f"{kind} {_escaped(base)}, made with rlcli.\n\n"
        f"## Results\n\n{_results(where_it_trained(folder, spec.is_supervised), spec)}\n\n"
        f"## Settings\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```\n",
        encoding="utf-8",
    )
    return True


def _results(folder: Path, spec: ReportSpec) -> str:
    history = History.read(folder)
    kept = Ranking(spec.best, history, folder).kept if spec.best else None
    tenth = max(1, len(history.steps) // 10)
    columns: dict[str, list[Row]] = {"Training, start": history.steps[:tenth], "Training, end": history.steps[-tenth:]}
    for row in history.evaluations[:1] + ([kept] if kept else history.evaluations[1:][-1:]):
        prompts = "Evaluation (trained on)" if row.get("trained_on") else "Held out"
        columns[f"{prompts}, step {row['step']}"] = [row]

    names = history.reward_names or History(evaluations=history.evaluations).reward_names
    keys = {name: f"rewards/{name}/mean" for name in names}
    if spec.is_supervised:
        keys["loss"] = "loss"
    if spec.has_teacher:
        keys["KL from the teacher"] = "teacher/kl"
    lines = [f"| {'Mean reward' if len(keys) == len(names) else 'Mean'} | {' | '.join(columns)} |"]
    lines.append("|---" * (len(columns) + 1) + "|")
    for name, key in keys.items():
        means = (mean_of(rows, key) for rows in columns.values())
        lines.append(f"| {_escaped(name)} | {' | '.join('-' if mean is None else f'{mean:.3f}' for mean in means)} |")
    lines.append("\nThe training columns are over the first and the last tenth of the steps.")
    if kept:
        lines.append(f"These are the weights of step {kept['step']}, whose evaluation was the best.")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"[|\[\]*`\\]", r"\\\g<0>", html.escape(" ".join(Secrets.known().without_keys(text).split())))
