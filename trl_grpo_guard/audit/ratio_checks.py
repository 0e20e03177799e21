"""Turns the diagnosis of a gap into findings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding, Severity
from ..core.records import Cause, GapDiagnosis, StepRecord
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
    message, proof, fix = _words(cause, diagnosis, record.run.sampler)
    if cause.code == "ratio.unexplained" and Evidence.MODEL not in record.run.evidence:
        fix = "check that the sampler has the trainer's weights, temperature and prompt, and cuts off no tail."
    severity: Severity = "info" if cause.code == "ratio.precision" else "warning"
    if cause.code == "ratio.stale_sampler" and record.run.settings.sampler_correction:
        severity, fix = "info", "none needed while guard/correction/ess stays near 1: sampler_correction is on."
    summary = f"log-probs differ by {diagnosis.gap:.2g} on average; {proof}."
    if cause.code == "ratio.unexplained":
        severity = "error" if cause.effect > LARGE_GAP and not diagnosis.not_run else "warning"
    elif cause.code != "ratio.precision":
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


def _words(cause: Cause, diagnosis: GapDiagnosis, sampler: str) -> tuple[str, str, str]:
    """The message, the proof and the fix."""
    details = cause.details
    sources = details.get("settings", {})
    settings = ", ".join(f"{setting} (from {source})" for setting, source in sources.items())
    after = f"by {diagnosis.remaining:.2g}" + (" once every cause is undone" if len(diagnosis.causes) > 1 else "")
    match cause.code:
        case "ratio.dropout":
            return (
                "Dropout is on while rollouts are sampled or scored.",
                f"two scorings of the same tokens differ by {cause.effect:.2g}, and in eval mode the noise is gone",
                "set disable_all_dropout=True (TRL's disable_dropout=True misses attention dropout), and leave "
                "neftune_noise_alpha unset.",
            )
        case "ratio.padding" if details["in_prompt_ids"]:
            return (
                "The prompt_ids from rollout_func hold left padding, which the trainer reads as real tokens.",
                f"scored again without it, {after}",
                "return each prompt's ids with no padding.",
            )
        case "ratio.padding":
            return (
                "Left padding shifts the positions at which rollouts are scored.",
                f"scored again with no padding, {after}",
                "set score_with_positions=True.",
            )
        case "ratio.temperature":
            sampled, source = details["sampled_at"], next(iter(sources.values()))
            own = source == "the sampler"
            return (
                f"Rollouts were sampled at temperature {sampled:g} but are scored at {details['scored_at']:g}.",
                f"scored again at {sampled:g}, {after}",
                f"set temperature={sampled:g}"
                + (
                    f", or make {sampler} sample and report at trainer.temperature."
                    if own
                    else f" and remove it from {source}."
                ),
            )
        case "ratio.truncated_sampling":
            return (
                f"The sampler cuts off the tail with {settings}, and the trainer scores over the whole vocabulary.",
                f"the sampler keeps {details['kept_mass']:.0%} of the probability mass; cut in the same way, {after}",
                "if this bias is not one that you chose, remove that setting.",
            )
        case "ratio.logits_processor":
            return (
                f"The sampler changes the logits with {settings}, and the trainer does not.",
                f"with the same change applied, {after}",
                "remove that setting, and put the preference into a reward.",
            )
        case "ratio.token_shift":
            fault = "read from the logits of a neighbouring position" if details["wrong_logits"] else "off by one token"
            return (
                f"The log-probs from {sampler} are {fault}.",
                f"shifted by {details['offset']:+d}, {after}",
                "return in logprobs[i] the log-prob of completion_ids[i], from the logits that come before it.",
            )
        case "ratio.context" if details["where"] == "prompt":
            returned, given = details["prompt_lengths"]
            return (
                "The sampler read the row's own prompt, and the trainer reads another, from token "
                f"{details['from_token']} on.",
                f"prompt_ids have up to {returned} tokens against {given}; scored after the row's own prompt, {after}",
                "return in prompt_ids exactly the tokens that the sampler was given.",
            )
        case "ratio.context" if details["where"] == "turn":
            return (
                f"Sampler and trainer read different text from turn {details['from_turn']} on.",
                f"in earlier turns they differ by {diagnosis.remaining:.2g}",
                "sample each turn from the very ids that are returned. A chat template that is applied again may drop "
                "earlier thoughts or split the text in another way.",
            )
        case "ratio.context":
            return (
                f"Sampler and trainer read different text when a prompt has {details['from_length']} tokens or more.",
                f"after shorter prompts they differ by {diagnosis.remaining:.2g}",
                "one of the two cuts long prompts. Return in prompt_ids exactly the tokens that the sampler read.",
            )
        case "ratio.stale_sampler":
            return (
                "The sampler runs on older weights than the trainer.",
                f"it was {details['earlier'] or 0:.2g} before the latest updates, and has followed them since",
                "load the policy's weights into the sampler after each update, or set "
                "sampler_correction='token_truncate' if it lags by design.",
            )
        case "ratio.precision":
            return (
                f"Sampler and trainer differ by rounding{' in the sampler' if details['in_sampler'] else ''}.",
                f"16-bit arithmetic accounts for up to {diagnosis.noise_floor:.2g} with logits of this size",
                "none needed.",
            )
    if diagnosis.not_run:
        return (
            "Sampler and trainer disagree, and the cause was not checked.",
            diagnosis.not_run,
            "run grpo-guard doctor or trainer.diagnose(), which make no update and can run the experiments.",
        )
    return (
        "Sampler and trainer disagree, and no known cause accounts for it.",
        f"{cause.effect:.2g} remains, over a noise floor of {diagnosis.noise_floor:.2g}. Ruled out: "
        + ", ".join(diagnosis.ruled_out),
        "look at worst_tokens and gap_by_position in the evidence. Check that the sampler has the trainer's weights, "
        "tokenizer and chat template, and that it reports the log-probs that it sampled with.",
    )
