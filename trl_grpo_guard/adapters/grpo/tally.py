"""Adds up one optimizer step on the device, so that it can be read in one go."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...audit.masks import filler_tokens, filler_totals, foreign_filler
from ...audit.tokens import ratio_totals
from ...core.totals import Totals
from ...engine import batches
from ...engine.assembly import Generation
from ...engine.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch
from . import scoring
from .loss import ShapedLoss


class StepTally:
    def __init__(self) -> None:
        self.generations: list[Generation] = []
        self.micro_batches: list[Batch] = []
        self._fresh: list[Batch] = []
        self._dropped: list[Batch] = []
        self._totals = Totals()

    def add_generation(self, generation: Generation) -> None:
        """The trainer's log-probs at sampling time come from passes that TRL makes anyway."""
        batch = generation.batch
        old = batch.get("old_per_token_logps")
        unknown = torch.full_like(batch["completion_ids"], math.nan, dtype=torch.float32)
        rounds = [replace(played, batch={}) for played in generation.rounds]
        self.generations.append(replace(generation, batch={}, rounds=rounds))
        self._fresh.append(_parked(batch | {TRAINER_LOGPS: unknown if old is None else old}))

    def add_dropped(self, rows: Batch) -> None:
        """Rows that are only compared, with the trainer's log-probs."""
        self._dropped.append(_parked(rows))

    def add_loss(self, inputs: Batch, loss: ShapedLoss) -> None:
        assert loss.logps is not None
        self.micro_batches.append(inputs)
        if self._fresh and "old_per_token_logps" not in inputs:
            self._fresh[-1][TRAINER_LOGPS][inputs[batches.ROW], : loss.logps.size(1)] = loss.logps.float()
        self._totals += loss.totals

    @property
    def latest_fresh(self) -> Batch:
        return self._fresh[-1]

    def fresh_batch(self, pad_id: int) -> Batch | None:
        """The rows that were sampled with this step's weights. Only their log-probs and masks are on the device."""
        return batches.concatenate(self._fresh + self._dropped, pad_id) if self._fresh else None

    def totals(self, fresh: Batch | None, may_have_filler: bool) -> Totals:
        totals = self._totals
        if fresh is None or SAMPLER_LOGPS not in fresh:
            return totals
        trainer, sampler, mask = fresh[TRAINER_LOGPS], fresh[SAMPLER_LOGPS], batches.loss_mask(fresh)
        totals += ratio_totals(trainer, sampler, mask).prefixed("ratio/")
        if may_have_filler:  # Only all ranks together can say whether it is foreign, so count with and without it.
            filler = filler_tokens(sampler, mask)
            totals += Totals(filler_totals(trainer, filler))
            totals += ratio_totals(trainer, sampler, mask & ~filler).prefixed("sampled/")
        return totals


def _parked(batch: Batch) -> Batch:
    """The trainer shuffles a batch into a copy, so to hold on to the original would take as much memory again."""
    on_device = {key: batch[key] for key in (SAMPLER_LOGPS, TRAINER_LOGPS) if key in batch}
    on_device |= {key: batch[key].bool() for key in ("completion_mask", "tool_mask") if key in batch}
    rest = {key: batch[key] for key in batches.TEXT if key in batch and key not in on_device}
    return batches.moved_to(rest | scoring.extra_inputs(batch), "cpu") | on_device


def without_foreign_tokens(fresh: Batch, totals: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
    """The batch and the ratio's sums, leaving out what a `mask.*` finding flags, so that one fault gets one name."""
    prefix = "ratio/"
    if foreign_filler(totals):
        filler = filler_tokens(fresh[SAMPLER_LOGPS], batches.loss_mask(fresh))
        fresh, prefix = fresh | {SAMPLER_LOGPS: fresh[SAMPLER_LOGPS].masked_fill(filler, math.nan)}, "sampled/"
    return fresh, {name.removeprefix(prefix): value for name, value in totals.items() if name.startswith(prefix)}
