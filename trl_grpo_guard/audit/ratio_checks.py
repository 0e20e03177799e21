"""Turns the diagnosis of a gap into findings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding, Severity
from ..core.records import Cause, GapDiagnosis, StepRecord
from .ratio_words import words
from .rounding import BF16_ROUNDING, EXACT_FLOOR, judge_by_size, noise_floor

LARGE_GAP = 0.25


@dataclass
class SamplerGap(Check):
    link = "sampler"
    needs = Evidence.LOG_PROBS
    agreements: int = 0  # in a row
    examined: bool = False  # whether experiments have run since the gap last appeared
    said_rounding: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        gap, diagnosis = record.logged.sampler_gap, record.diagnosis
        if gap is not None:
            self.examined = diagnosis is not None or (self.examined and gap > EXACT_FLOOR)
            rounding = diagnosis is not None and all(cause.code == "ratio.precision" for cause in diagnosis.causes)
            self.agreements = self.agreements + 1 if gap <= EXACT_FLOOR or rounding else 0
        if not record.run.settings.ratio_audit:
            yield NotChecked("ratio_audit is off")
        elif self.agreements == 1 and "ratio.stale_sampler" in record.open_codes:
            return  # A lagging sampler agrees once after each sync, and that is no cure.
        elif gap is None and record.run.blind_spot:
            yield NotChecked(record.run.blind_spot)
        elif gap is None:
            if record.loss is not None and record.rollouts is not None:
                yield NotChecked(f"{record.run.sampler} gave no log-probs of the sampled tokens")
        elif diagnosis is not None:
            findings = [_finding(record, diagnosis, cause) for cause in diagnosis.causes]
            yield from (found for found in findings if not (found.code == "ratio.precision" and self.said_rounding))
            self.said_rounding |= any(found.code == "ratio.precision" for found in findings)
            if any(finding.is_problem for finding in findings):
                return
            if diagnosis.not_run:
                yield Passed()
                yield _maybe_rounding(gap)
            else:
                yield Passed(f"sampler and trainer agree up to rounding (gap {gap:.2g})")
        elif gap <= EXACT_FLOOR:
            yield Passed(f"sampler and trainer agree (gap {gap:.2g})")
        elif not self.examined:
            yield NotChecked(f"the gap is {gap:.2g}, and the next experiments are a few steps away")


@dataclass
class LoggedGap(Check):
    """TRL logs the gap when it samples with vLLM. Its size is all that there is to go by."""

    link = "sampler"
    recent: list[float] = field(default_factory=list)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        gap = record.logged.sampler_gap
        if Evidence.LOG_PROBS in record.run.evidence or gap is None or not gap >= 0:
            return
        self.recent = [*self.recent[-2:], min(gap, 1e6)]
        if (gap := min(self.recent)) > noise_floor(BF16_ROUNDING):
            diagnosis = judge_by_size(gap, "the logs hold only its size")
            yield _finding(record, diagnosis, diagnosis.causes[0])
        elif max(self.recent) <= EXACT_FLOOR:
            yield Passed(f"sampler and trainer agree (gap {gap:.2g})")
        elif max(self.recent) <= noise_floor(BF16_ROUNDING):
            yield Passed()
            yield _maybe_rounding(self.recent[-1])


def _maybe_rounding(gap: float) -> NotChecked:
    return NotChecked(f"a gap of {gap:.2g} may be 16-bit rounding, or a small fault")


class ReusedBatch(Check):
    link = "updates"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        args = record.run.objective
        if args.reuses_batches:
            yield Finding(
                "ratio.reused_batch",
                "info",
                record.step,
                "Each batch serves several updates, so a ratio other than 1 is expected after its first.",
                {
                    "summary": f"num_iterations={args.num_iterations}, steps_per_generation="
                    f"{args.steps_per_generation}, gradient_accumulation_steps={args.gradient_accumulation_steps}."
                },
                "none needed. Clipping governs this ratio; guard/policy/approx_kl shows its size.",
            )


def _finding(record: StepRecord, diagnosis: GapDiagnosis, cause: Cause) -> Finding:
    share = cause.effect / sum(other.effect for other in diagnosis.causes)
    message, proof, fix = words(cause, diagnosis, record.run)
    if cause.code == "ratio.unexplained" and Evidence.MODEL not in record.run.evidence:
        fix = "check that the sampler has the trainer's weights, temperature and prompt, and cuts off no tail."
    severity: Severity = "info" if cause.code == "ratio.precision" else "warning"
    if cause.code == "ratio.stale_sampler" and record.run.settings.sampler_correction:
        severity, fix = "info", "none needed while guard/correction/ess stays near 1: sampler_correction is on."
    summary = f"log-probs differ by {diagnosis.gap:.2g} on average; {proof}."
    if cause.code == "ratio.unexplained":
        severity = "error" if cause.effect > LARGE_GAP and not diagnosis.not_run else "warning"
    elif cause.code != "ratio.precision" and not diagnosis.not_run and "logprobs_mode" not in cause.details:
        summary += f" This explains {share:.0%} of the gap."
    evidence = {
        "summary": summary,
        "gap": diagnosis.gap,
        "gap_after": diagnosis.remaining,
        "share": share,
        "noise_floor": diagnosis.noise_floor,
        "ruled_out": diagnosis.ruled_out,
        **cause.details,
        **diagnosis.profile,
    }
    said_once = cause.code in ("ratio.truncated_sampling", "ratio.precision")
    return Finding(
        cause.code, severity, record.step, message, evidence, fix, magnitude=None if said_once else cause.effect
    )
