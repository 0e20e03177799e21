"""Do completions end?"""

import math
from collections.abc import Iterator

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import StepRecord
from .base import NotChecked, Outcome, Passed, check
from .course import LASTING_STEPS, TRAINING, has_fallen, is_doing_well, is_falling, is_flat, is_stalled
from .signal import dead_stretch

_MOSTLY_CUT, _CUT_NO_MORE, _NEARLY_ALL = 0.8, 0.6, 0.9
_SHORTEST_CAP = 32  # A shorter length that never changes is more likely the length of the answer.
_GROUPS = 16


def measure(history: History, record: StepRecord) -> None:
    logged, rollouts, lengths = record.logged, record.rollouts, history["length"]
    if logged.truncated is not None:
        history.add("truncated", logged.truncated if 0 <= logged.truncated <= 1 else None)
    elif logged.length is not None:
        # Older logs have only the mean length, which stands still at the cap when every completion hits it.
        is_a_cap = (
            lengths.highest >= _SHORTEST_CAP and lengths.highest % 1 == 0 and lengths.values.count(lengths.highest) > 1
        )
        cap = record.run.max_completion_length or (lengths.highest if is_a_cap else math.inf)
        history.add("truncated", max(2 * min(logged.length / cap, 1.0) - 1, 0.0))  # as if the rest were half as long
    if rollouts is not None and rollouts.truncated.any():
        history.widen("score when cut", rollouts.score[rollouts.truncated])


@check("tokens", looks_back=True)
def truncation(history: History) -> Iterator[Outcome]:
    series = history["truncated"]
    cut = series.recent(LASTING_STEPS, _GROUPS)
    if not cut.points:
        yield NotChecked("the share of truncated completions is not logged")
        return
    if cut.mean < _CUT_NO_MORE:
        is_logged = history.latest.logged.truncated is not None or history.final
        yield Passed(f"{1 - cut.mean:.0%} of completions end by themselves" * is_logged)
    if cut.mean > 0.5:
        yield NotChecked(f"{cut.mean:.0%} of completions are cut off", is_a_doubt=True)
    if (
        cut.mean <= _MOSTLY_CUT
        or cut.weight < (2 if history.final else _GROUPS)
        or (is_falling(history) and not has_fallen(history))
    ):
        return
    learns, is_mostly_tied = is_doing_well(history), dead_stretch(history) is not None
    if "score when cut" in history.ranges:
        # Where those that are cut off still differ in reward, the cap leaves something to learn from.
        is_wasted = not history.span("score when cut") and (cut.mean > _NEARLY_ALL or is_mostly_tied)
    else:
        is_wasted = is_mostly_tied or (history.final and cut.mean > _NEARLY_ALL and is_flat(history))
    if fall := history.falls.get(TRAINING):
        # A run that did well with its completions cut off has another reason if it fails later.
        does_harm = not series.between(fall.since - 1 - 2 * LASTING_STEPS, fall.since - 1).mean > _CUT_NO_MORE
    else:
        does_harm = not learns and (is_wasted or (is_stalled(history) and cut.mean > _NEARLY_ALL))
    if does_harm or learns or history.final:
        yield _truncated(history, cut.mean, does_harm, learns)


def _truncated(history: History, share: float, does_harm: bool, learns: bool) -> Finding:
    series, rollouts = history["truncated"], history.latest.rollouts
    cap = history.facts.max_completion_length or history.latest.logged.longest
    first, since = (
        series.between(series.start, max(series.start + 3, series.steps[0])).mean,
        series.streak(lambda cut: cut > 0.5).since,
    )
    fix = "read a completion. If it was cut before its answer, raise max_completion_length. "
    if first < 0.5 and since > LASTING_STEPS:
        proof = f"at the start {first:.0%} were, and most have been since step {since}"
        fix = "the model has learned not to stop. Make a finished completion earn more than one that is cut off."
    elif share > 0.995:
        proof = "none ends by itself, so the model may never stop"
        fix += "If it goes on after it, check the end-of-sequence token and the chat template."
    else:
        proof = "some do end, so the model can stop"
        fix += (
            "If it rambles on, a higher cap only costs more: ask for a shorter answer, or warm-start the model on some."
        )
    return Finding(
        "completion.truncated",
        "warning" if does_harm else "info",
        history.step,
        f"{share:.0%} of completions are cut off at the length limit{f' of {cap:.0f} tokens' if cap else ''}.",
        {
            "summary": f"{proof}.{' The reward is rising or high all the same.' * learns}",
            "share": share,
            "samples": rollouts.samples_where(rollouts.truncated, most=1) if rollouts and does_harm else [],
        },
        fix,
    )
