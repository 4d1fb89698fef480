import json
import logging
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, JsonFlag, clean_exit, config_from, show_sign_of_life
from rlcli.config.schema import Config
from rlcli.reporting.terminal import say, show_table, showing_notes
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)


def evaluate(
    context: typer.Context,
    config: ConfigPath,
    model: Annotated[str | None, typer.Option(help="A model, adapter or checkpoint. Default: the result.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Completions per prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 takes the likeliest token.")] = None,
    pass_score: Annotated[float, typer.Option(help="The score that passes, for pass@k.")] = 1.0,
    base: Annotated[bool, typer.Option(help="Compare with the model that the run began from.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on the evaluation set. Any config key is also a flag: --trl.top-p 0.9."""
    sampling = {"trl.num_generations_eval": samples, "trl.temperature": temperature}
    if temperature == 0:
        sampling = {"trl.num_generations_eval": samples or 1, "trl.temperature": 1, "trl.top_k": 1}
    console = Console(stderr=as_json)
    with clean_exit(), showing_notes(console), redirect_stdout(sys.stderr) if as_json else nullcontext():
        settings = config_from(config, context, sampling)
        if not settings.test_datasets and not settings.val_set_size:
            raise UserError(f"{config}: there is no evaluation data. Add `test_datasets` or `val_set_size`.")
        show_sign_of_life()
        results = _results(settings, model or _trained_model(settings), base, pass_score, console)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        _show(console, results)


def _trained_model(config: Config) -> str | None:
    from rlcli.commands.results import has_result, newest_checkpoint, warn_of_another_start

    output = Path(config.output_dir).expanduser()
    warn_of_another_start(config)
    if has_result(output):
        return str(output)
    if checkpoint := newest_checkpoint(output):
        log.warning(f"The run in {output} has not finished, so {checkpoint.name} is scored. --model names another.")
        return str(checkpoint)
    log.info(f"There is no trained model in {output}, so only the base model is scored. --model names another.")
    return None


def _models_to_score(config: Config, model: str | None, with_base: bool) -> dict[str, str | None]:
    """By role. `base` is the model that the run began from, and None stands for the config's `base_model`."""
    from rlcli.commands.results import starting_checkpoint

    checkpoint = starting_checkpoint(config)
    start = str(checkpoint) if checkpoint else config.lora_model_dir
    if model is None or model == (start or config.base_model):
        return {"base": start}
    if with_base and checkpoint and not checkpoint.exists():
        log.warning(f"The run began from {checkpoint}, which is gone, so there is nothing to compare with.")
        with_base = False
    return {"model": model, "base": start} if with_base else {"model": model}


def _results(config: Config, model: str | None, with_base: bool, pass_score: float, console: Console) -> dict[str, Any]:
    from rlcli.commands.evaluate import evaluate
    from rlcli.commands.results import prompts_of_run
    from rlcli.reporting.display import without_library_bars
    from rlcli.reporting.metrics import difference, summarise

    results: dict[str, Any] = {"pass_score": pass_score}
    batches, run_prompts = {}, prompts_of_run(config, model)
    for role, name in _models_to_score(config, model, with_base).items():
        say(console, f"Scoring {name or config.base_model}")
        with without_library_bars(console):
            batches[role] = batch = evaluate(config, name, run_prompts)
        results[role] = {
            "name": name or config.base_model,
            "prompts": len(batch.groups),
            "samples": len(batch.groups[0].episodes),
            "mean_length": fmean(episode.sampled_length for episode in batch.episodes),
            "clipped_ratio": fmean(episode.stop_reason == "length" for episode in batch.episodes),
            "rewards": summarise(batch, pass_score),
        }
    results["trained_on"] = any(batch.metrics.get("trained_on") for batch in batches.values())
    if len({tuple(group.task.origin for group in batch.groups) for batch in batches.values()}) > 1:
        log.warning("The two models' tokenizers or limits keep different prompts, so they are not compared.")
    elif len(batches) == 2:
        results["difference"] = difference(batches["model"], batches["base"])
    return results


def _show(console: Console, results: dict[str, Any]) -> None:
    scored = {role: results[role] for role in ("base", "model") if role in results}
    first = next(iter(scored.values()))
    columns: dict[str, Any] = {role: result["rewards"] for role, result in scored.items()}
    if "difference" in results:
        columns["difference"] = results["difference"]
    rows = []
    for name, reward in first["rewards"].items():
        rows.append([name, *(_with_interval(column[name], role == "difference") for role, column in columns.items())])
        for k in reward["pass_at"]:
            chances = [result["rewards"][name]["pass_at"][k] for result in scored.values()]
            if any(chances):
                rows.append([f"  pass@{k}", *map(_number, chances)])
    rows.append(["tokens", *(f"{result['mean_length']:.1f}" for result in scored.values())])
    rows.append(["cut off", *(f"{result['clipped_ratio']:.0%}" for result in scored.values())])
    show_table(console, ["trained on" if results["trained_on"] else "", *columns], rows)
    say(
        console,
        f"Means over {first['prompts']:,} prompts x {first['samples']} samples, with 95% intervals. "
        f"A score of {results['pass_score']:g} or more passes.",
    )


def _with_interval(estimate: dict[str, Any], is_signed: bool) -> str:
    interval = " [{:.2f}, {:.2f}]".format(*estimate["interval"]) if estimate["interval"] else ""
    return _number(estimate["mean"], "+" * is_signed) + interval


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.2f}"
