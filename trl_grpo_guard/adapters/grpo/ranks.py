"""What the guard sends between ranks. With one process, nothing is sent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor


class Ranks:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.count: int = accelerator.num_processes
        self.index: int = accelerator.process_index
        self.device: torch.device = accelerator.device

    def my_part(self, rows: int) -> slice:
        share = rows // self.count
        return slice(self.index * share, (self.index + 1) * share)

    def stack(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in order of rank. All must have the same shape."""
        if self.count == 1:
            return rows
        return self._accelerator.gather(torch.from_numpy(rows).to(self.device)).cpu().numpy()

    def objects(self, value: Any) -> list[Any]:
        """One value from each rank."""
        return [value] if self.count == 1 else gather_object([value])

    def reduce(self, totals: Mapping[str, Tensor]) -> dict[str, Any]:
        """Sum over ranks (or take the largest, for a name ending in `_max`) with one collective and one read."""
        exact = torch.float32 if self.device.type == "mps" else torch.float64
        names = sorted(totals)
        packed = torch.cat([totals[name].to(self.device, exact).flatten() for name in names])
        gathered = packed if self.count == 1 else self._accelerator.gather(packed)
        table = gathered.cpu().numpy().reshape(self.count, -1)
        reduced, start = {}, 0
        for name in names:
            columns = table[:, start : (start := start + totals[name].numel())]
            value = columns.max(axis=0) if name.endswith("_max") else columns.sum(axis=0)
            reduced[name] = value if totals[name].dim() else float(value[0])
        return reduced
