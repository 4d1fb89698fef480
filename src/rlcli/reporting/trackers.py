"""Copies of the metrics for TensorBoard and Weights & Biases. A tracker that fails is dropped, and training goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from rlcli.config.specs import ReportSpec
from rlcli.reporting.logs import TENSORBOARD_EVENTS, WANDB_RUN_ID, History, Row, is_number
from rlcli.system.errors import first_line
from rlcli.system.secrets import Secrets

log = logging.getLogger(__name__)

Section = Literal["train", "eval"]


class TensorBoard:
    """Its files are written anew from the logs on resuming, so that each step appears once."""

    def __init__(self, folder: Path, history: History) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        for events in folder.glob(TENSORBOARD_EVENTS):
            events.unlink()
        self._writer = SummaryWriter(folder / Path(TENSORBOARD_EVENTS).parent, flush_secs=10, filename_suffix=".rlcli")
        for row in history.steps:
            self.log("train", row)
        for row in history.evaluations:
            self.log("eval", row)

    def log(self, section: Section, row: Row) -> None:
        for name, value in _scalars(section, row).items():
            self._writer.add_scalar(name, value, row["step"])

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """W&B's own step may only grow, but a resumed run goes back, so the charts use STEP as their x-axis."""

    STEP = "train/global_step"

    def __init__(self, folder: Path, spec: ReportSpec) -> None:
        import wandb

        assert spec.wandb
        stored = folder / WANDB_RUN_ID
        run_id = spec.wandb["run_id"] or (stored.read_text().strip() if stored.exists() else uuid4().hex[:12])
        stored.parent.mkdir(exist_ok=True)
        stored.write_text(run_id)
        self._run: Any = wandb.init(
            **{key: spec.wandb[key] for key in ("project", "entity", "name", "mode")},
            id=run_id,
            resume="allow",
            dir=folder,
            config=spec.settings,
            # The command line and the console may hold secrets or the user's data.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True, init_timeout=60, login_timeout=60),
        )
        self._run.define_metric("*", step_metric=self.STEP)

    def log(self, section: Section, row: Row) -> None:
        self._run.log(_scalars(section, row) | {self.STEP: row["step"]})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class Trackers:
    def __init__(self, folder: Path, spec: ReportSpec, history: History) -> None:
        self._trackers: dict[str, TensorBoard | WeightsAndBiases] = {}
        if spec.use_tensorboard:
            with self._guarding("tensorboard"):
                self._trackers["tensorboard"] = TensorBoard(folder, history)
        if spec.wandb:
            with self._guarding("wandb"):
                self._trackers["wandb"] = WeightsAndBiases(folder, spec)

    def log(self, section: Section, row: Row) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._guarding(name):
                tracker.log(section, row)

    def close(self, has_failed: bool) -> None:
        for name in list(self._trackers):
            with self._guarding(name):
                self._trackers.pop(name).close(has_failed)

    @contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, the run matters more.
            self._trackers.pop(name, None)
            advice = f" Run `pip install {name}`." if isinstance(error, ImportError) else ""
            log.warning(f"Going on without {name}: {first_line(error)}.{advice} metrics.jsonl has every value.")


def _scalars(section: Section, row: Row) -> dict[str, float]:
    row = Secrets.known().without_keys(row)  # Rewards choose some of the names.
    return {f"{section}/{name}": value for name, value in row.items() if name != "step" and is_number(value)}
