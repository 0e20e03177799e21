"""Scores a batch with the policy or the reference, through TRL's own forward pass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import use_adapter

from .batches import Batch


@functools.cache
def _scoring_parameters() -> frozenset[str]:
    return frozenset(inspect.signature(GRPOTrainer._get_per_token_logps_and_entropies).parameters)


def extra_inputs(batch: Batch) -> Batch:
    """Images, token types and vLLM's candidate sets."""
    return {key: value for key, value in batch.items() if key in _scoring_parameters()}


@torch.no_grad()
def score(trainer: Any, batch: Batch, model: Any = None) -> Tensor:
    return trainer._get_per_token_logps_and_entropies(
        trainer.model if model is None else model,
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        batch["completion_ids"].size(1),
        batch_size=trainer.args.per_device_train_batch_size,
        **extra_inputs(batch),
    )[0]


def score_reference(trainer: Any, batch: Batch) -> Tensor:
    if trainer.ref_model is not None:
        return score(trainer, batch, trainer.ref_model)
    adapted = trainer.accelerator.unwrap_model(trainer.model)
    with use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
        return score(trainer, batch)


def with_positions(model: Callable[..., Any]) -> Callable[..., Any]:
    """Count positions from each row's first real token, as `generate` does."""

    def forward(attention_mask: Tensor, **inputs: Any) -> Any:
        position_ids = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        return model(attention_mask=attention_mask, position_ids=position_ids, **inputs)

    return forward
