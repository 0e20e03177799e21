"""What a step adds up on the device, over micro-batches and then over ranks, to be read in one go."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Totals:
    """Named tensors that are combined by their sum, or by their maximum."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    maxima: dict[str, Tensor] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(_merged(self.sums, other.sums, torch.add), _merged(self.maxima, other.maxima, torch.maximum))

    def prefixed(self, prefix: str) -> "Totals":
        sums = {prefix + name: value for name, value in self.sums.items()}
        maxima = {prefix + name: value for name, value in self.maxima.items()}
        return Totals(sums, maxima)

    def read(
        self, device: torch.device | None = None, gather: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Any]:
        """Return numbers and arrays, with one read from the device. `gather` joins the tensors of all ranks."""
        totals = dict(sorted((self.sums | self.maxima).items()))
        if not totals:
            return {}
        exact = torch.float32 if device is not None and device.type == "mps" else torch.float64
        packed = torch.cat([value.to(device, exact).flatten() for value in totals.values()])
        table = (gather(packed) if gather else packed).cpu().numpy().reshape(-1, len(packed))  # a row for each rank
        reduced = {}
        start = 0
        for name, total in totals.items():
            columns = table[:, start : start + total.numel()]
            start += total.numel()
            value = columns.max(axis=0) if name in self.maxima else columns.sum(axis=0)
            reduced[name] = value if total.dim() else float(value[0])
        return reduced


def _merged(
    first: dict[str, Tensor], second: dict[str, Tensor], combine: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, Tensor]:
    return first | {name: combine(first[name], value) if name in first else value for name, value in second.items()}
