"""A fault to plant in a run."""

from typing import Any

from transformers import TrainerCallback


class Accident(TrainerCallback):
    """Three updates at 100 times the rate. It happens once, as a bad batch or a hardware fault would."""

    def __init__(self, after: int) -> None:
        self._first, self._updates = after + 1, 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._updates += 1
        for group in kwargs["optimizer"].param_groups if 0 <= self._updates - self._first < 3 else ():
            group["lr"] *= 100
