"""Turns the diagnosis of a gap into findings."""

from collections.abc import Iterator

from ..monitor.findings import Finding, Severity
from ..monitor.history import History
from ..monitor.records import Cause, Evidence, GapDiagnosis, StepRecord
from ..ratio.rounding import BF16_ROUNDING, EXACT_FLOOR, judge_by_size, noise_floor
from .base import NotChecked, Outcome, Passed, check
from .ratio_words import words

LARGE_GAP = 0.25


def measure(history: History, record: StepRecord) -> None:
    """`sampler is stale` has a point for each diagnosis, and `gap is rounding` one for each that names rounding."""
    gap, diagnosis = record.logged.sampler_gap, record.diagnosis
    if gap is None:
        return
    codes = {cause.code for cause in diagnosis.causes} if diagnosis else None
    history.add("sampler agrees", float(gap <= EXACT_FLOOR or (codes is not None and codes <= {"ratio.precision"})))
    if codes is not None:
        history.add("sampler is stale", 1.0 if "ratio.stale_sampler" in codes else 0.0)
        history.add("gap is rounding", 1.0 if "ratio.precision" in codes else None)


@check("sampler", Evidence.LOG_PROBS)
def sampler_gap(history: History) -> Iterator[Outcome]:
    record, facts, stale = history.latest, history.facts, history["sampler is stale"]
    gap, diagnosis = record.logged.sampler_gap, record.diagnosis
    if not facts.settings.ratio_audit:
        yield NotChecked("ratio_audit is off")
    elif history["sampler agrees"].tail(2) == [0, 1] and 1 in stale.tail(1 + (diagnosis is not None)):
        return  # A lagging sampler agrees once after each sync, and that is no cure.
    elif gap is None and facts.blind_spot:
        yield NotChecked(facts.blind_spot)
    elif gap is None:
        if record.loss is not None and record.rollouts is not None:
            yield NotChecked(f"{facts.sampler} gave no log-probs of the sampled tokens")
    elif diagnosis is not None:
        findings = [_finding(record, diagnosis, cause) for cause in diagnosis.causes]
        is_first = history["gap is rounding"].count == 1
        yield from (found for found in findings if found.code != "ratio.precision" or is_first)
        if any(finding.is_problem for finding in findings):
            return
        if diagnosis.not_run:
            yield Passed()
            yield _maybe_rounding(gap)
        else:
            yield Passed(f"sampler and trainer agree up to rounding (gap {gap:.2g})")
    elif gap <= EXACT_FLOOR:
        yield Passed(f"sampler and trainer agree (gap {gap:.2g})")
    elif not stale.count or history["sampler_gap"].part(stale.end).lowest <= EXACT_FLOOR:
        yield NotChecked(f"the gap is {gap:.2g}, and the next experiments are a few steps away")


@check("sampler")
def logged_gap(history: History) -> Iterator[Outcome]:
    """TRL logs the gap when it samples with vLLM. Its size is all that there is to go by."""
    if history.has(Evidence.LOG_PROBS) or history.latest.logged.sampler_gap is None:
        return
    if not (gaps := history["sampler_gap"].tail(3)) or min(gaps) < 0:
        return
    if (gap := min(gaps)) > noise_floor(BF16_ROUNDING):
        diagnosis = judge_by_size(min(gap, 1e6), "the logs hold only its size")
        yield _finding(history.latest, diagnosis, diagnosis.causes[0])
    elif max(gaps) <= EXACT_FLOOR:
        yield Passed(f"sampler and trainer agree (gap {gap:.2g})")
    elif max(gaps) <= noise_floor(BF16_ROUNDING):
        yield Passed()
        yield _maybe_rounding(gaps[-1])


def _maybe_rounding(gap: float) -> NotChecked:
    return NotChecked(f"a gap of {gap:.2g} may be 16-bit rounding, or a small fault")


@check("updates", Evidence.MODEL)
def reused_batch(history: History) -> Iterator[Outcome]:
    args = history.facts.objective
    if args.reuses_batches:
        yield Finding(
            "ratio.reused_batch",
            "info",
            history.step,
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
