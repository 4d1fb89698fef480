"""Progress on the console: a line per step, and below them a live bar if it is a terminal."""

import logging
import shlex
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import datasets
import transformers
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from rlcli.config import in_memory
from rlcli.config.specs import ReportSpec
from rlcli.reporting.findings import Finding
from rlcli.reporting.logs import History, Row, mean_of
from rlcli.reporting.metrics import dataset_rewards, reward_means
from rlcli.reporting.terminal import say, show_section, show_table
from rlcli.system.secrets import HIDDEN
from rlcli.system.text import content_as_text, shortened
from rlcli.types import Batch, Message, Metrics

EXAMPLES_IN_SUMMARY = 4


class Display:
    def __init__(self, console: Console, steps: int, is_warm_start: bool = False) -> None:
        self._console = console
        self._step_name = "warm start step" if is_warm_start else "step"
        self._is_warm_start = is_warm_start
        self._steps = steps
        self._recent_seconds: deque[float] = deque(maxlen=20)
        columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", total=steps)

    def live(self) -> AbstractContextManager[object]:
        return self._bar if self._console.is_terminal else nullcontext()

    def say(self, text: str) -> None:
        say(self._console, text)

    def step(self, step: int, metrics: Metrics, printed: bool) -> None:
        self._recent_seconds.append(metrics["time/step"] or 0.0)
        left = f"{timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - step)))} left"
        loss = number(metrics["loss"], " .3f")
        scores = [(f" | loss {loss.strip()}", 0)] if self._is_warm_start else _score_parts(metrics)
        headline = [text.removeprefix(" | ") for text, rank in scores if rank == 0]
        self._bar.update(self._task, completed=step, description=", ".join([*headline, left]))
        if not printed:
            return
        # Each part has its rank: on a narrow terminal the highest go first.
        parts = [(f"{self._step_name} {step:>{len(str(self._steps))}}/{self._steps}", 0), *scores]
        if reward_means(metrics):
            parts.append((f" | no signal {metrics['frac_reward_zero_std']:4.0%}", 1))
        parts.append((f" | grad norm {number(metrics['grad_norm'])}", 3))
        if not self._is_warm_start:
            parts.append((f" | KL {number(metrics['kl'], '.4f', missing='off')}", 7 if metrics["kl"] is None else 4))
            parts.append((f" | loss {loss}", 6))
        parts += [(f" | {metrics['tokens_per_second']:.0f} tokens/s", 5), (f" | {left}", 8)]  # The bar shows the last.
        self._say_in_one_line(*parts)

    def evaluation(self, step: int, metrics: Metrics) -> None:
        parts = [(f"eval at {self._step_name} {step}", 0), *_score_parts(metrics)]
        if "loss" in metrics:
            parts.append((f" | loss {number(metrics['loss'])}", 0))
        if "completions/mean_length" in metrics:
            parts.append((f" | {metrics['completions/mean_length']:.1f} tokens", 1))
        self._say_in_one_line(*parts)

    def _say_in_one_line(self, *parts: tuple[str, int]) -> None:
        """A log file gets every part."""
        shown = list(parts)
        while (
            self._console.is_terminal and shown[1:] and sum(cell_len(text) for text, _ in shown) > self._console.width
        ):
            shown.remove(max(shown, key=lambda part: part[1]))
        self.say("".join(text for text, _ in shown))

    def completions(self, batch: Batch, count: int | None) -> None:
        # One from each group first, so that a few examples show several prompts.
        rows = []
        for place in range(len(batch.sampled[0].episodes)):
            for group in batch.groups:
                episode = group.episodes[place]
                rewards = "\n".join(f"{name} {number(score)}" for name, score in episode.rewards.items())
                rows.append([question_of(group.prompt_of(episode)), episode.text, rewards, f"{episode.advantage:.2f}"])
        show_table(self._console, ["prompt", "completion", "rewards", "advantage"], rows[:count])

    def summary(self, scores: dict[str, Row], batches: dict[str, Batch]) -> None:
        """Evaluations' scores, and a few answers of those that this process made, with a column for each."""
        latest = list(scores.values())[-1]
        # These are pairs, as a reward may be named like one of the other rows.
        keys = [(name, f"rewards/{name}/mean") for name in reward_means(latest)]
        if keys:
            keys += [(f"dataset {label}", f"datasets/{label}/reward") for label in dataset_rewards(latest)]
            keys.append(("total reward", "reward"))
        keys += [(title, key) for title, key in (("teacher KL", "teacher/kl"), ("loss", "loss")) if key in latest]
        rows = [[title, *(number(row.get(key)) for row in scores.values())] for title, key in keys]
        if "completions/mean_length" in latest:
            rows.append(["tokens", *(number(row.get("completions/mean_length"), ".1f") for row in scores.values())])
        show_table(self._console, ["trained on" if latest.get("trained_on") else "held-out", *scores], rows)
        examples = [
            [
                question_of(groups[0].prompt_of(groups[0].episodes[0])),
                *(_on_one_line(group.episodes[0].text) for group in groups),
            ]
            for groups in zip(*(batch.groups[:EXAMPLES_IN_SUMMARY] for batch in batches.values()), strict=True)
        ]
        show_table(self._console, ["prompt", *batches], examples)

    def diagnosis(self, findings: list[Finding], doubts: list[str]) -> None:
        """Findings were printed in full as they came, and by now may be far up the screen."""
        lines = [f"Step {finding.first_step}: {finding.message.split('. ')[0]}." for finding in findings]
        show_section(self._console, "Diagnosis", [*lines, *doubts] or ["No sign of trouble."])
        self._console.print()

    def next_commands(self, folder: Path, spec: ReportSpec) -> None:
        purposes = {}
        if _is_all_in_the_folder(spec.settings["rollout"]["tools"]):
            purposes["chat"] = "talk to it"
        if (spec.settings["test_datasets"] or spec.settings["val_set_size"]) and _is_all_in_the_folder(spec.settings):
            purposes["eval"] = "score it beside the model that it began from"
        if spec.adapter:
            purposes["merge-lora"] = "make one model of the adapter and its base"
        commands = {shlex.join(["rlcli", name, str(folder)]): purpose for name, purpose in purposes.items()}
        width = max(map(len, commands), default=0)
        show_section(self._console, "Next", (f"{line:<{width}}  # {purpose}" for line, purpose in commands.items()))

    def influence(self, history: History) -> None:
        if shares := history.influence():
            self.say(
                f"Share of the advantage: {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}. GRPO "
                f"and GDPO rank {mean_of(history.steps, 'frac_ranked_differently') or 0:.0%} of groups differently."
            )


@contextmanager
def without_library_bars(console: Console) -> Iterator[None]:
    """Keep logs to plain lines. A terminal keeps the bars, since a download can take minutes."""
    with ExitStack() as restore:
        for switch in (datasets.utils.logging, transformers.utils.logging):
            if not console.is_terminal and switch.is_progress_bar_enabled():
                switch.disable_progress_bar()
                restore.callback(switch.enable_progress_bar)
        yield


def silence_this_process() -> None:
    """For all processes but the first, whose notes, warnings and progress bars would only repeat its own."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()


def _is_all_in_the_folder(settings: object) -> bool:
    """The folder's config lacks secrets, and objects from Python."""
    return not any(mark in str(settings) for mark in (HIDDEN, in_memory.PREFIX))


def _score_parts(metrics: Metrics) -> list[tuple[str, int]]:
    """The rewards and the distance from a teacher, as far as the run has them, each with its rank."""
    parts = []
    if means := reward_means(metrics):
        parts += [(f" | reward {number(metrics['reward'])}", 0), (f" ({_listed(means)})", 2)]
    if means and (by_label := dataset_rewards(metrics)):
        parts.append((f" | {_listed(by_label)}", 3))
    if turns := metrics.get("episodes/mean_turns"):
        parts.append((f" | {turns:.1f} turns", 3))
    if failed := metrics.get("episodes/failure_ratio"):
        parts.append((f" | failed {failed:.0%}", 0))
    if "teacher/kl" in metrics:
        parts.append((f" | teacher KL {number(metrics['teacher/kl'])}", 0))
    return parts


def _listed(values: Metrics) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())


def number(value: float | None, style: str = ".3f", missing: str = "-") -> str:
    return missing if value is None else format(value, style)


def question_of(prompt: str | list[Message]) -> str:
    return _on_one_line(prompt if isinstance(prompt, str) else content_as_text(prompt[-1].get("content")))


def _on_one_line(text: str) -> str:
    return shortened(" ".join(text.split()), 160, marker=" ... ")
