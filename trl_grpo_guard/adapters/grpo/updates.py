"""Looks at gradients and weights around an optimizer step."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...core.storage import FIRST_VERSION
from ...core.totals import Totals
from ...engine.batches import Batch

_SAMPLED_TENSORS = 48
_SAMPLED_WEIGHTS = 8192
_SMALLEST_GRADIENT = 1e-7  # Near Adam's epsilon, even a sound update is rounded away.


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
def fingerprint(model: torch.nn.Module) -> list[Any]:
    """Equal for equal weights. It starts with their dtype, as weights that were cast cannot be compared."""
    parameters = list(model.parameters())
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
