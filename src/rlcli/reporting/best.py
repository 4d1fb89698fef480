"""Which evaluation is the best, and whether a run has stopped improving. Both follow from the logs alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcli.config.specs import BestSpec
from rlcli.reporting.findings import checkpoint_steps
from rlcli.reporting.logs import History, Row, is_number
from rlcli.system.errors import UserError, did_you_mean


def key_of(metric: str, row: Row) -> str:
    """A reward's name stands for its mean."""
    for key in (metric, f"rewards/{metric}/mean"):
        if key in row:
            return key
    scores = [key for key in row if key.endswith(("reward", "/mean", "loss", "/kl"))]
    advice = did_you_mean(metric, row) or f" It has {', '.join(f'`{key}`' for key in scores)} and more."
    raise UserError(f"`metric_for_best_model`: an evaluation has no `{metric}`.{advice}")


@dataclass(frozen=True)
class Ranking:
    spec: BestSpec
    history: History
    folder: Path

    @property
    def best(self) -> Row | None:
        """The earliest of equals. Apart from the latest, only an evaluation whose checkpoint is there can be kept."""
        at_hand = {*checkpoint_steps(self.folder), *(row["step"] for row in self.history.evaluations[-1:])}
        sign = 1 if self.spec.greater_is_better else -1
        candidates = (row for row in self._scored() if row["step"] in at_hand)
        return max(candidates, key=lambda row: sign * self.value_of(row), default=None)

    @property
    def kept(self) -> Row | None:
        """The evaluation of the result, if that is chosen by it."""
        return self.best if self.spec.load_best_model_at_end else None

    @property
    def has_stalled(self) -> bool:
        patience, best = self.spec.early_stopping_patience, self.best
        if not patience or not best:
            return False
        return sum(row["step"] > best["step"] for row in self.history.evaluations) >= patience

    def value_of(self, row: Row) -> Any:
        return row.get(self.spec.metric, row.get(f"rewards/{self.spec.metric}/mean"))

    def summary(self, planned_steps: int) -> list[str]:
        best, metric = self.best, f"`{self.spec.metric}`"
        if not best:
            return [f"No evaluation has a value for {metric}, so the result is the last step's model."]
        lines, last = [], self.history.evaluations[-1]
        if self.has_stalled and last["step"] < planned_steps:
            count = self.spec.early_stopping_patience
            lines.append(f"Stopped early at step {last['step']}, as {metric} was no better in {count} evaluation(s).")
        found = f"step {best['step']}, whose {metric} of {self.value_of(best):.4g} was the best"
        if self.spec.load_best_model_at_end:
            lines.append(f"Kept the model of {found}.")
        else:
            lines.append(f"Kept the model of the last step. checkpoint-{best['step']} holds that of {found}.")
        if best["step"] == 0 and last["step"]:
            lines.append("No step improved on the model that they began from.")
        return lines

    def _scored(self) -> list[Row]:
        """A resumed run may have been given other held-out prompts, on which earlier scores say nothing."""
        rows = self.history.evaluations
        return [row for row in rows if row.get("groups") == rows[-1].get("groups") and is_number(self.value_of(row))]
