"""Cheap questions about a model's weights: their norm, their size on disk, and whether they are the same as others."""

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

_SAMPLED_TENSORS = 48
_WHOLE_TENSOR, _SAMPLED_ROWS = 2**16, 4  # A tensor with more weights is compared with a file in a few rows.
_OTHER_FILES = 2**24  # bytes, for the tokenizer and the logs of a checkpoint


def local(tensor: Any) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def total_norm(tensors: Iterable[Any]) -> Tensor:
    """Of this rank's shards, in one pass. It is not finite when an element is not, and seldom otherwise."""
    return torch.nn.utils.get_total_norm([local(tensor) for tensor in tensors])


def is_finite(model: torch.nn.Module) -> bool:
    return all(local(parameter).isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


def size_in_bytes(parameters: Iterable[Any]) -> int:
    """On all ranks together."""
    return sum(getattr(each, "ds_numel", each.numel()) * each.element_size() for each in parameters)


def bytes_to_save(model: torch.nn.Module, with_optimizer: bool) -> int:
    """A little more than a save takes. Adam has two numbers for each trained weight, and DeepSpeed one more."""
    trained = [each for each in model.parameters() if each.requires_grad]
    size = size_in_bytes(trained if getattr(model, "peft_config", None) else model.parameters())
    if with_optimizer:
        size += 12 * sum(getattr(each, "ds_numel", each.numel()) for each in trained)
    return size + _OTHER_FILES


@torch.no_grad()
def fingerprint(parameters: Sequence[Any]) -> list[Any]:
    """Equal for equal weights. It starts with their dtype, as weights that were cast cannot be compared."""
    chosen = parameters[:: len(parameters) // _SAMPLED_TENSORS + 1]
    samples = [each.reshape(-1)[:: each.numel() // 256 | 1].cpu().float().numpy().tobytes() for each in chosen]
    return [str(parameters[0].dtype), zlib.crc32(b"".join(samples))]


def same_but_for_rounding(first: Tensor, second: Tensor) -> bool:
    """Whether they differ by no more than loading one of them in 16 bits would make them."""
    if first.shape != second.shape:
        return False
    if first.is_meta or second.is_meta:  # It is offloaded, and cannot be read here.
        return True
    second = second.to(first.device)
    if not first.is_floating_point():
        return torch.equal(first, second.to(first.dtype))
    dtypes = (first.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(first.to(dtype), second.to(dtype)) for dtype in dtypes)


def stored_tensors(name: str, revision: str | None = None) -> dict[str, Any]:
    """Unread slices by name, of a folder or of a model in the Hub's cache. Nothing is downloaded."""

    def find(file: str) -> Path | None:
        with suppress(OSError, ValueError):
            return Path(str(cached_file(name, file, revision=revision, local_files_only=True)))
        return None

    single, index = (find(SAFE_WEIGHTS_NAME), find(SAFE_WEIGHTS_INDEX_NAME)) if name else (None, None)
    paths = [single] if single else []
    if index and not single:
        paths = [index.with_name(shard) for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
    return tensors_in(paths)


def tensors_in(paths: Iterable[Path]) -> dict[str, Any]:
    """Unread slices by name, of those of the safetensors files that exist."""
    files = [safe_open(path, framework="pt") for path in paths if path.is_file()]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def differs_from_stored(weights: Tensor, stored: Any, exactly: bool = False) -> bool:
    """`stored` is a value of `stored_tensors`. With `exactly`, only the cast to its own dtype is allowed for."""
    if list(weights.shape) != stored.get_shape():
        return True
    if not weights.dim():
        return False
    rows = np.linspace(0, len(weights) - 1, _SAMPLED_ROWS, dtype=int).tolist()
    places = [slice(None)] if weights.numel() <= _WHOLE_TENSOR else [slice(row, row + 1) for row in rows]
    pairs = ((weights[place].detach().cpu(), stored[place]) for place in places)
    if exactly:
        return not all(torch.equal(ours.to(theirs.dtype), theirs) for ours, theirs in pairs)
    return not all(same_but_for_rounding(ours, theirs) for ours, theirs in pairs)


def has_weights_of(model: torch.nn.Module, checkpoint: Path | None) -> bool:
    stored = stored_tensors(str(checkpoint)) if checkpoint else {}
    pairs = [(weights, stored[name]) for name, weights in model.named_parameters() if name in stored]
    return bool(pairs) and not any(differs_from_stored(*pair) for pair in pairs)
