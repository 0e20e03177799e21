"""Checks on the reference model and on what the optimizer did."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core.checks import Check, Fatal, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord

_FEW_WEIGHTS_CHANGED = 0.05


@dataclass
class ReferenceMatch(Check):
    link = "reference"
    needs = Evidence.MODEL
    judged: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.reference_gap is None:
            if not self.judged:
                why = "it can only be compared before the first update" if record.run.objective.beta else "beta is 0"
                yield NotChecked(why)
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
            "TRL loads the reference from disk, so set reference_from_policy=True. With an adapter that does not start "
            "at zero, pass a PeftModel in place of peft_config.",
        )


@dataclass
class NonFiniteUpdate(Check):
    link = "updates"
    needs = Evidence.MODEL
    in_a_row: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        update = record.update
        if update is None or update.gradient_not_checked:
            yield NotChecked(update.gradient_not_checked if update else "no update was made")
            return
        if not update.non_finite:
            if not update.skipped:  # An empty batch says nothing about the gradients.
                self.in_a_row = 0
                yield Passed("gradients are finite")
            return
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
        yield Fatal(finding) if gave_up else finding


class UpdateEffect(Check):
    link = "updates"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.update is None or (share := record.update.changed_share) is None:
            return
        if share >= _FEW_WEIGHTS_CHANGED:
            yield Passed(f"an update changed {share:.0%} of the weights sampled")
            return
        yield Finding(
            "update.no_effect",
            "warning",
            record.step,
            "Updates are smaller than the weights' precision, so they are rounded away.",
            {"summary": f"{share:.1%} of the sampled weights with a gradient changed.", "changed_share": share},
            "keep the weights in float32 (bf16=True still computes in 16 bits), train a LoRA adapter, or raise "
            "learning_rate.",
        )
