"""Shapes what goes into TRL's loss, and adds up what one optimizer step's losses show. Tensors are (rows, tokens).

TRL runs the policy first and reads the rest of its inputs afterwards, so they can be set from the policy's log-probs.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..objective.loss import (
    SEGMENT_LEVELS,
    correction_totals,
    correction_weights,
    drift_totals,
    kl_totals,
    old_logps_for_level,
    token_kl,
)
from ..ratio.logps import ratio_totals
from ..ratio.rollout_output import filler_tokens, filler_totals, foreign_filler
from ..routing import batches
from ..routing.assembly import Generation, Round
from ..routing.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch
from ..settings import RunSettings
from ..stats.totals import Totals
from . import scoring
from .compat import TRLTrainer
from .gaps import PROBED_ROWS

_MOST_CANDIDATES = 2**22  # that a step copies to the host, or else those of `PROBED_ROWS` rows


def reshapes_kl(level: str, settings: RunSettings) -> bool:
    return level in SEGMENT_LEVELS or settings.kl_clamp is not None or settings.kl_mode == "reward"


class OwnKL(float):
    """Stands in for β, so that TRL's `beta * per_token_kl` takes the guard's estimate in place of its own.

    TRL's estimate cannot be capped from outside, and its bias correction reads the old log-probs, which a segment
    level replaces. This way the penalty still goes through TRL's mask and normaliser, whatever the loss type.
    """

    estimate: Tensor
    used = False

    def __mul__(self, _: Any) -> Any:
        self.used = True
        return float(self) * self.estimate


class ShapedLoss:
    """What TRL's loss is given for one micro-batch. Afterwards it has `logps`, and can work out `totals`.

    Attributes:
        inputs: A copy of the batch, as TRL keeps the original for the next pass over it.
        level: The trainer's `importance_sampling_level` meanwhile. `beta` is its β.
    """

    def __init__(self, trainer: TRLTrainer, settings: RunSettings, inputs: batches.Batch) -> None:
        self._trainer, self._settings, self._given = trainer, settings, inputs
        self.inputs = dict(inputs)
        self._level = trainer.importance_sampling_level
        self.level = "token" if self._level in SEGMENT_LEVELS else self._level
        self._weight = float(inputs.get(batches.LOSS_WEIGHT, 1.0))
        beta = trainer.beta * self._weight if settings.kl_mode == "loss" else 0.0
        self.beta = OwnKL(beta) if beta and reshapes_kl(self._level, settings) else beta
        self.logps: Tensor | None = None
        self.logps_in_the_graph: Tensor | None = None

    @property
    def took_effect(self) -> bool:
        """Whether the loss went by what was shaped for it."""
        return self.logps is not None and (not isinstance(self.beta, OwnKL) or self.beta.used)

    @cached_property
    def totals(self) -> Totals:
        """Worked out apart from the loss, which therefore does not depend on it."""
        inputs, trainer, logps = self._given, self._trainer, self.logps
        assert logps is not None
        mask, old, advantages = batches.loss_mask(inputs), inputs.get("old_per_token_logps"), self._advantages(logps)
        is_stop = torch.isin(inputs["completion_ids"][:, : logps.size(1)], trainer._stop_ids.to(mask.device))
        totals = Totals(
            {
                "tokens": mask.sum(),
                "with_advantage": (mask & (advantages.abs() > 1e-6)).sum(),
                "rows_with_stop": (is_stop.any(dim=1) & mask.any(dim=1)).sum(),
                "rows_with_trained_stop": (is_stop & mask).any(dim=1).sum(),
            }
        )
        if old is not None:
            totals += Totals(drift_totals(logps - old, advantages, mask, trainer.epsilon_low, trainer.epsilon_high))
        reference = inputs.get("ref_per_token_logps")
        if reference is not None:
            totals += kl_totals(token_kl(logps, reference, self._corrected_by(logps)), mask, self._settings.kl_clamp)
            totals += Totals({"reference_gap": torch.where(mask, reference - logps, 0.0).abs().sum()})
        mode = trainer.vllm_importance_sampling_mode if self._trl_corrects else self._settings.sampler_correction
        weights = self._correction(logps, mode)
        if weights is not None:
            totals += Totals(correction_totals(weights, mask))
        return totals

    @property
    def _trl_corrects(self) -> bool:
        return bool(self._trainer.use_vllm and self._trainer.vllm_importance_sampling_correction)

    def take_log_probs(self, logps: Tensor) -> None:
        """Set the other inputs from the first log-probs that the loss asks for, which are the policy's."""
        if self.logps is not None:
            return
        inputs, old = self.inputs, self._given.get("old_per_token_logps")
        self.logps = current = logps.detach()
        self.logps_in_the_graph = logps
        if inputs["advantages"].dim() == 2:
            inputs["advantages"] = self._advantages(current)
        if isinstance(self.beta, OwnKL):
            # Outside the mask the estimate could overflow, and 0 × inf would be NaN.
            reference = torch.where(batches.loss_mask(inputs), inputs["ref_per_token_logps"], current)
            self.beta.estimate = token_kl(logps, reference, self._corrected_by(current), self._settings.kl_clamp)
        # A weight that is not negative can be folded into the advantage, as clipping only looks at its sign.
        weights = self._correction(current, self._settings.sampler_correction)
        if weights is not None:
            inputs["advantages"] = self._advantages(current) * weights
        if self._weight != 1:
            inputs["advantages"] = inputs["advantages"] * self._weight
        if old is not None and self._level in SEGMENT_LEVELS:
            inputs["old_per_token_logps"] = old_logps_for_level(current, old, batches.loss_mask(inputs), self._level)
            if self._trl_corrects:  # vLLM's weights are old / sampler, and must stay so for each token.
                moved = inputs["old_per_token_logps"] - old
                inputs["sampling_per_token_logps"] = inputs["sampling_per_token_logps"] + moved

    def _advantages(self, logps: Tensor) -> Tensor:
        return batches.advantages_of(self._given, logps.size(1))

    def _old(self, logps: Tensor) -> Tensor:
        return self._given.get("old_per_token_logps", logps)

    def _corrected_by(self, logps: Tensor) -> Tensor | None:
        return self._old(logps) if self._trainer.args.use_bias_correction_kl else None

    def _correction(self, logps: Tensor, mode: str | None) -> Tensor | None:
        trainer, inputs = self._trainer, self._given
        sampler = inputs.get(batches.SAMPLER_LOGPS, inputs.get("sampling_per_token_logps"))
        if sampler is None or mode is None:
            return None
        bounds = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
        mask = batches.loss_mask(inputs)
        return correction_weights(self._old(logps), sampler[:, : mask.size(1)], mask, mode, *bounds)


class StepTally:
    """Adds up one optimizer step on the device, so that it can be read in one go."""

    def __init__(self) -> None:
        self.generations: list[Generation] = []
        self.micro_batches: list[Batch] = []
        self.reference_gap: tuple[float, float] | None = None  # and its floor
        self.was_mended = False  # A repair was made after the loss, so the gradient is that of the fault.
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
        if self._fresh and "old_per_token_logps" not in inputs:
            self._fresh[-1][TRAINER_LOGPS][inputs[batches.ROW], : loss.logps.size(1)] = loss.logps.float()
        self._totals += loss.totals

    @property
    def rounds(self) -> list[Round]:
        return [played for generation in self.generations for played in generation.rounds]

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
    rest |= scoring.extra_inputs(batch)
    if "sampling_mask" in rest:
        rest[batches.CANDIDATES] = _some_rows(rest.pop("sampling_mask"))
    return batches.moved_to(rest, "cpu") | on_device


def _some_rows(candidates: Tensor) -> list[Tensor | None]:
    """vLLM's candidate sets are (rows, tokens, top_k), and can take a gigabyte. An experiment needs only a few rows."""
    count = min(max(_MOST_CANDIDATES // candidates[0].numel(), PROBED_ROWS), len(candidates))
    kept = [index * len(candidates) // count for index in range(count)]
    by_row = dict(zip(kept, candidates[kept].int().cpu(), strict=True))
    return [by_row.get(row) for row in range(len(candidates))]


def without_foreign_tokens(fresh: Batch, totals: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
    """The batch and the ratio's sums, leaving out what a `mask.*` finding flags, so that one fault gets one name."""
    prefix = "ratio/"
    if foreign_filler(totals):
        filler = filler_tokens(fresh[SAMPLER_LOGPS], batches.loss_mask(fresh))
        fresh, prefix = fresh | {SAMPLER_LOGPS: fresh[SAMPLER_LOGPS].masked_fill(filler, math.nan)}, "sampled/"
    return fresh, {name.removeprefix(prefix): value for name, value in totals.items() if name.startswith(prefix)}
