"""Looks at the gradient before an optimizer step and at the weights after it, and carries out a skip."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.records import StepRecord, Update
from ...core.settings import RunSettings
from ...core.storage import GUARD_DIR
from ...core.totals import Totals
from ...engine.batches import Batch
from ...engine.updates import decide_on_update
from ..ranks import Ranks
from . import updates
from .tapped import TappedTrainer

_MOST_SAVED_BATCHES = 10


class OptimizerWatch:
    def __init__(self, trainer: TappedTrainer, settings: RunSettings, ranks: Ranks) -> None:
        self._trainer, self._settings, self._ranks = trainer, settings, ranks
        self._parameters: list[Any] = []  # those with a gradient
        self._sample: updates.WeightSample | None = None
        self._tensors: tuple[int, int] | None = None
        self._saved_batches, self._is_near_peak = 0, False
        self.tripwire = updates.Tripwire([])
        self.effect_measured = False

    def gradient_totals(self) -> Totals:
        trainer = self._trainer
        self._parameters = [] if trainer.is_deepspeed_enabled else updates.with_gradients(trainer.optimizer)
        unclipped = updates.as_total(trainer._unclipped_norm)
        return (
            Totals({"gradient": updates.gradient_norm(self._parameters)}, {"unclipped": unclipped})
            + self.tripwire.totals()
        )

    def before_update(self, record: StepRecord, totals: dict[str, Any], micro_batches: Sequence[Batch]) -> None:
        trainer, groups = self._trainer, self._trainer.optimizer.param_groups
        rate = max((float(group["lr"]) for group in groups), default=0.0)
        norm = None if totals["unclipped"] < 0 else totals["unclipped"]
        record.logged = replace(record.logged, learning_rate=rate, grad_norm=norm)
        if trainer.is_deepspeed_enabled:
            is_empty = self._settings.group_routing and record.loss is None
            record.update = Update(skipped=is_empty, gradient_not_checked="DeepSpeed updates inside its backward pass")
            return
        has_scaler = trainer.accelerator.scaler is not None
        update = decide_on_update(totals["gradient"], record.loss is not None, has_scaler, self._settings)
        if not trainer.is_fsdp_enabled:  # FSDP gives the optimizer tensors of its own.
            self._tensors = self._tensors or updates.count_tensors(trainer.model, trainer.optimizer)
            # Saving and evaluating may round the weights, as some optimizers swap them for an average meanwhile.
            moved = totals["since_update"] / max(totals["by_update"], 0.004 * totals["size"], 1e-30)
            update = replace(update, had_old_gradient=totals["old_gradient"] > 0, moved_between=moved)
            self.tripwire = updates.Tripwire(self._parameters)
            update = replace(update, trainable=self._tensors[0], optimized=self._tensors[1])
        record.update = (
            replace(update, saved_batch=self._save(record.step, micro_batches)) if update.non_finite else update
        )
        if update.skipped:
            trainer.optimizer.zero_grad(set_to_none=True)  # Zeros would still move Adam.
            return
        peak = max((float(group.get("initial_lr", group["lr"])) for group in groups), default=0.0)
        is_due = not self.effect_measured or record.step % self._settings.signal_steps == 0
        self._is_near_peak = rate >= peak / 2
        if is_due and rate > 0 and 1e-4 < totals["gradient"] < math.inf:
            self._sample = updates.WeightSample(self._parameters)

    def after_update(self, record: StepRecord) -> None:
        assert record.update is not None
        record.metrics["update/skipped"] = float(record.update.skipped)
        if record.update.skipped or self._trainer.is_deepspeed_enabled:
            return
        totals = Totals({"norm": updates.weights_norm(self._parameters)})
        counts, self._sample = self._ranks.reduce(totals + self._sample.totals() if self._sample else totals), None
        if not math.isfinite(counts["norm"]):
            spoiled = self._ranks.reduce(updates.count_non_finite(self._parameters, self._ranks.device))
            record.update = replace(record.update, non_finite_weights=spoiled["spoiled"] / spoiled["weights"])
        if counts.get("pushed", 0) >= 32 and not record.update.non_finite_weights:
            share = counts["changed"] / counts["pushed"]
            # During warm-up and at the end of a decay, updates are meant to be tiny, so only a large effect counts.
            if self._is_near_peak or share > 0.5:
                self.effect_measured, record.metrics["update/changed_share"] = True, share
                record.update = replace(record.update, changed_share=share)

    def _save(self, step: int, micro_batches: Sequence[Batch]) -> str | None:
        self._saved_batches += 1
        if self._saved_batches > _MOST_SAVED_BATCHES:
            return None
        folder = Path(self._trainer._run_folder, GUARD_DIR, "non_finite", f"step-{step}")
        saved = updates.save_batches(folder / f"rank-{self._ranks.index}.safetensors", micro_batches)
        return str(folder) if any(self._ranks.objects(saved)) else None
