"""The time and the peak memory of each step of a run, split into sampling and the rest."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import TrainerCallback
from trl.trainer import utils

from ..common import ON_CUDA, build, train_quietly
from ..speed.step_time import now


@dataclass
class Step:
    """Memory is in MiB, above what was in use when training began."""

    seconds: float = 0.0
    sampling_seconds: float = 0.0
    sampling_memory: float = 0.0
    training_memory: float = 0.0


class _Meter(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._floor = self._began = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        gc.collect()
        self._floor = _start_a_peak()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(Step())
        _start_a_peak()
        self._began = now()

    def around(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*args: Any, **kwargs: Any) -> Any:
            start = now()
            generated = generate(*args, **kwargs)
            self.steps[-1].sampling_seconds += now() - start
            self.steps[-1].sampling_memory = _peak() - self._floor
            _start_a_peak()
            return generated

        return measured

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            self.steps[-1].seconds, self.steps[-1].training_memory = now() - self._began, _peak() - self._floor


def _start_a_peak() -> float:
    """Return the memory in use."""
    if ON_CUDA:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak()


def _peak() -> float:
    if ON_CUDA:
        return torch.cuda.max_memory_allocated() / 2**20
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def _head_as_on_a_gpu() -> Iterator[None]:
    """There TRL's head skips the prompt. Left as it is on a CPU, stock would be slower than its users find it."""
    has_triton = utils._use_triton

    def skips_the_prompt(device: torch.device) -> bool:
        return sys._getframe(1).f_code.co_name == "_fused_forward" or has_triton(device)

    with patch.object(utils, "_use_triton", skips_the_prompt):
        yield


def measure(stock: bool, **options: Any) -> list[Step]:
    meter, trainer = _Meter(), build(stock=stock, **options)
    trainer.add_callback(meter)
    trainer._generate = meter.around(trainer._generate)
    if stock:
        with _head_as_on_a_gpu():
            train_quietly(trainer)
    else:
        train_quietly(trainer)
    return meter.steps
