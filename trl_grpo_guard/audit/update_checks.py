"""Checks on the reference model and on what the optimizer did."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..core.checks import Check, Fatal, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding, Severity
from ..core.records import StepRecord, Update

_FEW_WEIGHTS_CHANGED = 0.05
_IN_A_ROW = 3
_TO_MATCH_THE_REFERENCE = {
    "model": "TRL loads the reference from disk, so set reference_from_policy=True.",
    "sharded model": "TRL loads the reference from disk, so save the policy, and pass its folder as the model.",
    "adapter off": "the adapter changes the model from the start, and the reference is the model without it. Call "
    "peft.get_peft_model yourself and pass the result in place of peft_config: TRL then keeps a copy as the reference.",
}


@dataclass
class ReferenceMatch(Check):
    link = "reference"
    needs = Evidence.MODEL
    judged: bool = False
    latest_kl: float | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        before, self.latest_kl = self.latest_kl, record.logged.kl
        if record.reference_changed:
            jump = (
                ""
                if before is None or self.latest_kl is None
                else f", and the KL went from {before:.2g} to {self.latest_kl:.2g}"
            )
            yield Finding(
                "reference.mismatch",
                "warning",
                record.step,
                "The reference model is not the one that the run had before it was resumed.",
                {"summary": f"checkpoints do not hold the reference, so one that was synced is lost{jump}."},
                "with sync_ref_model, pass the checkpoint's folder as the model too, so that the reference starts "
                "from there. Otherwise give the trainer the model that the run started with.",
            )
            return
        if record.reference_gap is None:
            if not self.judged:
                why = "it can only be compared before the first update" if record.run.objective.beta else "beta is 0"
                yield NotChecked(record.run.blind_spot if record.run.objective.beta and record.run.blind_spot else why)
            return
        self.judged = True
        gap, floor = record.reference_gap
        if gap <= floor:
            yield Passed(f"it matched the policy before the first update (gap {gap:.2g})")
            return
        yield Finding(
            "reference.mismatch",
            "warning",
            record.step,
            "The reference model differs from the policy before any update, so the KL term pulls toward another model.",
            {"summary": f"in eval mode their log-probs differ by {gap:.2g} on average.", "gap": gap},
            _TO_MATCH_THE_REFERENCE[record.run.reference],
        )


@dataclass
class NonFiniteUpdate(Check):
    link = "updates"
    in_a_row: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        update = record.update
        if Evidence.MODEL not in record.run.evidence:
            yield from self._from_logs(record)
        elif update is not None and update.non_finite_weights and not update.non_finite:
            yield self._spoiled_weights(record, update.non_finite_weights)
        elif update is None or update.gradient_not_checked:
            yield NotChecked(update.gradient_not_checked if update else "no update was made")
        elif update.non_finite:
            yield self._spoiled_gradient(record, update)
        elif not update.skipped:  # An empty batch says nothing about the gradients.
            self.in_a_row = 0
            yield Passed()

    def restart(self) -> None:
        self.in_a_row = 0

    def _from_logs(self, record: StepRecord) -> Iterator[Outcome]:
        """An fp16 scaler overflows now and then by design, and skips that update."""
        if (norm := record.logged.grad_norm) is None:
            return
        self.in_a_row = 0 if math.isfinite(norm) else self.in_a_row + 1
        if not self.in_a_row:
            yield Passed()
        elif self.in_a_row >= _IN_A_ROW or record.final:
            severity: Severity = "error" if self.in_a_row >= 2 * _IN_A_ROW else "warning"
            yield Finding(
                "update.non_finite",
                severity,
                record.step,
                "The gradient is not finite, so updates are being skipped or the weights are spoiled.",
                {"summary": f"the latest {self.in_a_row} logged gradient norms were {norm}."},
                "go back to a checkpoint from before, and lower learning_rate. In fp16, use bf16 instead.",
            )

    def _spoiled_weights(self, record: StepRecord, share: float) -> Outcome:
        finding = Finding(
            "update.non_finite",
            "error",
            record.step,
            "The update left weights that are inf or NaN, although the gradient was finite.",
            {"summary": f"{share * 100:.3g}% of the trained weights are.", "share": share},
            "keep the weights in float32 or bf16: in fp16, Adam's epsilon rounds to 0. Otherwise lower learning_rate.",
            subject="weights",
        )
        return Fatal(finding) if record.run.settings.skip_non_finite else finding

    def _spoiled_gradient(self, record: StepRecord, update: Update) -> Outcome:
        self.in_a_row += 1
        gave_up = update.skipped and self.in_a_row >= record.run.settings.max_skipped_updates
        if gave_up:
            message = f"The gradient was not finite {self.in_a_row} times in a row, so the run saves and stops."
        elif update.skipped:
            message = "The gradient was not finite. The update was skipped, and weights and optimizer are untouched."
        else:
            message = "The gradient was not finite, and with skip_non_finite=False it was applied."
        finding = Finding(
            "update.non_finite",
            "warning" if update.skipped and not gave_up else "error",
            record.step,
            message,
            {
                "summary": f"the batch is saved in {update.saved_batch}."
                if update.saved_batch
                else "see earlier batches.",
                "batch": update.saved_batch,
                "in_a_row": self.in_a_row,
            },
            "look in the batch for extreme advantages or log-probs. Lower learning_rate, or set kl_clamp.",
        )
        return Fatal(finding) if gave_up else finding


@dataclass
class NoGradient(Check):
    link = "updates"
    doubt: float = 1.0  # the chance that the latest steps with no gradient simply had no advantages
    had_gradient: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        norm, update = record.logged.grad_norm, record.update
        if update is not None and update.trainable == 0:
            yield self._finding(record, "no parameter of the model has requires_grad.")
        elif norm == 0:
            self.doubt *= self._chance_of_no_advantages(record)
            if self.doubt < (2e-9 if self.had_gradient else 0.15 if record.final else 2e-3):
                yield self._finding(record, "rewards differed within groups, and the gradient norm was exactly 0.")
        elif norm is not None:
            self.doubt, self.had_gradient = 1.0, True
            yield Passed()

    def _chance_of_no_advantages(self, record: StepRecord) -> float:
        logged, loss = record.logged, record.loss
        if Evidence.MODEL in record.run.evidence:
            return 0.1 if loss is not None and loss.has_advantages and not loss.clipped else 1.0
        tied = logged.tied if logged.tied is not None else 0.5 if logged.reward_std else 1.0
        # A trainer may mask what is cut off, and it logs the norm of one step beside the means of many.
        if tied >= 1 or (logged.truncated or 0) > 0.9 or record.run.objective.scales_by_batch:
            return 1.0
        return max(0.1, tied * (logged.steps > 1), logged.truncated or 0)

    def _finding(self, record: StepRecord, proof: str) -> Finding:
        return Finding(
            "update.no_gradient",
            "error",
            record.step,
            "The gradient is 0 although there is something to learn, so the model cannot change.",
            {"summary": proof},
            "load an adapter with is_trainable=True. Otherwise look for frozen parameters, a detach() in the loss, or "
            "a mask or an importance weight that is 0 everywhere.",
        )


@dataclass
class UpdateEffect(Check):
    link = "updates"
    steps_at_zero: int = 0  # with a learning rate of 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        update, logged = record.update, record.logged
        was_at_zero = self.steps_at_zero >= _IN_A_ROW
        if logged.learning_rate is not None:
            self.steps_at_zero = self.steps_at_zero + 1 if logged.learning_rate == 0 else 0
        # A warm-up starts at 0, and a decay ends there.
        if self.steps_at_zero >= _IN_A_ROW or (
            record.final and self.steps_at_zero * logged.steps >= record.step > 1 and (self.steps_at_zero > 1)
        ):
            fix = "set learning_rate above 0. After a resume, the restored schedule may have run out."
            yield self._finding(
                record, "The learning rate is 0", f"it has been for {self.steps_at_zero} logged steps.", fix
            )
        elif update is not None and update.trainable and update.optimized == 0:
            proof = f"none of the {update.trainable:,} trainable tensors is among its parameters."
            fix = "build the optimizer after the adapter has wrapped the model, or let the trainer build it."
            yield self._finding(record, "The optimizer holds other parameters than those being trained", proof, fix)
        elif update is None or (share := update.changed_share) is None:
            if was_at_zero:
                yield Passed()
        elif share >= _FEW_WEIGHTS_CHANGED:
            yield Passed(f"an update changed {share:.0%} of the weights sampled")
        else:
            proof = f"{share:.1%} of the sampled weights with a gradient changed."
            fix = (
                "keep the weights in float32 (bf16=True still computes in 16 bits), train a LoRA adapter, or raise "
                "learning_rate."
            )
            yield self._finding(record, "Updates are rounded away", proof, fix, changed_share=share)

    def _finding(self, record: StepRecord, why: str, proof: str, fix: str, **evidence: float) -> Finding:
        message = f"{why}, so the weights stand still."
        return Finding("update.no_effect", "warning", record.step, message, {"summary": proof, **evidence}, fix)


@dataclass
class Interference(Check):
    """Between two steps the gradient should be cleared, and the weights should be left alone."""

    link = "updates"
    needs = Evidence.MODEL
    changes: int = 0  # Once or twice may well be meant.

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (update := record.update) is None:
            return
        # Neither clears: a callback that does this every hundred steps is quiet in between.
        if update.had_old_gradient:
            message = "The gradient of the step before was still there, so each update repeats all earlier ones."
            proof, fix = (
                "it was not 0 when this step began.",
                "look for an override of zero_grad, in the model or a wrapper.",
            )
            yield Finding("update.interference", "warning", record.step, message, {"summary": proof}, fix, "gradient")
        if update.moved_between > 2:
            self.changes += 1
            yield Finding(
                "update.interference",
                "warning" if self.changes >= _IN_A_ROW else "info",
                record.step,
                "Something other than the optimizer changed the weights between two steps.",
                {"summary": f"they moved {update.moved_between:.2g} times as far as in the update before."},
                "look for a callback that loads or averages weights. A copy made with state_dict() shares its memory "
                "with the model, so it restores nothing unless it is cloned.",
                subject="weights",
            )
