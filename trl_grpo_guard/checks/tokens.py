"""The link "tokens": are the right tokens in the loss, and do the completions end and make sense?"""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from ..learned.sample import is_filler, own_texts, words
from ..monitor import keys
from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts
from .answers import one_text_since
from .base import NotChecked, Outcome, Passed, check, finding_for
from .curves import LASTING_STEPS, has_fallen, is_doing_well, is_falling, is_flat, is_stalled
from .signal import tied_stretch

_GROUPS = 16
_EMPTY_BATCHES = 3
_ROWS_WITH_A_STOP, _EARLY_ENDS = 4, 8
_FEW_CUT, _MOSTLY_CUT, _NEARLY_ALL_CUT = 0.6, 0.8, 0.9
_SHORTEST_CAP = 32  # A shorter length that never changes is more likely the length of the answer.
_DEGENERATE, _SOUND = 0.75, 0.3  # shares of completions
_READ_FOR_FILLER = 16  # rollouts
_LONG_LOOP = 16  # tokens


def measure_masks(history: History, record: StepRecord) -> None:
    rollouts, loss = record.rollouts, record.loss
    if rollouts is not None and rollouts.tokens is not None:
        history.add(keys.TRAINED_TOKENS, float(rollouts.tokens.trained.sum()))
    if loss is None or history[keys.STOP_IS_TRAINED].highest > 0:
        return
    rows_with_a_stop, trained_stops = loss.stops
    if rows_with_a_stop:
        history.add(keys.STOP_IS_TRAINED, trained_stops / rows_with_a_stop, rows_with_a_stop)
    if rollouts is not None and rollouts.tokens is not None:
        ends_early = rollouts.tokens.ends_early > 0
        history.add(keys.ENDS_EARLY, float(ends_early.mean()), ends_early.size)
        history.widen(keys.EARLY_END_LENGTH, rollouts.lengths[ends_early])


@check("trained_tokens", "tokens", Evidence.MODEL)
def trained_tokens(history: History) -> Iterator[Outcome]:
    rollouts, series = history.latest.rollouts, history[keys.TRAINED_TOKENS]
    if rollouts is None or rollouts.tokens is None:
        return
    trained = int(rollouts.tokens.trained.sum())
    if trained:
        yield Passed(f"{trained:,} tokens of {rollouts.lengths.size} rollouts can be trained")
    elif series.highest > 0 and series.streak(lambda count: count == 0).points < _EMPTY_BATCHES:
        yield NotChecked("the latest batch had no token to train")
    else:
        is_masked = history.facts.objective.mask_truncated_completions and rollouts.truncated.any()
        case = "truncated" if is_masked else None
        yield finding_for(history, "mask.empty", case, truncated=rollouts.truncated.mean())


@check("foreign_tokens", "tokens", Evidence.MODEL)
def foreign_tokens(history: History) -> Iterator[Outcome]:
    """Tokens that no sampler chose show in the rollout's own mask, or by a sampler log-prob of exactly 0."""
    rollouts, loss = history.latest.rollouts, history.latest.loss
    if rollouts is None or rollouts.tokens is None:
        return
    marked = int(rollouts.tokens.foreign.sum())
    if marked:
        evidence = {"tokens": marked, "samples": rollouts.samples_where(rollouts.tokens.foreign > 0)}
        yield finding_for(history, "mask.foreign_tokens", evidence=evidence)
    elif loss and loss.filler:
        count, logp = loss.filler
        evidence = {"tokens": count, "samples": []}
        yield finding_for(history, "mask.foreign_tokens", "zero_logps", evidence=evidence, logp=logp)
    else:
        yield Passed()


@check("trained_stop", "tokens", Evidence.MODEL)
def trained_stop(history: History) -> Iterator[Outcome]:
    stops = history[keys.STOP_IS_TRAINED]
    if stops.highest > 0:
        yield Passed()
        return
    early = history[keys.ENDS_EARLY].recent(weight=256)
    # Those that all end at one or two lengths have met another limit.
    if early.total >= max(_EARLY_ENDS, early.weight / 5) and history.span(keys.EARLY_END_LENGTH) >= 2:
        yield finding_for(history, "mask.eos", "dropped", early=early)
    elif stops.weight >= _ROWS_WITH_A_STOP:
        yield finding_for(history, "mask.eos", rows=stops.weight)


def measure_truncation(history: History, record: StepRecord) -> None:
    logged, rollouts = record.logged, record.rollouts
    if logged.truncated is not None:
        if 0 <= logged.truncated <= 1:
            history.add(keys.TRUNCATED, logged.truncated)
            history.notes.pop(keys.TRUNCATION_CAP, None)
    elif logged.length is not None:
        # Older logs have only the mean length, which stands still at the cap when every completion hits it.
        lengths = history[keys.LENGTH]
        longest = lengths.highest
        is_a_cap = longest >= _SHORTEST_CAP and longest % 1 == 0 and lengths.values.count(longest) > 1
        cap = record.run.max_completion_length or 0
        if longest > cap:  # The setting is unknown, or holds for each of several turns.
            cap = int(longest) if is_a_cap else 0
        history.notes[keys.TRUNCATION_CAP] = cap
        # This is the share that would give that mean, if the rest were half as long.
        history.add(keys.TRUNCATED, max(2 * logged.length / cap - 1, 0.0) if cap else 0.0)
    if rollouts is not None and rollouts.truncated.any():
        history.widen(keys.TRUNCATED_SCORE, rollouts.score[rollouts.truncated])


@check("truncation", "tokens", looks_back=True)
def truncation(history: History) -> Iterator[Outcome]:
    cut = history[keys.TRUNCATED].recent(LASTING_STEPS, _GROUPS)
    if not cut.points:
        yield NotChecked("the share of truncated completions is not logged")
        return
    cap, length = history.notes.get(keys.TRUNCATION_CAP), history[keys.LENGTH].recent(LASTING_STEPS, _GROUPS).mean
    if cut.mean < _FEW_CUT:
        yield Passed(f"{1 - cut.mean:.0%} of completions end by themselves" if cap is None else "")
    if cap and length < cap / 2:
        yield Passed(f"the mean length is {length:.0f} of {cap:,} tokens, so most completions end by themselves")
    elif cap:
        reason = f"the mean length is {length:.0f} of {cap:,} tokens, and the share that is cut off is not logged"
        yield NotChecked(reason, blocks_ok=cut.mean > 0.5)
    elif cap is not None:
        yield NotChecked("the share of truncated completions is not logged")
    elif cut.mean > 0.5:
        yield NotChecked(f"{cut.mean:.0%} of completions are cut off", blocks_ok=True)
    if cut.mean <= _MOSTLY_CUT or cut.weight < (2 if history.final else _GROUPS):
        return
    if is_falling(history) and not has_fallen(history):  # It may be the effect of a collapse that is not sure yet.
        return
    does_harm = _truncation_does_harm(history, cut.mean)
    if does_harm or is_doing_well(history) or history.final:
        rollouts = history.latest.rollouts
        samples = rollouts.samples_where(rollouts.truncated, most=1) if rollouts and does_harm else []
        yield finding_for(
            history,
            "completion.truncated",
            "estimated" if cap else None,
            severity="warning" if does_harm else "info",
            evidence={"share": cut.mean, "samples": samples},
            at_first=history[keys.TRUNCATED].first(3).mean,
            length=length,
            cap=cap,
        )


def _truncation_does_harm(history: History, share: float) -> bool:
    fall = history.falls.get(keys.TRAINING)
    if fall:
        # A run that did well with its completions cut off has another reason if it fails later.
        before = history[keys.TRUNCATED].between(fall.since - 1 - 2 * LASTING_STEPS, fall.since - 1)
        return not before.mean > _FEW_CUT
    if is_doing_well(history):
        return False
    nearly_all = share > _NEARLY_ALL_CUT
    mostly_ties = tied_stretch(history) is not None
    if keys.TRUNCATED_SCORE in history.ranges:
        # Where those that are cut off still differ in reward, the cap leaves something to learn from.
        is_wasted = not history.span(keys.TRUNCATED_SCORE) and (nearly_all or mostly_ties)
    else:
        is_wasted = mostly_ties or (history.final and nearly_all and is_flat(history))
    return is_wasted or (nearly_all and is_stalled(history))


def measure_degeneration(history: History, record: StepRecord) -> None:
    groups, length = _own_texts(record.rollouts), record.logged.length
    if not groups:
        if length is not None:
            history.add(keys.DEGENERATE + "empty", float(length <= min(1.5, history[keys.LENGTH].highest / 2)))
        return
    texts = [text for group in groups for text in group]
    some = texts[:: math.ceil(len(texts) / _READ_FOR_FILLER)]
    history.add(keys.DEGENERATE + "empty", sum(not text.strip() for text in texts) / len(texts))
    history.add(keys.DEGENERATE + "loops", sum(map(is_filler, some)) / len(some))
    history.add(keys.DEGENERATE + "same", _commonest(texts)[1] / len(texts))


def _own_texts(rollouts: Rollouts | None) -> list[list[str]]:
    """By group. Empty where the step has no text."""
    if rollouts is None or not rollouts.has_text:
        return []
    return [own_texts(rollouts, group) for group in range(len(rollouts.routes))]


def _commonest(texts: list[str]) -> tuple[str, int]:
    return Counter(map(str.strip, texts)).most_common(1)[0]


@check("degeneration", "tokens", looks_back=True)
def degeneration(history: History) -> Iterator[Outcome]:
    """The model has stopped doing the task: its completions are empty, filler, or one text whatever the prompt."""
    is_sound = True
    for kind in ("empty", "loops", "same"):
        series = history[keys.DEGENERATE + kind]
        if not series.highest > _SOUND:
            continue
        steps = LASTING_STEPS if series.lowest < _SOUND else 0  # What was so from the start is no passing dip.
        latest = series.recent(steps, _GROUPS)
        since = series.streak(lambda share: share >= 0.5).since
        if kind == "same":
            since = one_text_since(history) if latest.mean > _DEGENERATE else 0
            if not since:
                continue
        is_sound &= latest.mean <= _SOUND
        if latest.mean > _DEGENERATE and series.latest >= 0.5 and latest.weight >= _GROUPS and latest.steps >= steps:
            finding = _degeneration_finding(history, kind, latest.mean, since)
            yield finding
            # Under a cap of a few tokens that completions always ran into, a loop and one text are the same news.
            if finding.is_problem or history[keys.TRUNCATED].latest > _DEGENERATE:
                return
    if is_sound:
        yield Passed()


def _degeneration_finding(history: History, kind: str, share: float, since: int) -> Finding:
    rollouts, lengths = history.latest.rollouts, history[keys.LENGTH]
    groups = _own_texts(rollouts)
    places = _examples(groups, kind)
    length = lengths.latest
    if not lengths.count:
        length = max((len(words(groups[group][place])) for group, place in places), default=0)
    return finding_for(
        history,
        "completion.degenerate",
        kind,
        severity="info" if kind == "loops" and _may_be_the_answer(history, length) else "warning",
        evidence={"since_step": since, "samples": [rollouts.sample(*place) for place in places] if rollouts else []},
        subject=kind,
        share=share,
    )


def _examples(groups: list[list[str]], kind: str) -> list[tuple[int, int]]:
    """The group and place of up to two texts of this kind, from different groups."""
    if not groups:
        return []
    commonest = _commonest([text for texts in groups for text in texts])[0]
    tests: dict[str, Callable[[str], bool]] = {
        "empty": lambda text: not text.strip(),
        "loops": is_filler,
        "same": lambda text: text.strip() == commonest,
    }
    places = []
    for group, texts in enumerate(groups[:_GROUPS]):
        places += [(group, place) for place, text in enumerate(texts) if tests[kind](text)][:1]
    return places[:2]


def _may_be_the_answer(history: History, length: float) -> bool:
    """A few tokens that repeat may be, and so may a grid that the model has always written and that ends by itself."""
    cut = history[keys.TRUNCATED]
    if has_fallen(history) or is_stalled(history):
        return False
    if cut.recent(weight=_GROUPS).mean > _DEGENERATE:
        return length < _LONG_LOOP and cut.first(3).mean > _SOUND
    return length < _LONG_LOOP or (cut.count > 0 and history[keys.DEGENERATE + "loops"].first(3).mean > _DEGENERATE)
