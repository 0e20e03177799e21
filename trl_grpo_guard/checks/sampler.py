"""The links "sampler" and "reference": do those two give the log-probs that the trainer does?

The experiments that name the cause of a gap are in `ratio/`. This turns their diagnosis into findings.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Cause, Evidence, GapDiagnosis, RunFacts, StepRecord
from ..objective.metrics import kept_by_half
from ..ratio.rounding import BF16_ROUNDING, EXACT_FLOOR, judge_by_size, noise_floor
from .base import NotChecked, Outcome, Passed, check, finding_for

_LARGE_GAP = 0.25
_SAID_ONCE = ("ratio.truncated_sampling", "ratio.precision")  # They do not repeat as the gap grows.
_ROWS, _ROWS_AT_THE_END = 64, 16


def measure_sampler(history: History, record: StepRecord) -> None:
    gap, loss = record.logged.sampler_gap, record.loss
    if gap is not None:
        agrees = gap <= EXACT_FLOOR
        if record.diagnosis is not None:
            codes = {cause.code for cause in record.diagnosis.causes}
            agrees = agrees or codes <= {"ratio.precision"}
            history.add(keys.SAMPLER_IS_STALE, float("ratio.stale_sampler" in codes))
            if "ratio.precision" in codes:
                history.add(keys.GAP_IS_ROUNDING, 1.0)
        history.add(keys.SAMPLER_AGREES, float(agrees))
    if loss and loss.correction is not None and loss.correction[0].sum():
        rows, weights = loss.correction
        short, long = kept_by_half(rows, np.nan_to_num(weights))
        history.add(keys.SHORT_ROWS_WEIGHT, short, rows.sum())
        history.add(keys.LONG_ROWS_WEIGHT, long, rows.sum())
    if record.reference_gap is not None:
        history.notes[keys.REFERENCE_WAS_COMPARED] = True


@check("sampler_gap", "sampler", Evidence.LOG_PROBS)
def sampler_gap(history: History) -> Iterator[Outcome]:
    record, facts = history.latest, history.facts
    gap, diagnosis = record.logged.sampler_gap, record.diagnosis
    diagnoses = history[keys.SAMPLER_IS_STALE]
    was_stale = 1 in diagnoses.tail(1 if diagnosis is None else 2)
    if not facts.settings.ratio_audit:
        yield NotChecked("ratio_audit is off")
    elif was_stale and history[keys.SAMPLER_AGREES].tail(2) == [0, 1]:
        return  # A lagging sampler agrees once after each sync, and that is no cure.
    elif gap is None:
        if facts.blind_spot:
            yield NotChecked(facts.blind_spot)
        elif record.loss is not None and record.rollouts is not None:
            yield NotChecked(f"{facts.sampler} gave no log-probs of the sampled tokens")
    elif diagnosis is not None:
        yield from _judge_diagnosis(history, diagnosis, gap)
    elif gap <= EXACT_FLOOR:
        yield Passed(f"sampler and trainer agree (gap {gap:.2g})")
    elif not diagnoses.count or history[keys.SAMPLER_GAP].part(diagnoses.end).lowest <= EXACT_FLOOR:
        yield NotChecked(f"the gap is {gap:.2g}, and the next experiments are a few steps away")


def _judge_diagnosis(history: History, diagnosis: GapDiagnosis, gap: float) -> Iterator[Outcome]:
    is_first_rounding = history[keys.GAP_IS_ROUNDING].count == 1
    causes = [cause for cause in diagnosis.causes if cause.code != "ratio.precision" or is_first_rounding]
    findings = [_finding_of_a_cause(history, diagnosis, cause) for cause in causes]
    yield from findings
    if any(finding.is_problem for finding in findings):
        return
    if diagnosis.not_run:
        yield Passed()
        yield _maybe_rounding(gap)
    else:
        yield Passed(f"sampler and trainer agree up to rounding (gap {gap:.2g})")


@check("logged_gap", "sampler")
def logged_gap(history: History) -> Iterator[Outcome]:
    """TRL logs the gap when it samples with vLLM. Its size is all that there is to go by."""
    if history.has(Evidence.LOG_PROBS) or history.latest.logged.sampler_gap is None:
        return
    gaps = history[keys.SAMPLER_GAP].tail(3)
    if not gaps or min(gaps) < 0:
        return
    if min(gaps) > noise_floor(BF16_ROUNDING):
        diagnosis = judge_by_size(min(*gaps, 1e6), "the logs hold only its size")
        yield _finding_of_a_cause(history, diagnosis, diagnosis.causes[0])
    elif max(gaps) <= EXACT_FLOOR:
        yield Passed(f"sampler and trainer agree (gap {min(gaps):.2g})")
    elif max(gaps) <= noise_floor(BF16_ROUNDING):
        yield Passed()
        yield _maybe_rounding(gaps[-1])


def _maybe_rounding(gap: float) -> NotChecked:
    return NotChecked(f"a gap of {gap:.2g} may be 16-bit rounding, or a small fault")


def _finding_of_a_cause(history: History, diagnosis: GapDiagnosis, cause: Cause) -> Finding:
    settings = cause.details.get("settings", {})  # where each of the sampler's settings comes from
    evidence = {
        "gap": diagnosis.gap,
        "gap_after": diagnosis.remaining,
        "share": cause.effect / sum(other.effect for other in diagnosis.causes),
        "noise_floor": diagnosis.noise_floor,
        "ruled_out": diagnosis.ruled_out,
        **cause.details,
        **diagnosis.profile,
    }
    return finding_for(
        history,
        cause.code,
        *(case for case, applies in _cases(history.facts, diagnosis, cause).items() if applies),
        evidence=evidence,
        magnitude=None if cause.code in _SAID_ONCE else cause.effect,
        sampler_settings=", ".join(f"{setting} (from {source})" for setting, source in settings.items()),
        source=_last_source(cause),
        ruled_out_causes=", ".join(diagnosis.ruled_out),
        not_run=diagnosis.not_run,
    )


def _last_source(cause: Cause) -> str:
    """Where the last of the sampler's settings comes from."""
    return next(reversed(cause.details.get("settings", {}).values()), "the sampler")


def _cases(run: RunFacts, diagnosis: GapDiagnosis, cause: Cause) -> dict[str, Any]:
    """The catalogue's cases for this cause, in order, and whether each applies."""
    details = cause.details
    server_reports = details.get("logprobs_mode")  # where that is not the log-probs that it samples from
    cases: dict[str, Any] = {"vllm": run.sampler == "vLLM", "in_prompt_ids": details.get("in_prompt_ids")}
    if cause.code == "ratio.context":
        cases[details["where"]] = True
    elif cause.code == "ratio.temperature":
        cases["set_by_the_sampler"] = _last_source(cause) == "the sampler"
    elif cause.code == "ratio.stale_sampler":
        cases["corrected_by_trl"] = run.objective.corrects_vllm
        cases["takes_no_correction"] = run.objective.loss_type == "vespo"
        cases["corrected"] = run.settings.sampler_correction
    elif cause.code in ("ratio.unexplained", "ratio.precision"):
        cases["large"] = cause.code == "ratio.unexplained" and cause.effect > _LARGE_GAP and not diagnosis.not_run
        cases["not_run"] = diagnosis.not_run
        cases["no_model"] = Evidence.MODEL not in run.evidence
    if server_reports:
        cases["server_reports_raw_logprobs"] = True
        cases["restart_is_enough"] = cause.code == "ratio.temperature" and details["sampled_at"] == details["scored_at"]
    cases["from_settings_alone"] = diagnosis.not_run and "settings" in details
    return cases


@check("starvation", "sampler", Evidence.MODEL)
def starved_by_the_correction(history: History) -> Iterator[Outcome]:
    """A sequence weight is a product over tokens, so the longer a completion, the nearer to 0 it tends to be."""
    own_mode = history.facts.settings.sampler_correction
    mode = own_mode or history.facts.objective.vllm_importance_sampling_mode
    long = history[keys.LONG_ROWS_WEIGHT].recent(weight=_ROWS)
    if not mode.startswith("sequence") or long.weight < (_ROWS_AT_THE_END if history.final else _ROWS):
        return
    short = history[keys.SHORT_ROWS_WEIGHT].recent(weight=_ROWS)
    if long.mean >= 0.25 and long.mean >= 0.5 * short.mean:
        yield Passed()
        return
    evidence = {"kept_short": short.mean, "kept_long": long.mean}
    yield finding_for(
        history, "correction.starved", "own_correction" if own_mode else None, evidence=evidence, mode=mode
    )


@check("reference", "reference", Evidence.MODEL)
def reference(history: History) -> Iterator[Outcome]:
    record, facts = history.latest, history.facts
    if record.reference_changed:
        yield finding_for(history, "reference.mismatch", "resumed")
    elif record.reference_gap is not None:
        gap, floor = record.reference_gap
        if gap <= floor:
            yield Passed(f"it matched the policy before the first update (gap {gap:.2g})")
        else:
            yield finding_for(history, "reference.mismatch", facts.reference, evidence={"gap": gap})
    elif keys.REFERENCE_WAS_COMPARED not in history.notes:
        reason = facts.blind_spot or "it can only be compared before the first update"
        yield NotChecked(reason if facts.objective.beta else "beta is 0")
