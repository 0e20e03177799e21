"""Keeps a few well-rewarded rollouts of each recent step, to ask later whether the policy would still write them."""

from collections import deque

import numpy as np
import torch

from ...core.containment import Failures, attempt
from ...engine import batches
from ...engine.batches import TRAINER_LOGPS, Batch
from ..randomness import own_randomness
from ..ranks import Ranks
from . import scoring
from .isolation import in_mode
from .tapped import TappedTrainer

_ROWS, _STEPS = 4, 16
_INTACT = 0.5  # of their probability
_DRIFT_PER_TOKEN = 0.005  # Ordinary updates and rounding move a long completion's log-prob by this much.


class Recall:
    def __init__(self, trainer: TappedTrainer, ranks: Ranks, failures: Failures) -> None:
        self._trainer, self._ranks, self._failures = trainer, ranks, failures
        self._kept: deque[tuple[int, Batch]] = deque(maxlen=_STEPS)

    def keep(self, step: int, batch: Batch, rewards: np.ndarray) -> None:
        """`rewards` has one for each row of this rank's batch."""
        best = np.argsort(-np.nan_to_num(rewards, nan=-np.inf), kind="stable")[:_ROWS].tolist()
        self._kept.append((step, batches.moved_to(scoring.select(batch, best), "cpu")))

    def __call__(self, step: int) -> float | None:
        """Every rank calls this at the same step, and gets the same answer."""
        rows = next((rows for kept_at, rows in reversed(self._kept) if kept_at <= step), None)
        if rows is None or self._failures.is_off("recall"):
            return None
        with own_randomness(self._ranks.device):
            outcomes = self._ranks.objects(attempt(lambda: self._ratios(batches.moved_to(rows, self._ranks.device))))
        if error := next((error for _, error in outcomes if error), None):
            self._failures.switch_off("recall", error)
        ratios = [ratio for found, _ in outcomes for ratio in found or ()]
        return sum(ratios) / len(ratios) if ratios else None

    def is_intact(self, step: int) -> bool:
        """Whether the update of `step` has left the policy able to write the best rollouts that it learned from."""
        return (self(step) or 0.0) >= _INTACT

    def _ratios(self, rows: Batch) -> list[float]:
        with in_mode(self._trainer.model, training=False):
            change = scoring.score(self._trainer, rows) - rows[TRAINER_LOGPS]
        mask = batches.loss_mask(rows) & rows[TRAINER_LOGPS].isfinite()
        log_ratios = torch.where(mask, change + _DRIFT_PER_TOKEN, 0.0).sum(dim=1)
        return log_ratios.nan_to_num(nan=-torch.inf).exp().clamp(max=2)[mask.any(dim=1)].tolist()
