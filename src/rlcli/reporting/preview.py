"""Print what `rlcli validate` has found out about a run."""

import json
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.console import Console

from rlcli.reporting.terminal import show_section
from rlcli.system.text import content_as_text, counted, shortened

LONGEST_PROMPT, LONGEST_VALUE = 3000, 300
BAR_WIDTH = 32


def show_preview(console: Console, facts: dict[str, Any]) -> None:
    sections = _data_sections(facts) if "example" in facts else {}
    sections["Plan"] = list(_plan(facts["plan"]))
    sections["Process counts that the layout allows"] = list(map(_process_count, facts["process_counts"]))
    for title, lines in sections.items():
        show_section(console, title, lines)
    console.print()


def _data_sections(facts: dict[str, Any]) -> dict[str, list[str]]:
    example = facts["example"]
    arguments = example["reward_arguments"] if facts["rewards"] else {}
    return {
        f"The model's first prompt ({example['tokens']} tokens)": [
            f"From {example['origin']}:",
            _quoted(example["rendered_prompt"]),
        ],
        "A trial episode, with made-up replies": [line for trial in facts["episodes"] for line in _trial(trial)],
        "Warm start": list(_warm_start(facts["warm_start"])) if facts["warm_start"] else [],
        "Teacher": list(_teacher(facts["teacher"])) if facts["teacher"] else [],
        "What a reward gets, with a list entry per completion": [
            f"{name} = [{shortened(repr(values[0]), LONGEST_VALUE)}, ...]" for name, values in arguments.items()
        ],
        "Rewards": list(map(_reward, facts["rewards"])),
        "Datasets": list(map(_dataset, facts["datasets"])) if facts["datasets"][1:] else [],
        "Prompt lengths": list(_lengths(facts)),
    }


def _quoted(text: str) -> str:
    return textwrap.indent(shortened(text, LONGEST_PROMPT), "| ", lambda _: True)


def _trial(facts: dict[str, Any]) -> Iterator[str]:
    yield f"`{facts['key']}`, on {facts['origin']}:"
    last = [{"role": "at the end", "content": facts["last_observation"]}] if facts["last_observation"] else []
    yield from transcript_lines([*facts["messages"], *last])
    rewards = ", ".join(
        f"{name} {'none' if value is None else format(value, 'g')}" for name, value in facts["rewards"].items()
    )
    yield f"stop reason: {facts['stop_reason']}; rewards: {rewards or 'none'}; sequences to train: {facts['sequences']}"


def transcript_lines(messages: list[dict[str, Any]]) -> Iterator[str]:
    for message in messages:
        text = content_as_text(message.get("content") or "")
        if "<tool_call>" not in text:
            text += "".join(
                json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or []
            )
        yield f"  {message['role']}: {shortened(text, LONGEST_VALUE)!r}"


def _warm_start(facts: dict[str, Any]) -> Iterator[str]:
    steps = f"{counted(facts['steps'], 'step')} of {counted(facts['examples_per_step'], 'example')}"
    yield f"{steps}, from {facts['examples']:,} of up to {facts['longest']} tokens"
    yield f"What is trained of {facts['origin']}:"
    yield from map(_quoted, facts["trained_turns"])


def _teacher(facts: dict[str, Any]) -> Iterator[str]:
    yield f"{facts['name']}, with weight {facts['weight']:g}"
    if facts["rendered_prompt"]:
        yield from ("Its first prompt:", _quoted(facts["rendered_prompt"]))


def _dataset(facts: dict[str, Any]) -> str:
    parts = [f"{name} x {weight:g}" for name, weight in facts["rewards"].items()]
    if facts["played_with"]:
        parts.append(f"played with `{facts['played_with']}`")
    rewards = ", ".join(parts) or "no rewards"
    return f"{facts['label']}: {facts['rows']:,} rows, {facts['share']:.0%} of the prompts, {rewards}"


def _reward(reward: dict[str, Any]) -> str:
    scores = reward["probe_scores"]
    seen = " to ".join(dict.fromkeys(f"{score:.3g}" for score in scores[:1] + scores[-1:]))
    strings = ", gets completions as strings" if reward["gets_strings"] else ""
    probed = f"scores {seen} on probes" if scores else "no scores on probes"
    return f"{reward['name']}: weight {reward['weight']}, {probed}{strings}"


def _lengths(facts: dict[str, Any]) -> Iterator[str]:
    for name, lengths in facts["prompts"].items():
        if facts["episodes"] and lengths["longest"] <= 1:  # At most a BOS.
            yield f"{name}: every prompt is written when its episode begins"
            continue
        yield "{name}: {rows:,} prompts of {shortest} to {longest} tokens, median {median}".format(name=name, **lengths)
    if limit := facts["prompt_limit"]:
        yield f"limit: {limit['tokens']} tokens ({limit['reason']})"


def _plan(plan: dict[str, Any]) -> Iterator[str]:
    steps = counted(plan["steps"], "step") if plan["steps"] else "steps"
    epochs = f" ({plan['epochs']:.2g} epochs)" if plan["epochs"] else ""
    if plan["steps"] == 0:
        yield "SFT: the warm start alone"
    else:
        yield (
            f"{plan['algorithm']}: {steps} of {counted(plan['prompts_per_step'], 'prompt')} x "
            f"{plan['num_generations']} completions of up to {plan['max_completion_length']} tokens{epochs}"
        )
    yield f"devices: {plan['devices']}; sampler: {plan['sampler']}"
    if plan["parameters"]:
        yield f"trains {plan['trained_parameters']:,} of {plan['parameters']:,} parameters"
    if memory := plan["memory_bytes"]:
        parts = ", ".join(f"{name} {_gigabytes(size)}" for name, size in memory.items())
        total, available = _gigabytes(sum(memory.values())), _gigabytes(plan["device_memory_bytes"])
        yield f"memory per process, estimated: {total} of {available} GB ({parts})"
        yield from device_lines(plan)


def device_lines(plan: dict[str, Any]) -> Iterator[str]:
    """What the planner chose, and a bar for each phase on each GPU. Neighbours that are alike share one."""
    checkpointing = "with" if plan["gradient_checkpointing"] else "without"
    yield f"update: rows of up to {plan['pack_length']:,} tokens, {checkpointing} gradient checkpointing"
    if traffic := plan["traffic"]:
        moving = [f"{name.replace('_', ' ')} once per {unit}" for name, unit in traffic.items() if unit != "never"]
        yield f"between processes: {', '.join(moving)}"
    if (server := plan["vllm"]) and server["gpus"]:
        replicas, split = server["data_parallel_size"], server["tensor_parallel_size"]
        sleep = ", asleep during the update" if server["sleeps"] else ""
        each = " each" if replicas > 1 else ""
        yield (
            f"vLLM: {counted(replicas, 'replica')} on {counted(split, 'GPU')}{each}, "
            f"with {server['memory_share']:.0%} of the memory and a cache of {server['cache_tokens']:,} tokens{sleep}"
        )
    if plan["weight_sync"]:
        yield f"weight sync: {plan['weight_sync']}"
    for _, alike in groupby(plan["gpus"], key=lambda gpu: gpu | {"name": ""}):
        first, *others = alike
        if others:
            yield f"GPUs {first['name']} to {others[-1]['name']}, {_gigabytes(first['total_bytes'])} GB each:"
        else:
            yield f"GPU {first['name']}, {_gigabytes(first['total_bytes'])} GB:"
        for phase in ("sampling", "update"):
            yield f"  {phase:<9}{_bar(first[phase], first['total_bytes'])}"


def _bar(use: dict[str, int], total_bytes: int) -> str:
    trainer, vllm = use["trainer_bytes"], use["vllm_bytes"]
    bar = ("T" * round(BAR_WIDTH * trainer / total_bytes)).ljust(round(BAR_WIDTH * (trainer + vllm) / total_bytes), "v")
    sizes = " + ".join(f"{name} {_gigabytes(size)}" for name, size in (("trainer", trainer), ("vLLM", vllm)) if size)
    return f"[{bar:.<{BAR_WIDTH}}] {sizes or 'idle'}"


def _process_count(count: dict[str, Any]) -> str:
    memory = f", at least {_gigabytes(size)} GB per GPU to train" if (size := count["gpu_memory_bytes"]) else ""
    return f"--num-processes {count['processes']}: {counted(count['prompts_per_step'], 'prompt')} per step{memory}"


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f}"
