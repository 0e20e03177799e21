"""Forms the verdict: which findings follow from which, what to fix first, and which checkpoint to ship."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..checks.base import NotChecked, Passed
from ..stats import Series
from ..stats.trend import Level, final_mean, find_level
from .catalogue import CODES_BY_LINK, link_of
from .findings import SEVERITIES, Finding, PastRollback, past_rollbacks, start_of, with_rollbacks
from .snapshot import PROGRESS, Best, Link, Verdict, status_of

_NO_SIGNAL = ("signal.weak", "path.none", "path.blocked", "reward.constant")
_BROKEN_POLICY = (
    "progress.constant_answer",
    "completion.truncated",
    "completion.degenerate",
    "entropy.collapse",
    "entropy.explosion",
    "kl.drift",
    "kl.spike",
)
_WRONG_GRADIENT = (
    "ratio.stale_sampler",
    "ratio.token_shift",
    "ratio.context",
    "ratio.unexplained",
    "ratio.dropout",
    "ratio.padding",
    "mask.foreign_tokens",
    "mask.padding",
    "group.mixed_prompts",
    "group.wrong_rows",
    "reward.inconsistent",
    "reference.mismatch",
    "policy.off_policy",
    "update.non_finite",
    "update.interference",
    "update.overshoot",
    "update.wrong_direction",
    "entropy.explosion",
    "hacking.shadow_gap",
    "hacking.behavior_drift",
    "reward.gameable",
)
_DIRECT_EFFECTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WRONG_GRADIENT, ("progress.collapse",)),
    **dict.fromkeys(("completion.truncated", "completion.degenerate", "entropy.collapse"), _NO_SIGNAL),
    **dict.fromkeys(("reward.unscored", "reward.hidden_tokens", "group.duplicates", "tool.unused"), _NO_SIGNAL),
    **dict.fromkeys(("routing.scale", "ratio.logits_processor"), _NO_SIGNAL),
    "prompt.too_long": (*_NO_SIGNAL, "completion.truncated", "completion.degenerate"),
    "progress.collapse": (*_NO_SIGNAL, *_BROKEN_POLICY, "tool.unused", "kl.beta_saturated", "update.no_gradient"),
    "reward.outage": ("progress.collapse", "reward.unscored", "reward.inconsistent", "hacking.behavior_drift"),
    "tool.failing": ("progress.collapse", "reward.outage"),
    "mask.eos": ("progress.collapse", "completion.truncated"),
    "mask.empty": ("update.no_gradient", "completion.truncated"),
    "correction.starved": ("update.no_gradient", "progress.slow"),
    "update.no_effect": ("progress.slow",),
    **dict.fromkeys(("progress.slow", "progress.no_direction"), ("progress.stalled",)),
    "reward.rejects_solution": (*_NO_SIGNAL, "reward.gameable"),
    "progress.constant_answer": (*_NO_SIGNAL, "entropy.collapse"),
    "prompt.uninformative": ("progress.constant_answer",),
    "path.none": ("signal.weak", "path.blocked"),
    **dict.fromkeys(("signal.weak", "path.blocked", "reward.saturated"), ("routing.idle",)),
}
# Whatever is wrong with the training itself can keep the reward from rising.
_MAY_STALL = {code for link, codes in CODES_BY_LINK.items() if link not in ("guard", "progress") for code in codes}
_ANY = "*"
# By code and subject: the codes that fool its check, or say the same and more. One fault gets one name.
_HIDDEN_BY: dict[tuple[str, str], tuple[str | tuple[str, str], ...]] = {
    ("kl.drift", ""): ("ratio.dropout", "reference.mismatch"),
    ("kl.spike", ""): ("ratio.dropout",),
    ("policy.off_policy", ""): ("ratio.dropout",),
    ("group.duplicates", ""): (
        "ratio.temperature",
        "ratio.truncated_sampling",
        "ratio.logits_processor",
        "ratio.token_shift",
    ),
    ("progress.collapse", "shadow"): ("hacking.shadow_gap",),
    ("update.overshoot", ""): ("update.wrong_direction",),
    ("progress.slow", ""): ("update.wrong_direction", "kl.holds_back"),
    ("progress.no_direction", ""): ("update.wrong_direction", "progress.constant_answer"),
    ("reward.constant", _ANY): ("reward.rejects_solution",),
    ("progress.stalled", ""): ("progress.constant_answer",),
    ("progress.plateau", ""): ("progress.constant_answer",),
    ("prompt.uninformative", "swap"): ("progress.constant_answer",),
    ("progress.constant_answer", ""): (("prompt.uninformative", ""),),  # The prompts themselves are alike or empty.
}
# Their own advice is for when no cause is known.
_SYMPTOMS = ("progress.collapse", "progress.stalled", "progress.no_direction", "signal.weak")


def in_light_of(finding: Finding, others: Collection[Finding]) -> Finding | None:
    """A finding as it is told beside the others that are open, or `None` if one of them hides it."""
    hidden_by = _HIDDEN_BY.get((finding.code, finding.subject)) or _HIDDEN_BY.get((finding.code, _ANY), ())
    if any(other.code in hidden_by or (other.code, other.subject) in hidden_by for other in others):
        return None
    if finding.code not in _SYMPTOMS:
        return finding
    cause = _cause_of(finding.code, {other.code for other in others if other.is_problem} - {"path.none"})
    if cause is None:
        return finding
    fix = f"this likely follows from {cause}, so mend that first."
    checkpoint = finding.evidence.get("last_good_checkpoint")
    if checkpoint:
        fix += f" Then resume from {checkpoint}."
    return replace(finding, fix=fix)


def effects_of(code: str, among: Collection[str]) -> list[str]:
    """Those of the codes that `code` can account for, by itself or through others."""
    reached: set[str] = set()
    waiting = [code]
    while waiting:
        new = set(_DIRECT_EFFECTS.get(waiting.pop(), ())) - reached
        reached |= new
        waiting += new
    if code in _MAY_STALL or code == "progress.collapse":
        reached |= {"progress.stalled", "progress.no_direction"}
    return [other for other in dict.fromkeys(among) if other in reached and other != code]


def _cause_of(code: str, among: Collection[str]) -> str | None:
    """Of the codes that can account for `code`, the one that accounts for the most of the rest."""
    causes = [other for other in sorted(among) if effects_of(other, [code])]
    return max(causes, key=lambda cause: len(effects_of(cause, causes)), default=None)


_LINKS = (*CODES_BY_LINK, "custom")
# A fault in any other link may be why the run makes no progress.
_CAUSES_FIRST = (*(name for name in _LINKS if name != PROGRESS), PROGRESS)
_SHOWN_ONLY_WHEN_FAILING = ("guard", "custom")
_LEVEL = {"progress.plateau", "progress.stalled"}
_NOTHING_YET = "there has been nothing to check yet"


def lead_of(findings: Sequence[Finding]) -> Finding:
    """The one to fix first: it accounts for the most of the others, or else it is in the earliest link."""
    for finding in findings:
        if finding.code == "guard.crashed":
            return finding

    def priority(finding: Finding) -> tuple[int, ...]:
        effects = len(_effects(finding, findings))
        # Of two that can each explain the other, the earlier is the cause.
        as_a_cause = (effects, -finding.step, finding.code == "progress.collapse") if effects else (0, 0, False)
        return *as_a_cause, -_CAUSES_FIRST.index(link_of(finding.code)), finding.severity == "error"

    return max(findings, key=priority)


def _effects(cause: Finding, among: Sequence[Finding]) -> list[str]:
    """What was found long before it does not follow from it. A stall has no start, so it may."""
    earliest = cause.step - max(20, cause.step // 4)
    return effects_of(cause.code, [f.code for f in among if f.step >= earliest or f.code == "progress.stalled"])


def form_verdict(
    step: int,
    findings: Sequence[Finding],
    still_open: Sequence[Finding],
    passing: Mapping[str, Link],
    has_ended: bool,
    remarks: Sequence[str] = (),
) -> Verdict:
    """`passing` has the links as they stand where no finding is open."""
    problems = sorted((f for f in still_open if f.is_problem), key=lambda finding: finding.severity != "error")
    links = []
    for name in _LINKS:
        mine = [finding for finding in problems if link_of(finding.code) == name]
        if mine:
            codes = ", ".join(dict.fromkeys(finding.code for finding in mine))
            links.append(Link(name, "error" if mine[0].severity == "error" else "warning", codes))
        elif name not in _SHOWN_ONLY_WHEN_FAILING:
            links.append(passing.get(name) or Link(name, "not checked", _NOTHING_YET))

    notes = []
    cleared = {finding.code for finding in findings if finding.is_problem} - {f.code for f in problems}
    interruption = next((f for f in still_open if f.code == "guard.crashed" and not f.is_problem), None)
    has_ended = has_ended and not interruption
    status = status_of(links)
    lead = lead_of(problems) if problems else None
    if lead is None:
        headline = _without_a_problem(step, links, bool(cleared), has_ended)
        headline = f"interrupted after step {step}; {headline}" if interruption else headline
    else:
        headline = f"fix {lead.code} first. {lead.message}"
        effects = _effects(lead, problems)
        if effects:
            notes.append(f"Likely effects of {lead.code}: {', '.join(effects)}.")
    if cleared:
        notes.append(f"Found earlier, and since cleared: {', '.join(sorted(cleared))}.")
    withdrawn = ({f.code for f in findings} & _LEVEL) - {f.code for f in still_open} - cleared
    if withdrawn and status == "ok":
        notes.append(f"Withdrawn, as the reward has risen since: {', '.join(sorted(withdrawn))}.")
    rollbacks = past_rollbacks(findings)
    if rollbacks:
        notes.append(f"The run was rolled back {'once' if len(rollbacks) == 1 else f'{len(rollbacks)} times'}.")
        headline = rollbacks[-1].added_to(headline, leads=status == "not checked" and not interruption)
    return Verdict(
        step,
        headline,
        links,
        status,
        notes=[*notes, *remarks],
        lead=lead.code if lead else "",
        is_healthy=has_ended and status == "ok",
        remarks=list(remarks),
        still_open=[finding.key for finding in problems],
    )


def passing_link(name: str, statuses: Sequence[Passed | NotChecked]) -> Link:
    """A link is ok on evidence that it works, and not because nothing was found."""
    details = [each.detail for each in statuses if isinstance(each, Passed) and each.detail]
    unchecked = [each for each in statuses if isinstance(each, NotChecked)]
    for each in unchecked:
        if each.blocks_ok:
            return Link(name, "not checked", each.reason)
    if not details:
        return Link(name, "not checked", unchecked[0].reason if unchecked else _NOTHING_YET)
    if unchecked:
        details.append(f"not checked in full: {unchecked[0].reason}")
    return Link(name, "ok", "; ".join(details))


def _without_a_problem(step: int, links: list[Link], had_one: bool, has_ended: bool) -> str:
    if not step:
        return "no step was run, so nothing was checked."
    progress, unchecked = links[0], sum(link.status == "not checked" for link in links)
    gaps = f" {unchecked} of {len(links)} links {'was' if unchecked == 1 else 'were'} not checked." if unchecked else ""
    if progress.status != "ok":
        return f"no problem {'now' if had_one else 'found'}, but no proof that it learns: {progress.detail}.{gaps}"
    return f"{'Healthy' if has_ended else 'learning so far'}: {progress.detail}.{gaps}"


@dataclass(frozen=True)
class Issue:
    """The latest finding of one code and subject, with every step at which it was raised."""

    finding: Finding
    steps: list[int]
    cleared: bool = False
    abandoned_by: PastRollback | None = None

    @property
    def is_over(self) -> bool:
        return self.cleared or self.abandoned_by is not None

    @property
    def is_open_problem(self) -> bool:
        return self.finding.is_problem and not self.cleared


def issues_of(findings: Sequence[Finding], verdict: Verdict) -> list[Issue]:
    """Open problems, the verdict's lead first, then cleared ones, then notes."""
    issues: dict[tuple[str, str], Issue] = {}
    for finding, rollback in with_rollbacks(findings):
        key = finding.code, finding.subject
        earlier = issues.get(key)
        steps = earlier.steps if earlier else []
        if finding.step not in steps:  # A rollback runs steps twice.
            steps.append(finding.step)
        # A problem from before the abandoned steps outlives its repeats among them.
        if not (rollback and earlier and earlier.is_open_problem):
            cleared = finding.is_problem if rollback else verdict.has_cleared(finding)
            issues[key] = Issue(finding, steps, cleared, rollback)

    def urgency(issue: Issue) -> tuple[int, ...]:
        finding = issue.finding
        link, severity = _LINKS.index(link_of(finding.code)), SEVERITIES.index(finding.severity)
        return not finding.is_problem, issue.cleared, finding.code != verdict.lead, link, -severity

    return sorted(issues.values(), key=urgency)


_SURE = 2.0  # standard errors
_TRIVIAL_SHARE, _RULED_OUT_SHARE = 0.03, 0.4  # of the run's gain: what later steps seem to add, and may at most
_WORTH_SAYING = 0.8  # A run could have stopped if this share of its steps would have done.
_RHO_OF_PROMPTS = 0.9  # Easy and hard prompts may come in runs. Held-out prompts are the same each time.


def find_best(
    scores: Mapping[str, Series], findings: Sequence[Finding], open_codes: Collection[str], saved: Mapping[int, Path]
) -> Best | None:
    """`None` where nothing was scored before the trouble began.

    Args:
        scores: By the keys of `SCORES`.
        saved: The checkpoints that exist, by step.
    """
    troubles = sorted(
        (_last_good_step(finding), finding.code)
        for finding, rollback in with_rollbacks(findings)
        if rollback is None and rules_out_later_steps(finding)
    )
    limit, cause = math.inf, None
    for last_good, code in reversed(troubles):
        if code in open_codes or not _ends_higher(scores, last_good, limit):
            limit, cause = last_good, code
    found = _score_until(scores, limit)
    if not found:
        return None
    by, series = found
    level = find_level(series, _RHO_OF_PROMPTS if by == "training" else 0.0)
    step = int(min(_pick(level, level.steps), limit))
    enough_at = _enough_at(level, step)
    allowed = [at for at in saved if at <= limit and not _is_unsaved(at, findings, open_codes)]
    if not allowed:
        return Best(by, step, level.at(step), before=cause, enough_at=enough_at)
    kept = int(_pick(level, allowed))
    step = kept if level.at(step) - level.at(kept) <= level.error(step, kept) / 2 else step
    return Best(by, step, level.at(step), saved[kept].name, level.at(kept), cause, enough_at)


def _is_unsaved(step: int, findings: Sequence[Finding], open_codes: Collection[str]) -> bool:
    """Whether that checkpoint lacks what was trained. A finding that stays open is not raised again at each save."""
    found = [finding for finding in findings if "unsaved_step" in finding.evidence]
    return any(each.step == step or (each.step < step and each.code in open_codes) for each in found)


def rules_out_later_steps(finding: Finding) -> bool:
    """Whether it is a hack, a collapse or the like."""
    is_hack = link_of(finding.code) == "hacking" and finding.code != "hacking.shadow_overlap"
    ruins = ("progress.collapse", "progress.constant_answer", "completion.degenerate", "update.wrong_direction")
    return finding.is_problem and (is_hack or finding.code in ruins)


def _last_good_step(finding: Finding) -> int:
    """A step's training rewards are earned by the weights of the step before, and a held-out score by its own."""
    return start_of(finding) - (1 if finding.subject.startswith(("evaluation", "shadow")) else 2)


def _score_until(scores: Mapping[str, Series], step: float) -> tuple[str, Series] | None:
    """The most trusted that can tell steps apart, which one held-out score cannot."""
    for by in ("shadow", "evaluation"):
        part = scores[by].part(until=step)
        if len(part) > 1:
            return by, part
    part = scores["training"].part(until=step + 1)
    return ("training", part) if len(part) else None


def _ends_higher(scores: Mapping[str, Series], last_good: int, limit: float) -> bool:
    """A trouble that is over is forgiven only if the run went on to do surely better than before it."""
    found = _score_until(scores, limit)
    before = found[1].part(until=last_good + 1) if found else None
    if not found or not before:
        return True  # There is nothing earlier to prefer.
    (now, error), (then, earlier_error) = final_mean(found[1]), final_mean(before)
    return now - then > _SURE * math.hypot(error, earlier_error if len(before) > 3 else error)


def _pick(level: Level, steps: Iterable[float]) -> float:
    """The latest that is within half a standard error of the highest. A slow rise is likelier than a fall."""
    steps = sorted(steps, reverse=True)
    top = max(steps, key=level.at)
    return next(step for step in steps if level.at(top) - level.at(step) <= level.error(top, step) / 2)


def _enough_at(level: Level, best: int) -> int | None:
    first = level.steps[0]
    gain = level.at(best) - level.at(first)
    if gain <= _SURE * level.error(best, first):
        return None
    for step in level.steps[level.steps <= _WORTH_SAYING * level.steps[-1]]:
        later, error = level.at(best) - level.at(step), level.error(best, step)
        if later <= max(_TRIVIAL_SHARE * gain, error / 2) and later + _SURE * error <= _RULED_OUT_SHARE * gain:
            return int(step)
    return None
