import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console

from rlcli.cli.arguments import (
    JsonFlag,
    ModelOption,
    RunPath,
    TemperatureOption,
    clean_exit,
    run_from,
    show_sign_of_life,
)
from rlcli.reporting.terminal import say, show_table, showing_notes


def evaluate(
    context: typer.Context,
    config: RunPath,
    model: ModelOption = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Completions per prompt.")] = None,
    temperature: TemperatureOption = None,
    pass_score: Annotated[float, typer.Option(help="The score that passes, for pass@k.")] = 1.0,
    base: Annotated[bool, typer.Option(help="Compare with the model that the run began from.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on the evaluation set. Any config key is also a flag: --trl.top-p 0.9."""
    from rlcli.commands.results import require_held_out_data, with_sampling

    console = Console(stderr=as_json)
    with clean_exit(), showing_notes(console), redirect_stdout(sys.stderr) if as_json else nullcontext():
        settings, within = run_from(config, context)
        require_held_out_data(settings, config)
        show_sign_of_life()

        from rlcli.commands.evaluate import compare

        results = compare(with_sampling(settings, samples, temperature), model or within, base, pass_score, console)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        _show(console, results)


def _show(console: Console, results: dict[str, Any]) -> None:
    scored = {role: results[role] for role in ("base", "model") if role in results}
    first = next(iter(scored.values()))
    columns: dict[str, Any] = {role: result["rewards"] for role, result in scored.items()}
    if results.get("difference"):
        columns["difference"] = results["difference"]
    rows = []
    # An environment may name a reward only when it is earned, so one of the models may lack it.
    for name, reward in {name: own for result in scored.values() for name, own in result["rewards"].items()}.items():
        rows.append([name, *(_with_interval(own.get(name), role == "difference") for role, own in columns.items())])
        for k in reward["pass_at"]:
            chances = [result["rewards"].get(name, {}).get("pass_at", {}).get(k) for result in scored.values()]
            if any(chances):
                rows.append([f"  pass@{k}", *map(_number, chances)])
    for label, dataset in first["datasets"].items():
        for name in dataset["rewards"]:
            estimates = (result["datasets"][label]["rewards"].get(name) for result in scored.values())
            rows.append([f"{label}: {name}", *(_with_interval(one, False) for one in estimates)])
    for title, key in (("loss", "loss"), ("teacher KL", "teacher_kl")):
        if key in first:
            rows.append([title, *(f"{result[key]:.3f}" for result in scored.values())])
    method = f"Means over the responses to {first['prompts']:,} prompts."
    if first["samples"]:
        rows.append(["tokens", *(f"{result['mean_length']:.1f}" for result in scored.values())])
        rows.append(["cut off", *(f"{result['clipped_ratio']:.0%}" for result in scored.values())])
        if "mean_turns" in first:
            rows.append(["turns", *(f"{result['mean_turns']:.1f}" for result in scored.values())])
            rows.append(["failed", *(f"{result['failure_ratio']:.0%}" for result in scored.values())])
        method = f"Means over {first['prompts']:,} prompts x {first['samples']} samples."
    if first["rewards"]:
        method = f"{method[:-1]}, with 95% intervals. A score of {results['pass_score']:g} or more passes."
    show_table(console, ["trained on" if results["trained_on"] else "", *columns], rows)
    say(console, method)


def _with_interval(estimate: dict[str, Any] | None, is_signed: bool) -> str:
    if estimate is None:
        return "-"
    interval = " [{:.2f}, {:.2f}]".format(*estimate["interval"]) if estimate["interval"] else ""
    return _number(estimate["mean"], "+" * is_signed) + interval


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.2f}"
