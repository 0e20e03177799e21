"""Scores a batch with the policy or the reference, through TRL's own forward pass."""

import functools
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import split_pixel_values_by_grid, unsplit_pixel_values_by_grid, use_adapter

from ...engine.batches import Batch
from .tapped import TappedTrainer


@functools.cache
def _scoring_parameters() -> frozenset[str]:
    return frozenset(inspect.signature(GRPOTrainer._get_per_token_logps_and_entropies).parameters)


def extra_inputs(batch: Batch) -> Batch:
    """Images, token types and vLLM's candidate sets."""
    return {key: value for key, value in batch.items() if key in _scoring_parameters()}


def select(batch: Batch, rows: Sequence[int]) -> Batch:
    """Some rows, with their images. What describes the whole batch is dropped."""
    index = torch.tensor(rows, dtype=torch.long)
    chosen = {
        key: [value[row] for row in rows] if isinstance(value, list) else value[index]
        for key, value in split_pixel_values_by_grid(batch).items()
        if isinstance(value, list) or value.dim()
    }
    return unsplit_pixel_values_by_grid(chosen)


@torch.no_grad()
def score(trainer: TappedTrainer, batch: Batch, model: torch.nn.Module | None = None) -> Tensor:
    return trainer._get_per_token_logps_and_entropies(
        trainer.model if model is None else model,
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        batch["completion_ids"].size(1),
        batch_size=trainer.args.per_device_train_batch_size,
        **extra_inputs(batch),
    )[0]


def score_reference(trainer: TappedTrainer, batch: Batch) -> Tensor:
    if trainer.ref_model is not None:
        return score(trainer, batch, trainer.ref_model)
    adapted = trainer.accelerator.unwrap_model(trainer.model)
    with use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
        return score(trainer, batch)
