"""Keeps the guard's work, and users' checks, from moving the random streams of training."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class Streams:
    """Where Python's, NumPy's and torch's random streams stand at this moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and torch's random streams back afterwards. With `seed`, start them afresh."""
    on_cpu = device.type == "cpu"
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        try:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                if not on_cpu:
                    torch.get_device_module(device).manual_seed(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
