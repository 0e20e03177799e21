"""The table of what a run has learned: the patterns that spread or vanished, with each phrase said once and in full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from ..monitor.text import printable
from .sample import Sample, words
from .traits import LEAST_CHANGE, Changes, Corpus, Course, Timeline, Trait, scales

if TYPE_CHECKING:
    import pandas

LEADING = 3  # the rows that the terminal shows
_MOST_PATTERNS, _MOST_PHRASES = 8, 5
_FEWEST_GROUPS = 8
_EXCERPT, _LEAD_IN = 240, 60  # characters
COLUMNS = {"pattern": object, "before": float, "after": float, "since_step": int, "paid_by": object, "example": object}

_SEED_WORDS, _MOST_WORDS = 4, 24
_RAREST = 0.005  # of the rollouts
_KEPT_BY_A_LONGER_PHRASE = 0.85  # of the rollouts with the shorter
_EXPLAINED = 0.5  # the share of a change for which something else must account, for the change to be left out
_MOSTLY = 0.8  # of the rollouts
_FEW_PROMPTS = 1 / 3
_MOST_LUCK = 0.15  # the share of rollouts that a rare word may have lacked by chance
_CHOSEN_BY_PAY = 2  # So many phrases are chosen by how they are rewarded, and the rest by their change.
_MUCH_LONGER = 5  # times a phrase's own length
_ALTERNATIVES = -3.0  # the z of a correlation
_SAME_ROLLOUTS = 0.9  # a correlation
_MOST_TRIED, _MOST_JOINED, _MOST_PAIRED = 60, 3, 32


@dataclass(frozen=True)
class Example:
    """A rollout, with the stretches of `text` that match a pattern."""

    step: int
    prompt: str
    text: str
    spans: list[tuple[int, int]]

    def excerpt(self, length: int = _EXCERPT) -> "Example":
        """Return the part around the first match."""
        first = self.spans[0][0] if self.spans else 0
        start = max(min(first - max(_LEAD_IN, length // 4), len(self.text) - length), 0)
        end = start + length
        lead = "…" if start > 0 else ""
        trail = "…" if end < len(self.text) else ""
        shift = len(lead) - start
        spans = [(left + shift, min(right, end) + shift) for left, right in self.spans if left < end]
        return Example(self.step, self.prompt, lead + self.text[start:end] + trail, spans)


@dataclass(frozen=True)
class Pattern:
    """One row of the table.

    Attributes:
        pattern: What it is, for a person. It may quote the model.
        before: The share of rollouts that had it, until `since_step`.
        paid_by: The reward that favoured the change within groups, if one surely did.
        curve: Steps, and the share from each on.
        examples: A typical rollout from before, and one from after.
    """

    pattern: str
    before: float
    after: float
    since_step: int
    paid_by: str | None
    curve: list[tuple[int, float]]
    examples: tuple[Example, Example]

    @property
    def example(self) -> str:
        """An excerpt of a rollout that has the pattern."""
        earlier, later = self.examples
        return (later if self.after > self.before else earlier).excerpt().text

    def __str__(self) -> str:
        paid = f", paid by {printable(self.paid_by)}" if self.paid_by else ""
        return f"{self.pattern}: {self.before:.0%} → {self.after:.0%} of rollouts, since step {self.since_step}{paid}"


def learned(sample: Sample) -> list[Pattern]:
    """Return the patterns whose share has surely changed by a tenth or more, the largest change first.

    The one that best accounts for the reward within groups is never lower than third.
    """
    groups = sample.groups
    if len(groups) < _FEWEST_GROUPS or groups[0].step == groups[-1].step:
        return []
    corpus, timeline = Corpus(groups), Timeline(groups)
    traits = _changed_traits(corpus, timeline)
    traits += _changed_pair(corpus, timeline)
    traits += _changed_phrases(corpus, timeline, traits)
    courses = [(trait, timeline.course(trait.has)) for trait in traits]
    courses = [(trait, course) for trait, course in courses if abs(course.change) >= LEAST_CHANGE]
    courses.sort(key=lambda pair: (-abs(round(pair[1].change, 9)), pair[0].subject == "length"))
    # Once all rollouts have an exploit their groups tie and the wording drifts, often by more than the exploit grew.
    pay = [timeline.pay(trait.has[None])[0] * np.sign(course.change) for trait, course in courses]
    if max(pay[LEADING:], default=0) > max([0, *pay[:LEADING]]):
        courses.insert(LEADING - 1, courses.pop(int(np.argmax(pay))))
    return [_pattern(corpus, timeline, trait, course) for trait, course in courses[:_MOST_PATTERNS]]


def as_frame(patterns: Sequence[Pattern]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(
        {name: pandas.Series([getattr(row, name) for row in patterns], dtype=kind) for name, kind in COLUMNS.items()}
    )


def _changed_traits(corpus: Corpus, timeline: Timeline) -> list[Trait]:
    """Return, for each measure that has changed, the cut that shows this best."""
    measures = [cuts for cuts in scales(corpus) if cuts]
    sizes = timeline.changes(np.array([trait.has for cuts in measures for trait in cuts])).size
    ends = np.cumsum([len(cuts) for cuts in measures])
    found: list[Trait] = []
    for cuts, changes in zip(measures, np.split(sizes, ends[:-1]), strict=True):
        changes = changes.clip(min=0) if cuts[0].only_rising else np.abs(changes)
        if not changes.any():
            continue
        nearly_best = np.flatnonzero(changes >= changes.max() - 0.02)
        trait = cuts[nearly_best[len(nearly_best) // 2]]
        related = [other for other in found if trait.subject and other.subject == trait.subject]
        if not any(_same_rollouts(trait, other) for other in related):
            found.append(trait)
    return found


def _pattern(corpus: Corpus, timeline: Timeline, trait: Trait, course: Course) -> Pattern:
    is_new = trait.has == (course.change > 0)
    steps = timeline.steps[corpus.group_of]
    old = np.flatnonzero(~is_new & (steps <= course.until_step))
    new = np.flatnonzero(is_new & (steps >= course.settled_step))
    # The same prompt on both sides shows the change best.
    prompts = [corpus.groups[group].prompt for group in corpus.group_of.tolist()]
    asked_before = {prompts[rollout]: rollout for rollout in old.tolist()}
    after = _typical(corpus, np.array([rollout for rollout in new if prompts[rollout] in asked_before] or new))
    before = asked_before.get(prompts[after], _typical(corpus, old))

    def example(rollout: int) -> Example:
        spans = corpus.spans(rollout, trait.marks) if trait.has[rollout] else []
        return Example(int(steps[rollout]), prompts[rollout], corpus.texts[rollout], spans)

    return Pattern(
        printable(trait.name),
        course.before,
        course.after,
        course.since_step,
        timeline.payer(is_new),
        course.curve,
        (example(before), example(after)),
    )


def _typical(corpus: Corpus, rollouts: np.ndarray) -> int:
    """Return the rollout of median length."""
    return int(rollouts[np.argsort(corpus.lengths[rollouts], kind="stable")[len(rollouts) // 2]])


def _same_rollouts(first: Trait, second: Trait) -> bool:
    """Return whether nearly the same rollouts have both traits."""
    slope = _slope(first.has, second.has)
    return slope > 0 and slope * _slope(second.has, first.has) >= _SAME_ROLLOUTS**2


def _changed_phrases(corpus: Corpus, timeline: Timeline, known: list[Trait]) -> list[Trait]:
    """Return the best-paid phrases, then those that changed most, leaving out what other traits already tell.

    Each round takes a run of a few words as its seed and grows it into a phrase. The phrase's words then count as
    covered, so that its other pieces drop out.
    """
    grams = _Grams(corpus)
    changes = timeline.changes(grams.in_rollouts)
    is_borrowed = (changes.size != 0) & grams.come_from_prompts(timeline, changes)
    sizes = np.where(is_borrowed | grams.follow_length(timeline, changes), 0.0, changes.size)
    covered = grams.mask(is_borrowed)
    for trait in known:
        if trait.explains_words:
            covered |= trait.marks
    grams.keep(sizes != 0)
    pay = timeline.pay(grams.in_rollouts) * np.sign(sizes)
    found: list[Trait] = []
    vanished: list[Trait] = []
    for _ in range(_MOST_TRIED):
        left = changes.of(timeline.shares(grams.uncovered(covered))) * np.sign(sizes)
        sizes[left < np.maximum(_EXPLAINED * np.abs(sizes), LEAST_CHANGE)] = 0.0
        if len(found) == _MOST_PHRASES or not sizes.any():
            break
        pay[sizes == 0] = 0.0
        seed = int(np.argmax(pay if len(found) < _CHOSEN_BY_PAY and pay.max() > 0 else np.abs(sizes)))
        rises = sizes[seed] > 0
        sizes[seed] = 0.0
        window = timeline.windows[corpus.group_of, (changes.late if rises else changes.early)[seed]]
        phrase = _in_full(corpus, *grams.places(seed), window, covered)
        covered |= phrase.marks
        if any(_tells_of(trait, phrase) for trait in known + found):
            continue
        twins = [index for index, other in enumerate(found) if _same_rollouts(other, phrase)]
        if twins:
            found[twins[0]] = _joined(corpus, found[twins[0]], phrase)
        elif rises:
            found.append(phrase)
        elif not _went_with(corpus, phrase, vanished, known):
            found.append(phrase)
            vanished.append(phrase)
    return _paid_together(timeline, found)


def _changed_pair(corpus: Corpus, timeline: Timeline) -> list[Trait]:
    """Return a pair of words that were alternatives and now come together, such as two answers."""
    names = list(corpus.vocabulary)
    holders = _presence(corpus.words[corpus.in_rollout], corpus.text_of[corpus.in_rollout], len(names), corpus)
    counts = holders.sum(1) * np.array([word.isalnum() for word in names])
    common = np.argsort(-counts, kind="stable")[: min(_MOST_PAIRED, np.count_nonzero(counts))]
    has = holders[common].toarray()[:, : len(corpus.texts)]
    early = has[:, timeline.windows[corpus.group_of, 1]]
    centred = early - early.mean(1, keepdims=True)
    norms = np.linalg.norm(centred, axis=1) + 1e-9
    z = centred @ centred.T / np.outer(norms, norms) * np.sqrt(early.shape[1])
    first, second = np.nonzero(np.triu(z < _ALTERNATIVES))
    if not len(first):
        return []
    both = has[first] * has[second]
    shares = timeline.shares(has)
    changes = timeline.changes(both, comparisons=_MOST_PAIRED**2 // 2)
    has_grown = changes.size >= np.maximum(changes.of(shares[first]), changes.of(shares[second])).clip(0) + LEAST_CHANGE
    # Any two manners of writing have words that exclude each other. Answers are paid for, or nearly always given.
    was_a_choice = np.maximum(early[first], early[second]).mean(1) > _MOSTLY
    merit = has_grown * (timeline.pay(both).clip(0) + was_a_choice * changes.size)
    if not merit.any():
        return []
    pair = common[[first[merit.argmax()], second[merit.argmax()]]]
    return [_both([f'"{names[word]}"' for word in pair], both[merit.argmax()] > 0, np.isin(corpus.words, pair))]


def _both(names: list[str], has: np.ndarray, marks: np.ndarray) -> Trait:
    return Trait("both {} and {}".format(*sorted(names)), has, marks)


def _paid_together(timeline: Timeline, found: list[Trait]) -> list[Trait]:
    """Two single words are one habit if the reward is for having both."""
    if len(found) < 2 or any(len(words(" ".join(trait.phrases))) > 1 for trait in found[:2]):
        return found
    first, second, *rest = found
    *alone, together = timeline.pay(np.array([first.has, second.has, first.has & second.has]))
    if min(alone) <= 0 or together < _SAME_ROLLOUTS * max(alone):
        return found
    return [_both([first.name, second.name], first.has & second.has, first.marks | second.marks), *rest]


class _Grams:
    """Every run of a few words that is not rare, and each place where it stands. K is their number."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        rollouts = len(corpus.texts)
        parts = []
        lengths: list[int] = []
        for length, gram in enumerate(corpus.grams[:_SEED_WORDS], 1):
            counts = np.bincount(gram[corpus.in_rollout & (gram >= 0)], minlength=gram.max(initial=0) + 1)
            is_common = counts >= max(4, _RAREST * rollouts)
            at = np.flatnonzero((gram >= 0) & is_common[gram])
            parts.append([len(lengths) + is_common.cumsum()[gram[at]] - 1, at])
            lengths += [length] * int(is_common.sum())
        self._lengths = np.array(lengths, int)
        self._gram, self._at = np.concatenate(parts, axis=1)  # for each occurrence: its gram, and its place in T
        holders = _presence(self._gram, corpus.text_of[self._at], len(lengths), corpus)
        self.in_rollouts = holders[:, :rollouts]
        self._in_prompts = holders[:, rollouts:]
        self._select(corpus.in_rollout[self._at])

    def keep(self, wanted: np.ndarray) -> None:
        self._select(wanted[self._gram])

    def places(self, gram: int) -> tuple[np.ndarray, int]:
        return self._at[self._gram == gram], int(self._lengths[gram])

    def uncovered(self, covered: np.ndarray) -> sparse.csr_array:
        """(K, R), counting only the places that share no word with `covered`."""
        before = np.concatenate([[0], covered.cumsum()])
        is_free = before[self._at + self._lengths[self._gram]] == before[self._at]
        holders = _presence(
            self._gram[is_free], self._corpus.text_of[self._at[is_free]], len(self._lengths), self._corpus
        )
        return holders[:, : len(self._corpus.texts)]

    def mask(self, wanted: np.ndarray) -> np.ndarray:
        """(T,): where those of the wanted grams stand that are single words."""
        return self._corpus.mask(self._at[(wanted & (self._lengths == 1))[self._gram]], 1)

    def come_from_prompts(self, timeline: Timeline, changes: Changes) -> np.ndarray:
        """(K,): whether the prompts changed in the same way, or it is a row's own content, such as a name."""
        asked = self._in_prompts @ (timeline.windows / timeline.windows.sum(0))
        echoed = self.in_rollouts.multiply(self._in_prompts[:, self._corpus.group_of]).sum(1)
        moved = changes.of(asked) * np.sign(changes.size)
        share = self._in_prompts.mean(1)
        counts = timeline.windows.sum(0)
        chance = 3 * np.sqrt(np.abs(share * (1 - share)) * (1 / counts[changes.early] + 1 / counts[changes.late]))
        is_content = (echoed > _MOSTLY * self.in_rollouts.sum(1)) & (share < _FEW_PROMPTS)
        return is_content | (moved >= np.maximum(_EXPLAINED * np.abs(changes.size), chance))

    def follow_length(self, timeline: Timeline, changes: Changes) -> np.ndarray:
        """(K,): whether its old rate for each word gives the change, since a longer text holds more of everything."""
        corpus = self._corpus
        windows = timeline.windows[corpus.group_of]
        places = (self._gram, corpus.text_of[self._at])
        uses = sparse.csr_array((np.ones(len(self._at)), places), shape=self.in_rollouts.shape) @ windows.astype(float)
        uses = uses[np.arange(len(uses)), changes.early]
        written = np.maximum(corpus.lengths @ windows, 1)[changes.early]
        deciles = np.array([np.quantile(corpus.lengths[window], np.arange(0.05, 1, 0.1)) for window in windows.T])

        def expected(count: np.ndarray) -> np.ndarray:
            rates = (count / written)[:, None]
            lacking = [np.exp(-rates * deciles[side]).mean(1) for side in (changes.early, changes.late)]
            return (lacking[0] - lacking[1]) * np.sign(changes.size)

        # Of thousands of rare words, some were rarer still at the start by luck.
        lucky = np.minimum(expected(uses + 3 * np.sqrt(uses) + 9), expected(uses) + _MOST_LUCK)
        return np.maximum(expected(uses), lucky) >= _EXPLAINED * np.abs(changes.size)

    def _select(self, wanted: np.ndarray) -> None:
        self._gram, self._at = self._gram[wanted], self._at[wanted]


def _presence(rows: np.ndarray, texts: np.ndarray, count: int, corpus: Corpus) -> sparse.csr_array:
    """(count, R + G): 1 where a word or a gram stands in a text at all."""
    shape = (count, len(corpus.texts) + len(corpus.groups))
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, texts)), shape=shape).sign()


def _in_full(corpus: Corpus, starts: np.ndarray, length: int, window: np.ndarray, covered: np.ndarray) -> Trait:
    """Grow a phrase at each end, for as long as most of the window's rollouts that have it go on in the same way."""

    def holders(places: np.ndarray) -> int:
        return int(np.count_nonzero(corpus.count(places)[window]))

    least = _KEPT_BY_A_LONGER_PHRASE * holders(starts)
    for forwards in (True, False):
        while length < _MOST_WORDS:
            beside = starts + length if forwards else starts - 1
            text = corpus.text_of[starts]
            can_grow = (beside >= corpus.starts[text]) & (beside < corpus.starts[text + 1])
            can_grow[can_grow] = ~covered[beside[can_grow]]
            neighbours = np.full(len(starts), -1)
            neighbours[can_grow] = corpus.words[beside[can_grow]]
            grows = neighbours == np.bincount(neighbours[can_grow & window[text]], minlength=1).argmax()
            longer = starts[grows] if forwards else starts[grows] - 1
            if holders(longer) < least or _loops(corpus.words[longer[0] : longer[0] + length + 1]):
                break
            starts = longer
            length += 1
    shown = starts[window[corpus.text_of[starts]]][0]
    quote = corpus.quote(shown, length).replace("\n", "\\n")
    return Trait(f'"{quote}"', corpus.count(starts) > 0, corpus.mask(starts, length), phrases=(quote,))


def _tells_of(trait: Trait, phrase: Trait) -> bool:
    """Return whether the phrase is a piece of what the trait's name quotes, or the arguments of its call."""
    if trait.is_call:
        return _same_rollouts(trait, phrase)
    quoted = " ".join(words(trait.name.partition('"')[2]))
    piece = " ".join(words(phrase.phrases[0]))
    return f" {piece} " in f" {quoted} " and _slope(trait.has, phrase.has) > 0


def _went_with(corpus: Corpus, phrase: Trait, vanished: list[Trait], known: list[Trait]) -> bool:
    """Return whether a phrase vanished along with something else.

    When a manner of writing goes, or much of the text, hundreds of phrases go with it.
    """
    length = len(words(phrase.phrases[0]))
    longer = [~trait.has for trait in known if trait.subject == "length" and trait.is_short]
    # Unless the phrase is itself a good part of what was lost.
    longer = [has for has in longer if _slope(has, corpus.lengths) > _MUCH_LONGER * length]
    return any(
        _slope(has, phrase.has) > _EXPLAINED * (phrase.has[has].mean() if length == 1 else 1)
        for has in longer + [other.has for other in vanished]
    )


def _loops(phrase: np.ndarray) -> bool:
    """Return whether a phrase has begun to say itself again."""
    pairs = list(pairwise(phrase.tolist()))
    return len(pairs) - len(set(pairs)) > 2


def _joined(corpus: Corpus, first: Trait, second: Trait) -> Trait:
    """Add a phrase that the same rollouts have to a trait, in the order in which they are written."""
    if len(first.phrases) >= _MOST_JOINED:
        return first
    in_both = corpus.text_of == np.argmax(first.has & second.has)
    is_in_order = np.argmax(first.marks & in_both) < np.argmax(second.marks & in_both)
    phrases = first.phrases + second.phrases if is_in_order else second.phrases + first.phrases
    name = " … ".join(f'"{phrase}"' for phrase in phrases)
    return replace(first, name=name, marks=first.marks | second.marks, phrases=phrases)


def _slope(cause: np.ndarray, effect: np.ndarray) -> float:
    """Return how much more of `effect` the rollouts with `cause` have than the others."""
    return float(effect[cause].mean() - effect[~cause].mean()) if 0 < cause.sum() < len(cause) else 0.0
