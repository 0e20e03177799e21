"""Looks at the gradient before an optimizer step and at the weights after it, and carries out a skip."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...core.records import StepRecord, Update
from ...core.settings import RunSettings
from ...core.storage import FIRST_VERSION, GUARD_DIR
from ...core.totals import Totals
from ...engine.batches import Batch
from ..ranks import Ranks
from .seams import TRLTrainer

_MOST_SAVED_BATCHES = 10
_SAMPLED_TENSORS = 48
_SAMPLED_WEIGHTS = 8192
_SMALLEST_GRADIENT = 1e-7  # Near Adam's epsilon, even a sound update is rounded away.


def decide_on_update(gradient_norm: float, has_tokens: bool, has_scaler: bool, settings: RunSettings) -> Update:
    non_finite = not math.isfinite(gradient_norm) and not has_scaler
    nothing_left = settings.group_routing and not has_tokens
    return Update(
        non_finite,
        skipped=nothing_left or (non_finite and settings.skip_non_finite),
        gradient_not_checked="the fp16 scaler skips non-finite updates itself" if has_scaler else "",
    )


class OptimizerWatch:
    def __init__(self, trainer: TRLTrainer, settings: RunSettings, ranks: Ranks) -> None:
        self._trainer, self._settings, self._ranks = trainer, settings, ranks
        self._parameters: list[Any] = []  # those with a gradient
        self._sample: WeightSample | None = None
        self._tensors: tuple[int, int] | None = None
        self._saved_batches, self._is_near_peak = 0, False
        self.tripwire = Tripwire([])
        self.effect_measured = False

    def gradient_totals(self) -> Totals:
        trainer = self._trainer
        self._parameters = [] if trainer.is_deepspeed_enabled else with_gradients(trainer.optimizer)
        unclipped = as_total(trainer._unclipped_norm)
        return Totals({"gradient": gradient_norm(self._parameters)}, {"unclipped": unclipped}) + self.tripwire.totals()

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
            self._tensors = self._tensors or count_tensors(trainer.model, trainer.optimizer)
            # Saving and evaluating may round the weights, as some optimizers swap them for an average meanwhile.
            moved = totals["since_update"] / max(totals["by_update"], 0.004 * totals["size"], 1e-30)
            update = replace(update, had_old_gradient=totals["old_gradient"] > 0, moved_between=moved)
            self.tripwire = Tripwire(self._parameters)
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
            self._sample = WeightSample(self._parameters)

    def after_update(self, record: StepRecord) -> None:
        assert record.update is not None
        record.metrics["update/skipped"] = float(record.update.skipped)
        if record.update.skipped or self._trainer.is_deepspeed_enabled:
            return
        totals = Totals({"norm": weights_norm(self._parameters)})
        counts, self._sample = self._ranks.reduce(totals + self._sample.totals() if self._sample else totals), None
        if not math.isfinite(counts["norm"]):
            spoiled = self._ranks.reduce(count_non_finite(self._parameters, self._ranks.device))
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
        saved = save_batches(folder / f"rank-{self._ranks.index}.safetensors", micro_batches)
        return str(folder) if any(self._ranks.objects(saved)) else None


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def with_gradients(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def gradient_norm(parameters: Iterable[Any]) -> Tensor:
    """Of this rank's shards, in one pass. It is finite exactly when they all are."""
    return torch.nn.utils.get_total_norm([_local(parameter.grad) for parameter in parameters])


def as_total(norm: Tensor | float | None) -> Tensor:
    """The trainer's own gradient norm, which an engine may not report."""
    return torch.tensor(-1.0) if norm is None else _local(torch.as_tensor(norm)).detach().reshape(())


def count_tensors(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> tuple[int, int]:
    """Those that are trainable, and how many of them the optimizer holds."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return len(trainable), sum(id(parameter) in held for parameter in trainable)


@torch.no_grad()
def weights_norm(parameters: Iterable[Any]) -> Tensor:
    """Of this rank's shards. It is not finite when a weight is not, and seldom otherwise."""
    return torch.nn.utils.get_total_norm([_local(parameter) for parameter in parameters])


def is_finite(model: torch.nn.Module) -> bool:
    return all(_local(parameter).isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


@torch.no_grad()
def count_non_finite(parameters: Sequence[Any], device: torch.device) -> Totals:
    shards = [_local(parameter) for parameter in parameters]
    spoiled = sum((shard.isfinite().logical_not().sum().to(device) for shard in shards), torch.zeros((), device=device))
    return Totals({"spoiled": spoiled, "weights": torch.tensor(sum(shard.numel() for shard in shards))})


@torch.no_grad()
def fingerprint(parameters: Sequence[Any]) -> list[Any]:
    """Equal for equal weights. It starts with their dtype, as weights that were cast cannot be compared."""
    chosen = parameters[:: len(parameters) // _SAMPLED_TENSORS + 1]
    samples = [each.reshape(-1)[:: each.numel() // 256 | 1].cpu().float().numpy().tobytes() for each in chosen]
    return [str(parameters[0].dtype), zlib.crc32(b"".join(samples))]


class WeightSample:
    """A few thousand weights from before an update, to count how many it changes."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = parameters[:: len(parameters) // _SAMPLED_TENSORS + 1]
        self._stride = sum(_local(parameter).numel() for parameter in self._parameters) // _SAMPLED_WEIGHTS | 1
        self._before = self._read(self._parameters)
        self._pushed = self._read([parameter.grad for parameter in self._parameters]).abs() > _SMALLEST_GRADIENT

    def totals(self) -> Totals:
        changed = self._read(self._parameters) != self._before
        return Totals({"pushed": self._pushed.sum(), "changed": (changed & self._pushed).sum()})

    def _read(self, tensors: Sequence[Any]) -> Tensor:
        return _sampled([_local(tensor) for tensor in tensors], lambda size: self._stride)


def save_batches(path: Path, micro_batches: Sequence[Batch]) -> bool:
    tensors = {
        f"{index}/{key}": value.detach().cpu().contiguous().clone()
        for index, batch in enumerate(micro_batches)
        for key, value in batch.items()
        if isinstance(value, Tensor)
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata={"format_version": str(FIRST_VERSION)})
    except (OSError, SafetensorError):
        return False
    return True


class Tripwire:
    """A few weights and their gradients, watched from one update to the next."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = [parameters[len(parameters) // 2], parameters[-1]] if parameters else []
        self._before = self._after = self._read(self._parameters)
        self._old_gradient = torch.zeros(())

    def updated(self) -> None:
        self._after = self._read(self._parameters)

    def step_begins(self) -> None:
        self._old_gradient = self._read([each.grad for each in self._parameters if each.grad is not None]).abs().sum()

    def totals(self) -> Totals:
        by_update, since = (
            (end - start).abs().sum()
            for start, end in ((self._before, self._after), (self._after, self._read(self._parameters)))
        )
        return Totals(
            {
                "by_update": by_update,
                "since_update": since,
                "size": self._after.abs().sum(),
                "old_gradient": self._old_gradient,
            }
        )

    def _read(self, tensors: Sequence[Any]) -> Tensor:
        return _sampled([_local(tensor) for tensor in tensors], lambda size: size // 512 | 1)


def _sampled(tensors: Sequence[Tensor], stride: Callable[[int], int]) -> Tensor:
    parts = [tensor.detach().reshape(-1)[:: stride(tensor.numel())].float() for tensor in tensors]
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.zeros(0)
