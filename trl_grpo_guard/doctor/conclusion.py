"""The verdict before training: what the checks found in a sample, weighed against the probes and all audited rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..checks.base import NotChecked, Passed
from ..checks.reward_checks import non_finite_reward, partial_none
from ..monitor.findings import Finding, link_of
from ..monitor.history import History
from ..monitor.records import RunFacts, StepRecord
from ..monitor.rollouts import Rollouts, is_correct
from ..monitor.snapshot import PROGRESS, Link, Verdict
from ..monitor.verdict import form_verdict, passing_link
from ..monitor.watch import Watch
from .judgement import Outcome
from .rows import USEFUL, Graded, with_signal

MOST_GROUPS = 48
_FEWEST_GROUPS, _FEWEST_ROLLOUTS, _FEWEST_LIVE = 16, 64, 3
_WEAK = 0.05
_NEARLY_ALL_CUT = 0.875


def fewest_groups(group_size: int) -> int:
    return max(_FEWEST_GROUPS, _FEWEST_ROLLOUTS // group_size)


def is_clear(sample: Rollouts, facts: RunFacts) -> bool:
    """Otherwise the signal may only be rare, or the share that is cut off is near its limit. More groups will tell."""
    if abs(sample.truncated.mean() - _NEARLY_ALL_CUT) < 0.08:
        return False
    highest = np.fmax.reduce(sample.rewards.reshape(-1, len(facts.reward_names)))
    lowest = np.fmin.reduce(sample.rewards.reshape(-1, len(facts.reward_names)))
    is_unearned = any(
        low == high <= 0 < weight for low, high, weight in zip(lowest, highest, facts.reward_weights, strict=True)
    )
    has_path = not facts.settings.success_is_defined or is_correct(sample.score, facts.settings).any()
    return bool(with_signal(sample, facts).sum() >= _FEWEST_LIVE and has_path and not is_unearned)


def rare_faults(rollouts: Rollouts, facts: RunFacts, step: int) -> list[Finding]:
    """Those of which one case is proof, so that they are worth looking for in every batch."""
    history = History(facts)
    history.step, history.latest = step, StepRecord(step, True, {}, rollouts, facts)
    return [each for check in (non_finite_reward, partial_none) for each in check(history) if isinstance(each, Finding)]


def conclude(
    watch: Watch,
    sample: Rollouts | None,
    graded: Graded | None,
    more: Sequence[Finding],
    outcomes: Sequence[Outcome],
    notes: Sequence[str],
) -> tuple[list[Finding], Verdict, bool]:
    """The findings, the verdict, and whether the run was judged and found healthy."""
    facts, step = watch.facts, watch.history.step
    links = {link.name: link for link in watch.judge(True).links if link.status in ("ok", "not checked")}
    findings = [_before_training(each, sample, facts) for each in watch.log.findings if each.code != "guard.stopped"]
    if sample is not None and len(np.unique(sample.score[np.isfinite(sample.score)])) > 1:
        findings = [finding for finding in findings if finding.code != "reward.saturated"]  # It goes by the mean.
    live = np.zeros(0, bool) if sample is None else with_signal(sample, facts)
    if graded is not None:
        findings = [finding for finding in findings if not _is_disproved(finding, graded, facts)]
        live = graded.status == USEFUL if len(graded.status) >= len(live) else live
        links["path"] = _path(graded, facts)
    for finding in [*more, *(finding for outcome in outcomes for finding in outcome.findings)]:
        same = [each for each in findings if (each.code, each.subject) == (finding.code, finding.subject)]
        findings += [] if same else [finding]
    if live.any():
        links["signal"] = Link("signal", "ok", f"rewards vary in {live.sum():,} of {len(live):,} groups")
    if live.size and live.mean() < _WEAK and not any(f.is_problem and link_of(f.code) == "signal" for f in findings):
        findings.append(_weak_signal(live, step))
    links[PROGRESS] = Link(PROGRESS, "not checked", "no update was made")
    links["hacking"] = passing_link("hacking", list(_notes_of(outcomes)))

    verdict = form_verdict(step, findings, findings, links, True, notes)
    has_problem = any(finding.is_problem for finding in findings)
    doubt = next((outcome.not_checked for outcome in outcomes if outcome.could_not_judge), "")
    doubt = doubt or ("" if live.any() else "no row could be sampled")
    if doubt and not has_problem:
        verdict = replace(verdict, headline=f"the run could not be judged: {doubt}.")
    return findings, verdict, not (has_problem or doubt)


def _path(graded: Graded, facts: RunFacts) -> Link:
    passes = int(np.nansum(graded.passed))
    count, is_ok = f"{passes:,} of {graded.passed.size:,} rollouts", passes and not graded.is_mark_relative
    if facts.settings.success_is_defined:
        detail = f"{count} succeeded"
    else:
        basis = "only the top of what they earned" if graded.is_mark_relative else "a guess"
        detail = f"{count} reached {graded.pass_mark:.3g}, which is {basis}; set success_threshold to be sure"
    return Link("path", "ok" if is_ok else "not checked", detail)


def _notes_of(outcomes: Sequence[Outcome]) -> Iterator[Passed | NotChecked]:
    for outcome in outcomes:
        yield NotChecked(outcome.not_checked) if outcome.not_checked else Passed(outcome.passed)


def _before_training(finding: Finding, sample: Rollouts | None, facts: RunFacts) -> Finding:
    """In training these are notes until the run fails to learn. Here there is no run to wait for."""
    if finding.code == "completion.truncated" and sample is not None:
        cut, ended = (sample.score[rows & np.isfinite(sample.score)] for rows in (sample.truncated, ~sample.truncated))
        is_wasted = facts.objective.mask_truncated_completions or not cut.size or not np.ptp(cut)
        earns_less = bool(cut.size and ended.size and cut.mean() + cut.std() < ended.mean())
        if is_wasted or earns_less or sample.truncated.mean() >= _NEARLY_ALL_CUT:
            evidence = finding.evidence | {"samples": sample.samples_where(sample.truncated, most=1)}
            return replace(finding, severity="warning", evidence=evidence)
    return replace(finding, severity="warning") if finding.code == "reward.saturated" else finding


def _is_disproved(finding: Finding, graded: Graded, facts: RunFacts) -> bool:
    """The checks saw only a sample, and what is rare may have been missing from it."""
    useful = graded.status == USEFUL
    if finding.code == "signal.weak":
        return bool(useful.sum() >= max(_FEWEST_LIVE, _WEAK * len(useful)))
    if finding.code == "path.none":
        return bool(np.nansum(graded.passed))
    if finding.code == "reward.saturated":
        return bool(useful.any() or (graded.passed == 0).any())
    if finding.code == "reward.constant" and finding.subject in facts.reward_names:
        scores = graded.rows["rewards"][..., facts.reward_names.index(finding.subject)]
        return len(np.unique(scores[np.isfinite(scores)])) > 1
    return False


def _weak_signal(live: np.ndarray, step: int) -> Finding:
    return Finding(
        "signal.weak",
        "warning",
        step,
        "Rewards hardly differ within groups, so there is almost nothing to learn from.",
        {"summary": f"they vary in {live.sum():,} of {len(live):,} groups."},
        "most rows are too easy or too hard for this model. Choose other rows, or raise num_generations.",
    )


def too_long_prompts(tokens_by_row: Mapping[int, int], step: int) -> list[Finding]:
    if not tokens_by_row:
        return []
    count, named = len(tokens_by_row), ", ".join(map(str, sorted(tokens_by_row)[:5]))
    summary = f"{count:,} of those read do not, with up to {max(tokens_by_row.values()):,} tokens; see rows {named}."
    message = "Prompts do not fit the model's context, so it cannot answer them."
    fix = "filter or shorten them in the dataset, as TRL does not cut prompts."
    return [Finding("prompt.too_long", "warning", step, message, {"summary": summary}, fix)]
