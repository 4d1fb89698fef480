"""Print what `rlcli pilot` has found."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from rlcli.reporting.display import number, question_of
from rlcli.reporting.exploits import WORDING, Exploit
from rlcli.reporting.preview import transcript_lines
from rlcli.reporting.terminal import say, show_section, show_table
from rlcli.system.text import shortened

STYLES = {"learnable": "bold green", "weak": "bold yellow", "no_signal": "bold red"}
LONGEST_COMPLETION = 600

Facts = dict[str, Any]


def show_pilot(console: Console, facts: Facts) -> None:
    rows = [
        [
            name,
            f"{reward['weight']:g}",
            number(reward["mean"]),
            f"{reward['frac_groups_varying']:.0%}",
            number(reward["length_correlation"], "+.2f"),
        ]
        for name, reward in facts["rewards"].items()
    ]
    show_table(console, ["reward", "weight", "mean", "groups that vary", "correlation with length"], rows)
    show_section(console, f"{facts['prompts']} prompts x {facts['samples']} completions", _signal(facts))
    if facts["rewards"]:
        show_section(console, f"The best and the worst completion for {facts['best']['origin']}", _examples(facts))
        show_section(console, "Audit of the rewards", _audit(facts))
    show_section(console, "What to change", (f"- {advice}" for advice in facts["advice"]))

    verdict, reason, style = facts["verdict"].replace("_", " "), facts["reason"], STYLES[facts["verdict"]]
    if facts["exploits"] and facts["verdict"] == "learnable":
        reason, style = (
            f"{reason} But the rewards can be tricked, so the model may learn the wrong thing.",
            STYLES["weak"],
        )
    console.print()
    say(console, reason, f"Verdict, {verdict}", style)


def _signal(facts: Facts) -> Iterator[str]:
    if facts["rewards"]:
        yield from _solved(facts)
    if "teacher_kl" in facts:
        yield f"KL from the teacher: {facts['teacher_kl']:.3f} per token"
    yield f"length: {facts['mean_length']:.1f} tokens on average, and {facts['clipped_ratio']:.0%} are cut off"
    if "mean_turns" in facts:
        yield "turns: {mean_turns:.1f} on average, and {max_turns_ratio:.0%} of episodes reach the limit".format(
            **facts
        )
    if facts.get("tool_calls") is not None:
        yield f"tool calls per completion: {facts['tool_calls']:.2f}"


def _solved(facts: Facts) -> Iterator[str]:
    solved = facts["solved"]
    counts = ", ".join(f"{len(solved[outcome])} {outcome}" for outcome in ("always", "sometimes", "never"))
    yield f"prompts solved, by `{solved['reward']}`: {counts}"
    for outcome in ("always", "never"):
        if origins := solved[outcome]:
            yield f"  {outcome}: {', '.join(origins[:3])}{', ...' if origins[3:] else ''}"
    for label, own in facts["datasets"].items():
        with_signal = own["frac_groups_with_signal"]
        yield f"dataset {label}: reward {number(own['mean'])}, and {with_signal:.0%} of groups have a signal"


def _examples(facts: Facts) -> Iterator[str]:
    yield f"prompt: {question_of(facts['best']['prompt'])}"
    for role in ("best", "worst"):
        scores = ", ".join(f"{name} {number(score, '.3g')}" for name, score in facts[role]["rewards"].items())
        if "mean_turns" in facts and facts[role]["messages"]:
            yield f"{role} ({scores}):"
            yield from transcript_lines(facts[role]["messages"])
            continue
        yield f"{role} ({scores}): {shortened(facts[role]['completion'], LONGEST_COMPLETION)!r}"


def _audit(facts: Facts) -> Iterator[str]:
    for exploit in (Exploit(**fields) for fields in facts["exploits"]):
        share = f"{exploit.paying_prompts} of {exploit.prompts} prompts"
        yield f"`{exploit.reward}` pays for {WORDING[exploit.kind].name}, on {share}: {exploit.example}"
    for gap in facts["audit_gaps"]:
        yield f"It is incomplete: {gap}."
    if not facts["exploits"] and not facts["audit_gaps"]:
        yield f"None of {len(WORDING)} kinds of trick scores like a good answer."
