"""Looks at the gradient before an update and at the weights after it, and carries out a skip or a new rate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..monitor.records import RunFacts, StepRecord, Update
from ..monitor.storage import FIRST_VERSION, GUARD_DIR, NON_FINITE_DIR
from ..routing.assembly import weight_of_batch
from ..routing.batches import IS_REHEARSED, Batch
from ..stats.totals import Totals
from . import gradients
from .compat import TRLTrainer
from .distributed import Ranks
from .gradients import GradientMeter
from .weights import local, total_norm

_MOST_SAVED_BATCHES = 10
_STEPS_TO_FIND_A_SCALE = 16  # An fp16 loss scale starts at 2**16, and halves until the gradient fits.
_LISTS_OF_RATES = ("base_lrs", "_last_lr", "min_lrs", "max_lrs")


class UpdateMeter:
    def __init__(self, trainer: TRLTrainer, facts: RunFacts, ranks: Ranks) -> None:
        self._trainer, self._facts, self._settings, self._ranks = trainer, facts, facts.settings, ranks
        self._parameters: list[Any] = []  # those with a gradient
        self._meter: GradientMeter | None = None
        self._stored: dict[str, Any] | None = None  # the meter's state in the checkpoint of a resume
        self._effect = Totals()  # of the latest update
        self._tensors: tuple[int, int] | None = None
        self._saved_batches = 0
        self._has_been_finite = False

    def step_begins(self) -> None:
        trainer, facts = self._trainer, self._facts
        if self._meter is None and not facts.no_gradients:
            facts.no_gradients = gradients.obstacle(trainer.args, trainer.model)
            # In one process the sample serves the checks on the optimizer too.
            if not (facts.no_gradients and trainer._is_sharded):
                self._meter = gradients.meter_for(trainer.args, trainer.model, trainer.optimizer)
        if self._meter is not None:
            if self._stored and not trainer._is_sharded:
                self._meter.load_state_dict(self._stored, self._ranks.device)
                self._stored = None
            self._meter.step_begins(trainer._step % facts.objective.micro_steps_per_batch == 0)

    def state_dict(self) -> dict[str, Any] | None:
        """It takes megabytes, and only steering makes training depend on it. One rank writes it, so not of shards."""
        is_needed = self._settings.adaptive_learning_rate and not self._trainer._is_sharded
        return self._meter.state_dict() if self._meter and is_needed else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._stored = state

    def gradient_totals(self) -> Totals:
        trainer = self._trainer
        groups = [] if trainer.is_deepspeed_enabled else trainer.optimizer.param_groups
        self._parameters = [each for group in groups for each in group["params"] if each.grad is not None]
        norm = -1.0 if trainer._unclipped_norm is None else trainer._unclipped_norm  # An engine may not report it.
        unclipped = local(torch.as_tensor(norm)).detach().reshape(())
        totals = Totals({"gradient": total_norm(each.grad for each in self._parameters)}, {"unclipped": unclipped})
        return totals + self._meter.before_update() if self._meter else totals

    def before_update(
        self, record: StepRecord, totals: dict[str, Any], micro_batches: Sequence[Batch], is_outdated: bool
    ) -> None:
        """With `is_outdated`, the gradient is from before a repair, and is dropped."""
        trainer = self._trainer
        norm = None if totals["unclipped"] < 0 else totals["unclipped"]
        record.logged = replace(record.logged, learning_rate=gradients.current_rate(trainer.optimizer), grad_norm=norm)
        has_taught = record.teaching is not None and record.teaching.solutions > 0
        has_taught |= any(IS_REHEARSED in batch for batch in micro_batches)
        has_tokens = record.loss is not None or has_taught
        if self._meter and not has_taught:  # The solutions' gradient says nothing of the reward.
            weight = weight_of_batch(record.metrics.get("routing/filled", 1.0))
            agreements = gradients.agreement(totals, self._meter.pending())
            record.agreements = [replace(each, drop=each.drop / weight) for each in agreements]
        is_empty = self._settings.group_routing and not has_tokens
        if trainer.is_deepspeed_enabled:
            # Some of its releases report the norm of the step before, where they have skipped this one.
            was_skipped = getattr(trainer.optimizer, "step_was_skipped", False) and not is_empty
            overflowed = was_skipped or not math.isfinite(norm or 0.0)
            record.update = Update(skipped=is_empty, overflowed=self._counts_as_overflow(overflowed, record.step))
            return
        non_finite = not math.isfinite(totals["gradient"])
        if trainer.accelerator.scaler is None:
            update = Update(non_finite, skipped=is_empty or (non_finite and self._settings.skip_non_finite))
        else:
            update = Update(skipped=is_empty, overflowed=self._counts_as_overflow(non_finite, record.step))
        if self._meter and not trainer.is_fsdp_enabled:  # FSDP gives the optimizer tensors of its own.
            self._tensors = self._tensors or count_tensors(trainer.model, trainer.optimizer)
            # Saving and evaluating may round the weights, as some optimizers swap them for an average meanwhile.
            moved = totals["since_update"] / max(totals["by_update"], 0.004 * totals["size"], 1e-30)
            update = replace(update, had_old_gradient=totals["old_gradient"] > 0, moved_between=moved)
            update = replace(update, trainable=self._tensors[0], optimized=self._tensors[1])
        if update.non_finite:
            update = replace(update, saved_batch=self._save(record.step, micro_batches))
        record.update = replace(update, skipped=update.skipped or is_outdated)
        if record.update.skipped:
            trainer.optimizer.zero_grad(set_to_none=True)  # Zeros would still move Adam.

    def after_update(self) -> None:
        self._effect = self._meter.after_update() if self._meter else Totals()

    def finish_record(self, record: StepRecord) -> None:
        assert record.update is not None
        record.metrics["update/skipped"] = float(record.update.skipped)
        if record.update.skipped or self._trainer.is_deepspeed_enabled:
            return
        counts = self._ranks.reduce(Totals({"norm": total_norm(self._parameters)}) + self._effect)
        if not math.isfinite(counts["norm"]):
            spoiled = self._ranks.reduce(count_non_finite(self._parameters, self._ranks.device))
            record.update = replace(record.update, non_finite_weights=spoiled["spoiled"] / spoiled["weights"])
        else:
            rates = record.logged.learning_rate or 0.0, gradients.peak_rate(self._trainer.optimizer)
            record.update = replace(record.update, changed_share=gradients.changed_share(counts, *rates))

    def _counts_as_overflow(self, overflowed: bool, step: int) -> bool:
        self._has_been_finite |= not overflowed
        is_early = step < min(_STEPS_TO_FIND_A_SCALE, self._trainer.state.max_steps)
        finds_a_scale = self._trainer.accelerator.mixed_precision == "fp16" and is_early and not self._has_been_finite
        return overflowed and not finds_a_scale

    def _save(self, step: int, micro_batches: Sequence[Batch]) -> str | None:
        self._saved_batches += 1
        if self._saved_batches > _MOST_SAVED_BATCHES:
            return None
        folder = Path(self._trainer._run_folder, GUARD_DIR, NON_FINITE_DIR, f"step-{step}")
        saved = save_batches(folder / f"rank-{self._ranks.index}.safetensors", micro_batches)
        return str(folder) if any(self._ranks.objects(saved)) else None


def set_peak_rate(trainer: TRLTrainer, rate: float) -> None:
    scale_rate(trainer.optimizer, trainer.lr_scheduler, rate / gradients.peak_rate(trainer.optimizer))


def scale_rate(optimizer: torch.optim.Optimizer, scheduler: Any, factor: float) -> None:
    """The whole schedule keeps its shape. Later checkpoints store it so."""
    for group in optimizer.param_groups:
        group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    _scale_schedule(scheduler, factor)


def _scale_schedule(scheduler: Any, factor: float) -> None:
    own = vars(scheduler)
    own.update({key: [rate * factor for rate in own[key]] for key in _LISTS_OF_RATES if key in own})
    own.update({key: own[key] * factor for key in ("eta_min",) if key in own})
    for inner in [*own.get("_schedulers", ()), *filter(None, [own.get("scheduler")])]:
        _scale_schedule(inner, factor)


def count_tensors(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> tuple[int, int]:
    """Those that are trainable, and how many of them the optimizer holds."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return len(trainable), sum(id(parameter) in held for parameter in trainable)


@torch.no_grad()
def count_non_finite(parameters: Sequence[Any], device: torch.device) -> Totals:
    shards = [local(parameter) for parameter in parameters]
    spoiled = sum((shard.isfinite().logical_not().sum().to(device) for shard in shards), torch.zeros((), device=device))
    return Totals({"spoiled": spoiled, "weights": torch.tensor(sum(shard.numel() for shard in shards))})


def save_batches(path: Path, micro_batches: Sequence[Batch]) -> bool:
    tensors = {
        f"{index}/{key}": value.detach().cpu().contiguous().clone()
        for index, batch in enumerate(micro_batches)
        for key, value in batch.items()
        if isinstance(value, Tensor) and key != "sampling_mask"  # vLLM's candidate sets can take a gigabyte.
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata={"format_version": str(FIRST_VERSION)})
    except (OSError, SafetensorError):
        return False
    return True
