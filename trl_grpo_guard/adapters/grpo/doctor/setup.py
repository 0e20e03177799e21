"""Faults that stand in the model and its settings, and that rollouts show only after an update."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from ....core.findings import Finding
from ....core.records import Update
from ..tapped import TappedTrainer


def planned_update(trainer: TappedTrainer) -> Update:
    trainable = {id(parameter) for parameter in trainer.model.parameters() if parameter.requires_grad}
    optimized = None
    if trainer.optimizer is not None and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        optimized = len(trainable & {id(each) for group in trainer.optimizer.param_groups for each in group["params"]})
    return Update(gradient_not_checked="no update was made", trainable=len(trainable), optimized=optimized)


def hidden_faults(trainer: TappedTrainer, step: int) -> Iterator[Finding]:
    if rates := _adapter_dropout(trainer.model):
        name, rate = max(rates.items(), key=lambda item: item[1])
        yield Finding(
            "ratio.dropout",
            "warning",
            step,
            "The adapter has dropout, so the sampler and the trainer will be two different models once it has learned.",
            {"summary": f"{name}={rate:g}. A fresh adapter adds nothing, so no log-prob shows this yet."},
            f"set {name}=0, or disable_all_dropout=True.",
        )
    if trainer.optimizer is None:
        learning_rates = [trainer.args.learning_rate]
    else:
        learning_rates = [group.get("initial_lr", group["lr"]) for group in trainer.optimizer.param_groups]
    if not any(learning_rates):
        message, evidence = "The learning rate is 0, so the weights cannot move.", {"summary": "learning_rate=0."}
        yield Finding("update.no_effect", "warning", step, message, evidence, "set learning_rate above 0.")


def _adapter_dropout(model: torch.nn.Module) -> dict[str, float]:
    return {
        name: part.p
        for layer in model.modules()
        if isinstance(layer, BaseTunerLayer) and not layer.disable_adapters
        for name, by_adapter in layer.named_children()
        for adapter, part in by_adapter.named_children()
        if adapter in layer.active_adapters and isinstance(part, torch.nn.Dropout) and part.p > 0
    }


def copies_of(checks: Sequence[Any], trainer: TappedTrainer) -> list[Any]:
    """So that what a check remembers of a diagnosis is not taken for part of the run."""
    shared = (trainer, trainer.model, trainer.ref_model, trainer.processing_class, trainer.accelerator, trainer.args)
    return [_copy_of(check, {id(each): each for each in shared}) for check in checks]


def _copy_of(value: Any, shared: dict[int, Any], depth: int = 2) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared with the original."""
    with suppress(Exception):
        return copy.deepcopy(value, dict(shared))
    with suppress(Exception):
        if depth and hasattr(value, "__func__"):
            return value.__func__.__get__(_copy_of(value.__self__, shared, depth))
        if depth:
            copied = copy.copy(value)
            vars(copied).update({name: _copy_of(item, shared, depth - 1) for name, item in vars(value).items()})
            return copied
    return value
