"""Progress on the console: a line per step, and below them a live bar if it is a terminal."""

import logging
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from statistics import fmean

import datasets
import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from rlcli.reporting.logs import History, mean_of
from rlcli.reporting.metrics import batch_metrics, reward_means
from rlcli.reporting.terminal import say, show_table
from rlcli.system.text import shortened
from rlcli.types import Batch, Metrics, Task

EXAMPLES_IN_SUMMARY = 4


class Display:
    def __init__(self, console: Console, steps: int) -> None:
        self._console = console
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
        self._bar.update(self._task, completed=step, description=f"reward {_shown(metrics['reward'])}, {left}")
        if printed:
            parts = [
                f"step {step:>{len(str(self._steps))}}/{self._steps}",
                _rewards(metrics),
                f"no signal {metrics['frac_reward_zero_std']:4.0%}",
                f"grad norm {_shown(metrics['grad_norm'])}",
                f"KL {_shown(metrics['kl'], '.4f', missing='off')}",
                f"loss {_shown(metrics['loss'], ' .3f')}",
                f"{metrics['tokens_per_second']:.0f} tokens/s",
                left,
            ]
            self.say(" | ".join(parts))

    def evaluation(self, step: int, metrics: Metrics) -> None:
        self.say(f"eval at step {step} | {_rewards(metrics)} | {metrics['completions/mean_length']:.1f} tokens")

    def completions(self, batch: Batch, count: int | None) -> None:
        # One from each group first, so that a few examples show several prompts.
        rows = []
        for number in range(len(batch.sampled[0].episodes)):
            for group in batch.groups:
                episode = group.episodes[number]
                rewards = "\n".join(f"{name} {_shown(score)}" for name, score in episode.rewards.items())
                rows.append([_question(group.task), episode.text, rewards, f"{episode.advantage:.2f}"])
        show_table(self._console, ["prompt", "completion", "rewards", "advantage"], rows[:count])

    def summary(self, evaluations: dict[str, Batch]) -> None:
        """Held-out scores and a few answers, with a column per evaluation."""
        scores = [batch_metrics(batch) for batch in evaluations.values()]
        means = [[name, *(_shown(reward_means(s)[name]) for s in scores)] for name in reward_means(scores[0])]
        total = ["total reward", *(_shown(s["reward"]) for s in scores)]
        tokens = ["tokens", *(_shown(s["completions/mean_length"], ".1f") for s in scores)]
        show_table(self._console, ["held-out", *evaluations], [*means, total, tokens])
        rows = []
        for groups in zip(*(batch.groups[:EXAMPLES_IN_SUMMARY] for batch in evaluations.values()), strict=True):
            rows.append([_question(groups[0].task), *(_on_one_line(group.episodes[0].text) for group in groups)])
        show_table(self._console, ["prompt", *evaluations], rows)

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


def _rewards(metrics: Metrics) -> str:
    each = ", ".join(f"{name} {_shown(mean)}" for name, mean in reward_means(metrics).items())
    return f"reward {_shown(metrics['reward'])} ({each})"


def _shown(value: float | None, style: str = ".3f", missing: str = "-") -> str:
    return missing if value is None else format(value, style)


def _question(task: Task) -> str:
    return _on_one_line(task.prompt if isinstance(task.prompt, str) else str(task.prompt[-1].get("content")))


def _on_one_line(text: str) -> str:
    return shortened(" ".join(text.split()), 160, marker=" ... ")
