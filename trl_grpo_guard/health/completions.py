"""Do completions end, and do they say anything?"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.checks import NotChecked, Outcome, Passed, check
from ..core.findings import Finding
from ..core.history import History
from ..core.records import StepRecord
from ..core.rollouts import Rollouts
from .course import LASTING_STEPS, TRAINING, has_fallen, is_doing_well, is_falling, is_flat, is_stalled
from .signal import dead_stretch

_MOSTLY_CUT, _CUT_NO_MORE, _NEARLY_ALL = 0.8, 0.6, 0.9
_SHORTEST_CAP = 32  # A shorter length that never changes is more likely the length of the answer.
_DEGENERATE, _SOUND = 0.75, 0.3  # shares of completions
_GROUPS = 16
_READ_ROLLOUTS, _READ_WORDS = 16, 96
_LONG_LOOP = 16  # tokens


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
    if flags := _read(rollouts):
        for kind, flagged in flags.items():
            history.add(f"degenerate/{kind}", sum(flagged.values()) / len(flagged))
    elif logged.length is not None:
        history.add("degenerate/empty", float(logged.length <= min(1.5, lengths.highest / 2)))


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
        return
    yield NotChecked(f"{cut.mean:.0%} of completions are cut off")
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


@check("tokens", looks_back=True)
def degeneration(history: History) -> Iterator[Outcome]:
    rollouts, lengths, is_sound = history.latest.rollouts, history["length"], True
    for kind, what in (("empty", "are empty"), ("loops", "repeat a few tokens")):
        series = history[f"degenerate/{kind}"]
        if not series.highest > _SOUND:
            continue
        steps = LASTING_STEPS if series.lowest < _SOUND else 0  # What was so from the start is no passing dip.
        latest = series.recent(steps, _GROUPS)
        is_sound &= latest.mean <= _SOUND
        if latest.mean <= _DEGENERATE or series.latest < 0.5 or latest.weight < _GROUPS or latest.steps < steps:
            continue
        since = series.streak(lambda share: share >= 0.5).since
        places = [place for place, flagged in _read(rollouts).get(kind, {}).items() if flagged][:2]
        # A few tokens that repeat may be the answer, as long as nothing has gone wrong with the reward.
        is_harmless = kind == "loops" and not (
            lengths.latest >= _LONG_LOOP or has_fallen(history) or is_stalled(history)
        )
        length = f" The mean length is {lengths.latest:.3g}, and was {lengths.highest:.3g} at most." * bool(
            lengths.count
        )
        yield Finding(
            "completion.degenerate",
            "info" if is_harmless else "warning",
            history.step,
            f"Completions {what}, since step {since}.",
            {
                "summary": f"{latest.mean:.0%} of the latest {'are' if kind == 'empty' else 'do'}.{length}",
                "since_step": since,
                "samples": [rollouts.sample(*place) for place in places if rollouts],
            },
            "if the reward pays for such text, as a length penalty or a count of words can, mend the reward. "
            "Otherwise lower learning_rate, and go back to a checkpoint from before.",
            subject=kind,
        )
    if is_sound:
        yield Passed()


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


def _read(rollouts: Rollouts | None) -> dict[str, dict[tuple[int, int], bool]]:
    """A few rollouts, spread over the groups, so that the cost does not grow with the batch."""
    if rollouts is None or not np.isfinite(rollouts.completion_hashes[0, 0]):
        return {}
    places = np.argwhere(rollouts.present)
    chosen = places[np.linspace(0, len(places) - 1, min(_READ_ROLLOUTS, len(places))).astype(int)].tolist()
    width = rollouts.present.shape[1]
    texts = {(group, index): _own_text(rollouts.completions[group * width + index]) for group, index in chosen}
    return {
        "empty": {place: text is not None and not text.strip() for place, text in texts.items()},
        "loops": {place: text is not None and _loops(text) for place, text in texts.items()},
    }


def _own_text(completion: Any) -> str | None:
    """`None` for an agent's turns, which may rightly hold no text."""
    if isinstance(completion, str):
        return completion
    if len(completion) != 1 or completion[0].get("tool_calls"):
        return None
    return " ".join(value for key, value in completion[0].items() if key != "role" and isinstance(value, str))


def _loops(text: str) -> bool:
    tail = text[-12 * _READ_WORDS :]
    words = tail.split()[-_READ_WORDS:]
    if len(words) >= 6:
        return len(set(pairwise(words))) <= max(2, len(words) // 4)
    return len(tail) >= 24 and len(set(pairwise(tail[-_READ_WORDS:]))) <= len(tail[-_READ_WORDS:]) // 8
