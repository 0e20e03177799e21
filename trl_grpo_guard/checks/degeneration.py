"""Has the model stopped doing the task: are its completions empty, filler, or one text whatever the prompt?"""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..learned.sample import is_filler, own_part, prompt_text, words
from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import StepRecord
from ..monitor.rollouts import Rollouts
from ..stats import Series
from .base import Outcome, Passed, check
from .course import LASTING_STEPS, has_fallen, is_stalled

_DEGENERATE, _SOUND = 0.75, 0.3  # shares of completions
_GROUPS = 16
_READ_FOR_FILLER, _READ_OF_A_GROUP = 16, 8  # rollouts
_LONG_LOOP = 16  # tokens
# So many groups on end must agree. If a tenth of the rows have another answer, the first count has a chance of 0.2%.
# Once groups have settled on other texts, a run gives many such chances, so until its end it takes the second.
_SURE_GROUPS, _SURE_GROUPS_WITH_LABELS, _STRAY_TEXTS, _AGREEING = 60, 160, 2, 0.99
_MEND_THE_REWARD = (
    "if the reward pays for such text, as a length penalty or a count of words can, mend the reward. Otherwise lower "
    "learning_rate, and go back to a checkpoint from before."
)
_KINDS = {
    "empty": ("Completions are empty", "are", _MEND_THE_REWARD),
    "loops": ("Completions end in filler that repeats", "do", _MEND_THE_REWARD),
    "same": (
        "Every prompt gets the same text",
        "are that text",
        "read the text. If it earns well whatever was asked, add a reward that compares it with the row. Then go back "
        "to a checkpoint from before.",
    ),
}


def measure(history: History, record: StepRecord) -> None:
    """`degenerate/KIND` is a share of the rollouts."""
    logged, rollouts = record.logged, record.rollouts
    if rollouts is None or not (groups := _own_texts(rollouts)):
        if logged.length is not None:
            history.add("degenerate/empty", float(logged.length <= min(1.5, history["length"].highest / 2)))
        return
    texts = [text for group in groups for text in group]
    history.add("degenerate/empty", sum(not text.strip() for text in texts) / len(texts))
    some = texts[:: -(-len(texts) // _READ_FOR_FILLER)]
    history.add("degenerate/loops", sum(map(is_filler, some)) / len(some))
    history.add("degenerate/same", Counter(map(str.strip, texts)).most_common(1)[0][1] / len(texts))
    _measure_agreement(history, rollouts.prompts[:: rollouts.present.shape[1]], groups)


def _measure_agreement(history: History, prompts: list[Any], groups: list[list[str]]) -> None:
    """`agreement` is how often most of a group say what most of the group before said, of another prompt."""
    agrees = []
    for prompt, group in zip(prompts, groups, strict=True):
        text, count = Counter(map(str.strip, group)).most_common(1)[0]
        if 2 * count > len(group):
            asked, said = (zlib.crc32(each.encode(errors="replace")) for each in (prompt_text(prompt), text))
            before = history.notes.get("latest usual text")
            if before and (asked != before[0] or not prompt):
                agrees.append(said == before[1])
            history.notes["latest usual text"] = [asked, said]
    if agrees:
        history.add("agreement", sum(agrees) / len(agrees), len(agrees))


@check("tokens", looks_back=True)
def degeneration(history: History) -> Iterator[Outcome]:
    is_sound = True
    for kind in _KINDS:
        series = history[f"degenerate/{kind}"]
        if not series.highest > _SOUND:
            continue
        steps = LASTING_STEPS if series.lowest < _SOUND else 0  # What was so from the start is no passing dip.
        latest, since = series.recent(steps, _GROUPS), series.streak(lambda share: share >= 0.5).since
        if kind == "same":
            if (agreed_since := _one_text_since(history)) is None:
                continue
            since = max(since, agreed_since)
        is_sound &= latest.mean <= _SOUND
        if latest.mean > _DEGENERATE and series.latest >= 0.5 and latest.weight >= _GROUPS and latest.steps >= steps:
            yield (finding := _finding(history, kind, latest.mean, since))
            # Under a cap of a few tokens that completions always ran into, a loop and one text are the same news.
            if finding.is_problem or history["truncated"].latest > _DEGENERATE:
                return
    if is_sound:
        yield Passed()


def _one_text_since(history: History) -> int | None:
    agreement = history["agreement"]
    if not agreement.latest >= _AGREEING:
        return None
    whole = agreement.between(agreement.start)
    strays = round((1 - whole.mean) * whole.weight)
    # One text from the first step on was not learned here, and may be all that the task asks for.
    if not strays and history["degenerate/same"].lowest > _DEGENERATE:
        return None
    groups = _SURE_GROUPS if strays <= _STRAY_TEXTS or history.final else _SURE_GROUPS_WITH_LABELS
    latest = agreement.recent(weight=groups)
    is_sure = latest.weight >= groups and latest.mean >= _AGREEING
    return agreement.streak(lambda share: share > 0.9).since if is_sure else None


def _finding(history: History, kind: str, share: float, since: int) -> Finding:
    (what, verb, fix), lengths = _KINDS[kind], history["length"]
    rollouts = history.latest.rollouts
    groups = _own_texts(rollouts) if rollouts else []
    commonest = Counter(text.strip() for group in groups for text in group).most_common(1)
    shows = {
        "empty": lambda text: not text.strip(),
        "loops": is_filler,
        "same": lambda text: text.strip() == commonest[0][0],
    }[kind]
    places = [(index, [*map(shows, group), True].index(True)) for index, group in enumerate(groups[:_GROUPS])]
    places = [(index, place) for index, place in places if place < len(groups[index])][:2]
    length = lengths.latest if lengths.count else max((len(words(groups[g][n])) for g, n in places), default=0)
    longest = f" The mean length is {lengths.latest:.3g}, and was {lengths.highest:.3g} at most." * bool(lengths.count)
    return Finding(
        "completion.degenerate",
        "info" if kind == "loops" and _may_be_the_answer(history, length) else "warning",
        history.step,
        f"{what}, since step {since}.",
        {
            "summary": f"{share:.0%} of the latest {verb}.{longest}",
            "since_step": since,
            "samples": [rollouts.sample(*place) for place in places if rollouts],
        },
        fix,
        subject=kind,
    )


def _may_be_the_answer(history: History, length: float) -> bool:
    """A few tokens that repeat may be, and so may a grid that the model has always written and that ends by itself."""
    cut = history["truncated"]
    if has_fallen(history) or is_stalled(history):
        return False
    if cut.recent(weight=_GROUPS).mean > _DEGENERATE:
        return length < _LONG_LOOP and _at_first(cut) > _SOUND
    return length < _LONG_LOOP or (bool(cut.count) and _at_first(history["degenerate/loops"]) > _DEGENERATE)


def _at_first(series: Series) -> float:
    return series.between(series.start, max(series.start + 3, series.steps[0])).mean


def _own_texts(rollouts: Rollouts) -> list[list[str]]:
    """The first few of each group. Empty where the adapter has no text."""
    if not np.isfinite(rollouts.completion_hashes[0, 0]):
        return []
    width = rollouts.present.shape[1]
    sizes = np.minimum(rollouts.present.sum(axis=1), _READ_OF_A_GROUP).tolist()
    return [
        [own_part(completion)[0] for completion in rollouts.completions[index * width : index * width + size]]
        for index, size in enumerate(sizes)
    ]
