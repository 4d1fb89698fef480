"""One self-contained HTML page about one or more runs. page/report.js draws it from the data gathered here."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rlcli.config.specs import ReportSpec
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.excerpts import as_script_data, read_excerpts
from rlcli.reporting.logs import ROLLOUTS, History, Row, mean_of
from rlcli.system.errors import UserError

PAGE = Path(__file__).with_name("page")
ROLLOUT_BYTES = 10_000_000  # Of all runs together.
MAX_POINTS = 2000
CURVES = (
    *("reward", "kl", "entropy", "grad_norm", "completions/mean_length", "completions/clipped_ratio"),
    *("frac_reward_zero_std", "sampler/logprob_gap", "time/sampling", "time/rewards", "time/sync", "time/update"),
)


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
    style, script = (PAGE.joinpath(f"report.{kind}").read_bytes() for kind in ("css", "js"))
    head, rest = (PAGE / "report.html").read_bytes().split(b"<!-- style -->")
    body, tail = rest.split(b"<!-- scripts -->")
    data = b'<script id="data" type="application/json">' + as_script_data(pages) + b"</script>"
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


def _page_data(run: ReportedRun, name: str, budget: int) -> dict[str, Any]:
    folder, spec, history = run.folder, run.spec, History.read(run.folder)
    step = max((row["step"] for row in history.steps), default=0)
    planned = spec.settings["max_steps"] if spec else None
    state = "running" if run.is_running else "stopped"
    keys = [*CURVES, *(f"rewards/{reward}/mean" for reward in history.reward_names)]
    per_point = math.ceil(len(history.steps) / MAX_POINTS) or 1
    return {
        "name": name,
        "state": "finished" if step == planned else state,
        "step": step,
        "planned": planned,
        "about": _about(spec) if spec else "",
        "settings": _settings(spec.changed_settings) if spec else [],
        "rewards": history.reward_names,
        "weights": spec.weights if spec else [],
        "influence": list(history.influence().items()),
        "ranked_differently": mean_of(history.steps, "frac_ranked_differently"),
        "findings": [asdict(finding) for finding in Diagnosis(spec, history).findings.values()],
        "steps_per_point": per_point,
        "training": _curves(history.steps, keys, per_point),
        "evaluation": _curves(history.evaluations, keys, 1),
        "rollouts": asdict(read_excerpts(folder / ROLLOUTS, budget)),
    }


def _about(spec: ReportSpec) -> str:
    step = f"{spec.settings['prompts_per_step']} prompts x {spec.settings['trl']['num_generations']} completions"
    return " · ".join([spec.base_model, spec.algorithm, spec.tuning, step])


def _settings(settings: dict[str, Any]) -> list[list[str]]:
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
