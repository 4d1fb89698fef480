"""One self-contained HTML page about one or more runs. page/report.js draws it from the data gathered here."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rlcli.config.specs import ReportSpec
from rlcli.reporting.best import Ranking
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.doubts import doubts_of
from rlcli.reporting.excerpts import as_script_data, read_excerpts
from rlcli.reporting.findings import way_on
from rlcli.reporting.logs import ROLLOUTS, WARM_START, History, Row, mean_of, where_it_trained
from rlcli.system.errors import UserError
from rlcli.system.text import counted

PAGE = Path(__file__).with_name("page")
ROLLOUT_BYTES = 10_000_000  # Of all runs together.
MAX_POINTS = 2000
CURVES = (
    *("reward", "kl", "entropy", "grad_norm", "completions/mean_length", "completions/clipped_ratio"),
    *("frac_reward_zero_std", "sampler/logprob_gap", "time/sampling", "time/rewards", "time/sync", "time/update"),
    *("teacher/kl", "episodes/mean_turns", "episodes/failure_ratio"),
)
SUPERVISED_CURVES = ("reward", "loss", "entropy", "grad_norm", "time/update")
_OF_A_DATASET = re.compile(r"datasets/[^/]+/(reward|rewards/.+/mean)")


class ReportedRun(NamedTuple):
    folder: Path
    spec: ReportSpec | None  # Without its config, a run's logs alone still make a report.
    is_running: bool


def write_report(runs: Sequence[ReportedRun], output: Path) -> None:
    from plotly.offline import get_plotlyjs

    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output: {output} exists, and is no HTML file. Name one that ends in .html.")
    names = _names([run.folder for run in runs])
    pages = [_page_data(run, name, ROLLOUT_BYTES // len(runs)) for run, name in zip(runs, names, strict=True)]
    style, script = (PAGE / "report.css").read_bytes(), (PAGE / "report.js").read_bytes()
    scripts = b'<script id="data" type="application/json">%b</script>' % as_script_data(pages)
    scripts += b"<script>%b</script><script>%b</script>" % (get_plotlyjs().encode(), script)
    page = (PAGE / "report.html").read_bytes()
    page = page.replace(b"<!-- style -->", b"<style>%b</style>" % style).replace(b"<!-- scripts -->", scripts)
    draft = output.with_name(f".{output.name}.partial")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(page)
        draft.replace(output)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, or their paths from a common parent if two have the same name."""
    paths = [folder.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _page_data(run: ReportedRun, name: str, budget: int) -> dict[str, Any]:
    spec = run.spec
    folder = where_it_trained(run.folder, bool(spec and spec.is_supervised))
    history = History.read(folder)
    step = max((row["step"] for row in history.steps), default=0)
    config, diagnosis = _config_data(spec), Diagnosis(spec, history)
    ranking = Ranking(spec.best, history, folder) if spec and spec.best else None
    state = "running" if run.is_running else "stopped"
    if step == config["planned"] or (ranking and ranking.has_stalled):
        state = "finished"
    rewards = history.reward_names or History(evaluations=history.evaluations).reward_names
    rows = [*history.steps, *history.evaluations]
    of_datasets = list({key: None for row in rows for key in row if _OF_A_DATASET.fullmatch(key)})
    keys = [*CURVES, *(f"rewards/{reward}/mean" for reward in rewards), *of_datasets]
    if diagnosis.is_supervised:
        keys = [*SUPERVISED_CURVES, *keys[len(CURVES) :]]
    elif not diagnosis.learns_from_rewards:
        keys.remove("frac_reward_zero_std")
    per_point = _steps_per_point(history)
    return {
        "name": name,
        "state": state,
        "step": step,
        **config,
        "weights": list(diagnosis.weighted_rewards().values()) if spec else [],
        "rewards": rewards,
        "masks_cut_off": bool(spec and spec.mask_truncated_completions),
        "dataset_curves": [[key, _title_of(key)] for key in of_datasets],
        "best": ranking.summary(config["planned"] or 0) if ranking and state == "finished" else [],
        "influence": list(history.influence().items()),
        "ranked_differently": mean_of(history.steps, "frac_ranked_differently"),
        "findings": [asdict(found) | {"way_on": way_on(found, folder, spec)} for found in diagnosis.findings.values()],
        "doubts": doubts_of(diagnosis),
        "is_trained_on": any(row.get("trained_on") for row in history.evaluations),
        "steps_per_point": per_point,
        "training": _curves(history.steps, keys, per_point),
        "evaluation": _curves(history.evaluations, keys, 1),
        "warm_start": _warm_start_data(History.read(folder / WARM_START)),
        "rollouts": read_excerpts(folder / ROLLOUTS, budget),
    }


def _title_of(dataset_key: str) -> str:
    _, label, rest = dataset_key.split("/", 2)
    return f"{label}: {'total' if rest == 'reward' else rest.removeprefix('rewards/').removesuffix('/mean')}"


def _steps_per_point(history: History) -> int:
    return math.ceil(len(history.steps) / MAX_POINTS) or 1


def _warm_start_data(history: History) -> dict[str, Any]:
    return {
        "training": _curves(history.steps, ["loss"], _steps_per_point(history)),
        "evaluation": _curves(history.evaluations, ["loss", "reward"], 1),
    }


def _config_data(spec: ReportSpec | None) -> dict[str, Any]:
    if spec is None:
        return {"planned": None, "about": "", "settings": []}
    settings, changed = spec.settings, spec.changed_settings
    planned = settings["max_steps"]
    batch = f"{counted(settings['prompts_per_step'], 'prompt')} x {settings['trl']['num_generations']} completions"
    if spec.is_supervised:
        planned = settings["warm_start"]["max_steps"]
        batch = counted(settings["warm_start"]["examples_per_step"], "example")
    nested = {f"{key}.{k}": v for key, value in changed.items() if isinstance(value, dict) for k, v in value.items()}
    return {
        "planned": planned,
        "about": " · ".join([spec.base_model, spec.algorithm, spec.tuning, batch]),
        "settings": [[key, str(value)] for key, value in (changed | nested).items() if not isinstance(value, dict)],
    }


def _curves(rows: list[Row], keys: list[str], per_point: int) -> dict[str, list[float | None]]:
    buckets = [rows[start : start + per_point] for start in range(0, len(rows), per_point)]
    curves: dict[str, list[float | None]] = {"step": [bucket[-1]["step"] for bucket in buckets]}
    for key in keys:
        means = [mean_of(bucket, key) for bucket in buckets]
        if any(mean is not None for mean in means):
            curves[key] = [None if mean is None else float(f"{mean:.6g}") for mean in means]
    return curves
