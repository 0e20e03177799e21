"""A yardstick for the choice of prompts: it knows each sum's true chance of success, and pays nothing for that."""

import random
from typing import Any

from transformers import TrainerCallback

from trl_grpo_guard.demo.addition import chances_of_success


class Oracle(TrainerCallback):
    """Keeps a row with the chance that its group would be mixed, raised to `sharpness`."""

    def __init__(self, trainer: Any, sharpness: float) -> None:
        self._trainer, self._sharpness = trainer, sharpness
        self._rows, self._chance = trainer.train_dataset.to_list(), random.Random(trainer.args.seed)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        feed = self._trainer._observer.scheduler.feed
        self._next_row, feed.advance = feed.advance, self._next_kept_row

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        right = chances_of_success(model, self._trainer.processing_class, self._rows)
        mixed = 1 - right**args.num_generations - (1 - right) ** args.num_generations
        self._keep = (mixed.clamp(min=0) ** self._sharpness).tolist()

    def _next_kept_row(self) -> int:
        while True:
            position = self._next_row()
            if self._chance.random() < self._keep[position]:
                return position
