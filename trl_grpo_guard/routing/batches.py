"""Row operations on TRL's batch dicts: prompts are padded on the left, and all that follows on the right."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Batch = dict[str, Any]

# The guard's own keys. TRL shuffles and splits them with the rest, but does not trim them.
ROW = "guard_row"
SAMPLER_LOGPS = "guard_sampler_logps"
TRAINER_LOGPS = "guard_trainer_logps"
STEP_ADVANTAGES = "guard_step_advantages"
LOSS_WEIGHT = "guard_loss_weight"

# All that it takes to compare a sampler with a trainer.
TEXT = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", SAMPLER_LOGPS, TRAINER_LOGPS)

_WHOLE_SEQUENCE = ("token_type_ids", "mm_token_type_ids")


def loss_mask(batch: Batch) -> Tensor:
    mask = batch["completion_mask"].bool()
    return mask & batch["tool_mask"].bool() if "tool_mask" in batch else mask


def concatenate(batches: Sequence[Batch], pad_id: int) -> Batch:
    if len(batches) == 1:
        return batches[0]
    fills = {"prompt_ids": pad_id, "completion_ids": pad_id, "tool_mask": 1, "sampling_mask": -1}
    fills |= {SAMPLER_LOGPS: math.nan, TRAINER_LOGPS: math.nan}  # type: ignore[dict-item]
    prompt_width = max(batch["prompt_ids"].size(1) for batch in batches)
    joined: Batch = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        example = next(batch[key] for batch in batches if key in batch)
        if isinstance(example, list):  # each row's images, or their count
            blank = None if key == "images" else 0
            joined[key] = [item for batch in batches for item in batch.get(key, [blank] * len(batch["prompt_ids"]))]
        elif example.dim():
            parts = [_aligned(batch, key, example, prompt_width, fills.get(key, 0)) for batch in batches]
            sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
            joined[key] = torch.cat([_grown(part, sizes, fills.get(key, 0)) for part in parts])
    return joined


def _aligned(batch: Batch, key: str, example: Tensor, prompt_width: int, fill: float) -> Tensor:
    prompts, completions = batch["prompt_ids"], batch["completion_ids"]
    if key in batch:
        part = batch[key]
    elif key in _WHOLE_SEQUENCE:
        part = example.new_zeros(len(prompts), prompts.size(1) + completions.size(1))
    else:  # A round with no images has none of their keys.
        part = example.new_full(completions.shape, fill) if key == "tool_mask" else example[:0]
    if key.startswith("prompt_") or key in _WHOLE_SEQUENCE:
        return pad(part, (prompt_width - prompts.size(1), 0), value=fill)
    return part


def _grown(part: Tensor, sizes: list[int], fill: float) -> Tensor:
    widths = [width for size, own in zip(sizes[::-1], part.shape[:0:-1], strict=True) for width in (0, size - own)]
    return pad(part, widths, value=fill) if any(widths) else part


def moved_to(batch: Batch, device: torch.device | str) -> Batch:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
