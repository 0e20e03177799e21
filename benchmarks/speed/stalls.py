"""Counts, for a step on two ranks, what stalls a GPU: reads of a tensor by the host, and collectives.

`generate` is left out of the reads, as it makes several for each token on both sides, and the guard adds none there.
"""

import json
import os
from collections import Counter
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from ..common import build, train_quietly
from . import cases

_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__"}
STEPS = 4
counts: Counter[str] = Counter()


class Reads(TorchFunctionMode):
    paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts["reads"] += function.__name__ in _READS and not self.paused
        return function(*args, **kwargs or {})


class Collectives(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts["collectives"] += function.namespace == "c10d"
        return function(*args, **kwargs or {})


class Marks(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[Counter[str]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(counts.copy())


def count(**options: Any) -> dict[str, float]:
    marks, reads = Marks(), Reads()
    trainer = build(max_steps=STEPS + 2, ddp_backend="gloo", callbacks=[marks], **cases.tiniest() | options)
    generate, step = trainer.model.generate, torch.optim.AdamW.step

    def unread(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            with patch.object(reads, "paused", True):
                return function(*args, **kwargs)

        return call

    trainer.model.generate = unread(generate)
    with reads, Collectives(), patch.object(torch.optim.AdamW, "step", unread(step)):
        train_quietly(trainer)
    # The least, as a snapshot is taken by the clock, and reads only tensors that are on the host already.
    steps = [after - before for before, after in pairwise(marks.marks[1:])]
    return {name: min(step[name] for step in steps) for name in steps[0]}


if __name__ == "__main__":
    results = {
        "stock": count(stock=True),
        "watching": count(),
        "routing": count(group_routing=True, refill_rounds=0, adaptive_beta=True),
        "stock, accumulating 4": count(stock=True, gradient_accumulation_steps=4),
        "watching, accumulating 4": count(gradient_accumulation_steps=4),
    }
    if os.environ["RANK"] == "0":
        print(json.dumps(results))
    torch.distributed.destroy_process_group()
