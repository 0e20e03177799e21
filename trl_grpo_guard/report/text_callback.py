"""Sends findings and the verdict to the trackers that take text: TensorBoard and MLflow."""

import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from ..monitor.findings import Finding
from ..monitor.snapshot import Snapshot
from ..monitor.text import printable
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
            self._shield.call(self._own_writer.close)
        self._shield.close()
        self._findings, self._own_writer = [], None

    def _send(self, args: TrainingArguments, state: TrainerState, name: str, text: str) -> None:
        if not state.is_world_process_zero:
            return
        step, text = state.global_step, printable(text)
        if "tensorboard" in self._trackers:
            self._shield.call(lambda: self._to_tensorboard(args, f"guard/{name}", text, step))
        # MLflow knows the active run only in the thread that started it.
        if "mlflow" in self._trackers and (run := self._shield.absorb(lambda: import_module("mlflow").active_run())):
            self._shield.call(
                lambda: import_module("mlflow").log_text(text, f"guard/{name}.txt", run_id=run.info.run_id)
            )

    def _to_tensorboard(self, args: TrainingArguments, tag: str, text: str, step: int) -> None:
        writer = self._writer(args)
        writer.add_text(tag, textwrap.indent(text, "    "), step)  # In Markdown, an indented block is plain text.
        writer.flush()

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
