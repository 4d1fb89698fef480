"""One self-contained HTML page about one or more runs. page/report.js draws it from the data gathered here."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlcli.config.loading import load_config
from rlcli.config.schema import Config
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.excerpts import as_script_data, read_excerpts
from rlcli.reporting.history import History, Row, mean_of
from rlcli.storage.run_folder import METRICS, RESOLVED_CONFIG, ROLLOUTS, RunFolder
from rlcli.system.errors import UserError
from rlcli.system.secrets import hide_in_data

PAGE = Path(__file__).with_name("page")
ROLLOUT_BYTES = 10_000_000  # Of all runs together.
MAX_POINTS = 2000
CURVES = (
    *("reward", "kl", "entropy", "grad_norm", "completions/mean_length", "completions/clipped_ratio"),
    *("frac_reward_zero_std", "sampler/logprob_gap", "time/sampling", "time/rewards", "time/sync", "time/update"),
)


def write_report(folders: Sequence[Path], output: Path) -> None:
    from plotly.offline import get_plotlyjs

    for folder in folders:
        if not any((folder / name).is_file() for name in (METRICS, RESOLVED_CONFIG)):
            raise UserError(f"{folder} holds no run: there is no {METRICS} in it. Give a run's `output_dir`.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output: {output} exists, and is no HTML file. Name one that ends in .html.")
    names = _names(folders)
    runs = [_run(folder, name, ROLLOUT_BYTES // len(folders)) for folder, name in zip(folders, names, strict=True)]
    style, script = (PAGE.joinpath(f"report.{kind}").read_bytes() for kind in ("css", "js"))
    head, rest = (PAGE / "report.html").read_bytes().split(b"<!-- style -->")
    body, tail = rest.split(b"<!-- scripts -->")
    data = b'<script id="data" type="application/json">' + as_script_data(runs) + b"</script>"
    scripts = (b"<script>" + code + b"</script>" for code in (get_plotlyjs().encode(), script))
    draft = output.with_name(f".{output.name}.partial")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(b"".join([head, b"<style>", style, b"</style>", body, data, *scripts, tail]))
        draft.replace(output)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None


def _names(folders: Sequence[Path]) -> list[str]:
    """As short as tells the runs apart."""
    paths = [folder.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _run(folder: Path, name: str, budget: int) -> dict[str, Any]:
    config: Config | None = None
    with suppress(UserError):  # The logs alone still make a report.
        config = load_config(folder / RESOLVED_CONFIG)
    history = History.read(folder)
    step, planned = history.steps[-1]["step"] if history.steps else 0, config and config.max_steps
    keys = [*CURVES, *(f"rewards/{reward}/mean" for reward in history.reward_names)]
    per_point = math.ceil(len(history.steps) / MAX_POINTS) or 1
    return {
        "name": name,
        "state": "finished" if step == planned else "running" if RunFolder(folder).is_in_use() else "stopped",
        "step": step,
        "planned": planned,
        "about": _about(config) if config else "",
        "settings": _settings(config) if config else [],
        "rewards": history.reward_names,
        "weights": config.trl.weights if config else [],
        "influence": list(history.influence().items()),
        "ranked_differently": mean_of(history.steps, "frac_ranked_differently"),
        "findings": [asdict(finding) for finding in Diagnosis(config, history).findings.values()],
        "steps_per_point": per_point,
        "training": _curves(history.steps, keys, per_point),
        "evaluation": _curves(history.evaluations, keys, 1),
        "rollouts": asdict(read_excerpts(folder / ROLLOUTS, budget)),
    }


def _about(config: Config) -> str:
    tuning = {None: "all weights", "lora": "LoRA", "qlora": "QLoRA"}[config.adapter]
    step = f"{config.prompts_per_step} prompts x {config.trl.num_generations} completions"
    return " · ".join([config.base_model, "GDPO" if config.is_gdpo else "GRPO", tuning, step])


def _settings(config: Config) -> list[list[str]]:
    """Those that are not at their defaults."""
    settings = hide_in_data(config.model_dump(mode="json", exclude_defaults=True, exclude={"search_paths"}))
    flat = {f"{key}.{k}": v for key, value in settings.items() if isinstance(value, dict) for k, v in value.items()}
    return [[key, str(value)] for key, value in (settings | flat).items() if not isinstance(value, dict)]


def _curves(rows: list[Row], keys: list[str], per_point: int) -> dict[str, list[float | None]]:
    buckets = [rows[start : start + per_point] for start in range(0, len(rows), per_point)]
    curves: dict[str, list[float | None]] = {"step": [bucket[-1]["step"] for bucket in buckets]}
    for key in keys:
        means = [mean_of(bucket, key) for bucket in buckets]
        if any(mean is not None for mean in means):
            curves[key] = [None if mean is None else float(f"{mean:.6g}") for mean in means]
    return curves
