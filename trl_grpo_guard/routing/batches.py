"""Row operations on TRL's batch dicts: prompts are padded on the left, and all that follows on the right."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..stats.totals import Totals

Batch = dict[str, Any]

# The guard's own keys. TRL shuffles and splits them with the rest, but does not trim them.
ROW = "guard_row"
SAMPLER_LOGPS = "guard_sampler_logps"
TRAINER_LOGPS = "guard_trainer_logps"
STEP_ADVANTAGES = "guard_step_advantages"
LOSS_WEIGHT = "guard_loss_weight"
SOLUTION_WEIGHT = "guard_solution_weight"  # Only a batch of solutions has it, and that has no rollouts.
GROUP, MERIT = "guard_group", "guard_merit"
IS_REHEARSED = "guard_is_rehearsed"  # Those solutions are the model's own earlier successes.
CANDIDATES = "guard_candidates"  # In place of `sampling_mask`: a list, with None for the rows that were not kept.

# All that it takes to compare a sampler with a trainer.
TEXT = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", SAMPLER_LOGPS, TRAINER_LOGPS)

_WHOLE_SEQUENCE = ("token_type_ids", "mm_token_type_ids")


class Collectives(Protocol):
    """What is needed of the processes that train together."""

    count: int
    index: int
    device: torch.device

    def my_part(self, rows: int) -> slice: ...

    def objects(self, value: Any) -> list[Any]: ...

    def reduce(self, totals: Totals) -> dict[str, Any]: ...


def loss_mask(batch: Batch) -> Tensor:
    """Return the mask of the model's own tokens, which leaves out padding and tools' replies."""
    mask = batch["completion_mask"].bool()
    return mask & batch["tool_mask"].bool() if "tool_mask" in batch else mask


def advantages_of(batch: Batch, width: int) -> Tensor:
    """Return (rows, 1), or where each token has an advantage of its own, those of the first `width`."""
    return batch["advantages"].reshape(len(batch["advantages"]), -1)[:, :width]


def without_padding(batch: Batch, part: str) -> list[list[int]]:
    """Return the ids of each row's "prompt" or "completion"."""
    return [ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]


def padded(rows: Sequence[list[int]], fill: int = 0, side: str = "right") -> Tensor:
    """`pad_sequence` would need a tensor for each row, which takes longer than the padding."""
    width = max(map(len, rows))
    fillers = [[fill] * (width - len(row)) for row in rows]
    full = [row + filler if side == "right" else filler + row for row, filler in zip(rows, fillers, strict=True)]
    return torch.from_numpy(np.array(full, dtype=np.int64))


def padded_prompts(prompts: Sequence[list[int]], pad_id: int) -> Batch:
    masks = [[1] * len(ids) for ids in prompts]
    return {"prompt_ids": padded(prompts, pad_id, "left"), "prompt_mask": padded(masks, side="left")}


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """Return how many tokens the two start with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def rounded_up(count: int, multiple: int) -> int:
    return multiple * math.ceil(count / multiple)


def concatenate(batches: Sequence[Batch], pad_id: int) -> Batch:
    """Join the rows of batches that may differ in width and in keys. Scalars are dropped, unless there is one batch."""
    if len(batches) == 1:
        return batches[0]
    fills: dict[str, float] = {
        "prompt_ids": pad_id,
        "completion_ids": pad_id,
        "tool_mask": 1,
        "sampling_mask": -1,
        SAMPLER_LOGPS: math.nan,
        TRAINER_LOGPS: math.nan,
    }
    prompt_width = max(batch["prompt_ids"].size(1) for batch in batches)
    joined: Batch = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        example = next(batch[key] for batch in batches if key in batch)
        if isinstance(example, list):  # each row's images, or their count
            blank = None if key == "images" else 0
            joined[key] = [item for batch in batches for item in batch.get(key, [blank] * len(batch["prompt_ids"]))]
        elif example.dim():
            fill = fills.get(key, 0)
            parts = [_padded_on_the_left(batch, key, example, prompt_width, fill) for batch in batches]
            shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
            joined[key] = torch.cat([_padded_on_the_right(part, shape, fill) for part in parts])
    return joined


def _padded_on_the_left(batch: Batch, key: str, example: Tensor, prompt_width: int, fill: float) -> Tensor:
    """Return `batch[key]` with its prompts at `prompt_width`. A missing key is made up after `example`."""
    prompts, completions = batch["prompt_ids"], batch["completion_ids"]
    if key in batch:
        part = batch[key]
    elif key in _WHOLE_SEQUENCE:
        part = example.new_zeros(len(prompts), prompts.size(1) + completions.size(1))
    elif key == "tool_mask":
        part = example.new_full(completions.shape, fill)
    else:  # A round with no images has none of their keys.
        part = example[:0]
    if key.startswith("prompt_") or key in _WHOLE_SEQUENCE:
        return pad(part, (prompt_width - prompts.size(1), 0), value=fill)
    return part


def _padded_on_the_right(part: Tensor, shape: list[int], fill: float) -> Tensor:
    """Pad each row to `shape`."""
    widths: list[int] = []
    for size, own in zip(shape, part.shape[1:], strict=True):
        widths = [0, size - own, *widths]  # `pad` starts from the last dimension.
    return pad(part, widths, value=fill) if any(widths) else part


def moved_to(batch: Batch, device: torch.device | str) -> Batch:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
