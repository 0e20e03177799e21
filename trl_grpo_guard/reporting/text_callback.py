"""Sends findings and the verdict to the trackers that take text: TensorBoard and MLflow."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from ..core.findings import Finding
from ..core.snapshot import Snapshot
from ..core.text import printable
from .shield import Shield


class GuardTextCallback(TrainerCallback):
    """Args:
    beside: The trainer's callbacks, whose TensorBoard run is used. With none, the text gets a run of its own.
    """

    def __init__(self, trackers: Sequence[str], beside: Sequence[TrainerCallback] = ()) -> None:
        self._trackers, self._beside = trackers, beside
        self._shield = Shield("TensorBoard or MLflow")
        self._findings: list[str] = []
        self._own_writer: Any = None

    def on_finding(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        finding: Finding = kwargs["finding"]
        self._findings.append(str(finding if getattr(args, "log_completions", False) else finding.without_text()))
        self._send(args, state, "findings", "\n\n".join(self._findings))

    def on_snapshot(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        snapshot: Snapshot = kwargs["snapshot"]
        self._send(args, state, "verdict", str(snapshot.verdict))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._own_writer is not None:
            with self._shield.absorbing():
                self._own_writer.close()
        self._findings, self._own_writer = [], None

    def _send(self, args: TrainingArguments, state: TrainerState, name: str, text: str) -> None:
        if not state.is_world_process_zero:
            return
        if "tensorboard" in self._trackers:
            with self._shield.absorbing():
                writer = self._writer(args)
                # TensorBoard reads Markdown, in which an indented block is plain text.
                writer.add_text(f"guard/{name}", textwrap.indent(printable(text), "    "), state.global_step)
                writer.flush()
        if "mlflow" in self._trackers:
            with self._shield.absorbing():
                import mlflow

                if mlflow.active_run():
                    mlflow.log_text(printable(text), f"guard/{name}.txt")

    def _writer(self, args: TrainingArguments) -> Any:
        theirs = next((each for each in self._beside if isinstance(each, TensorBoardCallback)), None)
        if theirs is not None and theirs.tb_writer is not None:
            return theirs.tb_writer
        if self._own_writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._own_writer = SummaryWriter(
                (theirs and theirs.logging_dir) or Path(str(args.output_dir), "runs", "guard")
            )
        return self._own_writer
