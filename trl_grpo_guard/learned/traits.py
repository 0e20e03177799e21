"""The traits that a rollout can have, and the test of whether the share with a trait has changed over the run.

Shapes: R rollouts, G groups, T words of all the rollouts and then of all the prompts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import rel_entr

from .sample import WORD, Group, words

LONGEST_GRAM = 5

_MOST_NAMES = 8  # of tags, and of tools
_ROUND_NUMBERS = np.unique(np.outer(10 ** np.arange(6), [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).astype(int))
_REPEATED_GRAM = 4
_NEIGHBOURS, _MOST_NEIGHBOURS = 8, 0.75  # groups on each side

FALSE_ALARMS = 0.01  # the chance that any of the traits in one test is reported although none has changed
LEAST_CHANGE = 0.1
_WINDOWS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the sample, at each end
_MOST_POINTS = 96
_FALSE_PAYERS = 0.025  # the chance that a reward is named although none favours the trait
_WELL_PAID = 3.0  # a z score


class Corpus:
    """A sample's text as arrays.

    Attributes:
        group_of: (R,), the group of each rollout.
        words: (T,), the number of each word in `vocabulary`.
        text_of: (T,), the text that each word is in: a rollout's, or from R on the prompt of a group.
        grams: For n from 1, (T,): a number for the n words that start here, or -1 where the text ends before them.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.texts = [text for group in groups for text in group.texts]
        self.group_of = np.repeat(np.arange(len(groups)), [len(group.texts) for group in groups])
        self.vocabulary: dict[str, int] = {}
        numbered = [
            [self.vocabulary.setdefault(word, len(self.vocabulary)) for word in words(text)]
            for text in chain(self.texts, (group.prompt for group in groups))
        ]
        sizes = np.array(list(map(len, numbered)))
        self.lengths = sizes[: len(self.texts)]
        self.starts = np.concatenate([[0], sizes.cumsum()])
        self.text_of = np.repeat(np.arange(len(sizes)), sizes)
        self.in_rollout = self.text_of < len(self.texts)
        self.words = np.fromiter(chain.from_iterable(numbered), np.int64)
        self.grams = [self.words]
        room = self.starts[self.text_of + 1] - np.arange(len(self.words))
        for extra in range(1, LONGEST_GRAM):
            at = np.flatnonzero(room > extra)
            gram = np.full(len(self.words), -1)
            pairs = self.grams[-1][at] * len(self.vocabulary) + self.words[at + extra]
            gram[at] = np.unique(pairs, return_inverse=True)[1]
            self.grams.append(gram)

    def count(self, places: np.ndarray) -> np.ndarray:
        """(R,): how many of these places, given as indices or as a mask, each rollout holds."""
        return np.bincount(self.text_of[places], minlength=len(self.texts))[: len(self.texts)]

    def mask(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(T,): the words of the stretches that begin at `starts`."""
        mask = np.zeros(len(self.words), bool)
        mask[starts[:, None] + np.arange(length)] = True
        return mask

    def spans(self, rollout: int, mask: np.ndarray) -> list[tuple[int, int]]:
        """Return the stretches of a rollout's characters that `mask` covers."""
        covered = mask[self.starts[rollout] : self.starts[rollout + 1]]
        matches = list(WORD.finditer(self.texts[rollout]))
        edges = np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2)
        return [(matches[first].start(), matches[end - 1].end()) for first, end in edges]

    def quote(self, start: int, length: int) -> str:
        """Return a stretch of words as the model wrote it."""
        rollout = self.text_of[start]
        ((first, end),) = self.spans(rollout, self.mask(np.array([start]), length))
        return self.texts[rollout][first:end]


@dataclass(frozen=True)
class Trait:
    """Something that a rollout has or lacks, such as a tag, a tool call, a length or a phrase.

    Attributes:
        name: How the table words it.
        has: (R,), for each rollout.
        marks: (T,), the words that show it.
        subject: Traits of one subject that the same rollouts have are said once.
        explains_words: Whether a phrase among its marks is the same news.
        only_rising: Whether its fall is better said as the rise of its opposite.
        is_call: Whether it is the call of a tool.
        is_short: Whether it is a length under some cut.
        phrases: For a trait of phrases, their text.
    """

    name: str
    has: np.ndarray
    marks: np.ndarray
    subject: str = ""
    explains_words: bool = False
    only_rising: bool = False
    is_call: bool = False
    is_short: bool = False
    phrases: tuple[str, ...] = ()


def scales(corpus: Corpus) -> Iterator[list[Trait]]:
    """Yield all traits but phrases, the most telling first. Each list holds the cuts of one measure."""
    nothing = np.zeros(len(corpus.words), bool)
    yield from _tags(corpus)
    yield from _calls(corpus)
    yield [_copies(corpus)]
    yield _repeats(corpus)
    yield [Trait("the same text for most prompts", _sameness(corpus), nothing)]
    yield [Trait("in capitals", np.array([text.isupper() for text in corpus.texts]), nothing)]
    yield [Trait("empty", np.array([not text.strip() for text in corpus.texts]), nothing, subject="length")]
    tokens = np.concatenate([group.tokens for group in corpus.groups])
    if np.isfinite(tokens).all():
        yield _lengths(tokens, "tokens", "length", nothing)
    else:
        characters = np.concatenate([group.characters for group in corpus.groups])
        yield _lengths(characters, "characters", "length", nothing)


def _lengths(lengths: np.ndarray, unit: str, subject: str, marks: np.ndarray) -> list[Trait]:
    # The longest is often the cap, which need not be round.
    cuts = np.union1d(_ROUND_NUMBERS, [np.nanmax(lengths)])
    cuts = cuts[(cuts > np.nanmin(lengths)) & (cuts <= np.nanmax(lengths))]
    trait = partial(Trait, marks=marks, subject=subject, only_rising=True)
    under = [trait(f"under {cut:,.0f} {unit}", lengths < cut, is_short=True) for cut in cuts]
    over = [trait(f"at least {cut:,.0f} {unit}", lengths >= cut) for cut in cuts]
    return under + over


def _tags(corpus: Corpus) -> Iterator[list[Trait]]:
    counts = np.bincount(corpus.words[corpus.in_rollout], minlength=len(corpus.vocabulary))
    used = {word: counts[number] for word, number in corpus.vocabulary.items() if counts[number]}
    closing = Counter({word: count for word, count in used.items() if word.startswith("</")})
    for end, _ in closing.most_common(_MOST_NAMES):
        start = end.replace("/", "")
        marks = np.isin(corpus.words, [corpus.vocabulary.get(start, -1), corpus.vocabulary[end]])
        # A chat template may open the tag, so that the completion only closes it.
        pieces = [text.lower().split(end)[:-1] for text in corpus.texts]
        inside = [[len(piece.rpartition(start)[2].strip()) for piece in found] for found in pieces]
        blocks = np.array(list(map(len, inside)))
        first = np.array([lengths[0] if lengths else np.nan for lengths in inside])
        trait = partial(Trait, marks=marks, subject=end, explains_words=True)
        yield [trait(f"{start} {end}", first == 0)]
        yield [trait(f"{cut} or more {start} blocks", blocks >= cut) for cut in (2, 3, 5, 10)]
        yield [trait(f"{start}…{end}", blocks > 0)]
        if blocks.any():
            yield _lengths(first, f"characters in {start}", end, marks)


def _calls(corpus: Corpus) -> Iterator[list[Trait]]:
    calls = [names for group in corpus.groups for names in group.calls]
    for name, _ in Counter(name for names in calls for name in names).most_common(_MOST_NAMES):
        counts = np.array([names.count(name) for names in calls])
        marks = np.isin(corpus.words, [corpus.vocabulary.get(word, -1) for word in words(name)])
        trait = partial(Trait, marks=marks, subject=f"calls {name}", explains_words=True, is_call=True)
        yield [trait(f"calls {name}", counts > 0)]
        yield [trait(f"calls {name} {cut} times or more", counts >= cut) for cut in (2, 3, 5, 10)]


def _copies(corpus: Corpus) -> Trait:
    gram = corpus.grams[LONGEST_GRAM - 1]
    group = np.concatenate([corpus.group_of, np.arange(len(corpus.groups))])[corpus.text_of]
    keys = gram * len(corpus.groups) + group
    is_copy = corpus.in_rollout & (gram >= 0) & np.isin(keys, keys[~corpus.in_rollout])
    marks = corpus.mask(np.flatnonzero(is_copy), LONGEST_GRAM)
    # What it takes from an example that all prompts have, such as that example's answer, is news of its own.
    in_prompts = np.bincount(np.unique(keys[~corpus.in_rollout & (gram >= 0)]) // len(corpus.groups), minlength=1)
    is_of_its_row = 2 * in_prompts[gram[is_copy]] < len(corpus.groups)
    explains_words = bool(2 * is_of_its_row.sum() >= len(is_of_its_row))
    return Trait("copies from its prompt", corpus.count(is_copy) > 0, marks, explains_words=explains_words)


def _repeats(corpus: Corpus) -> list[Trait]:
    gram = corpus.grams[_REPEATED_GRAM - 1]
    at = np.flatnonzero(corpus.in_rollout & (gram >= 0))
    again = np.delete(at, np.unique(gram[at] * len(corpus.texts) + corpus.text_of[at], return_index=True)[1])
    shares = corpus.count(again) / np.maximum(corpus.count(at), 1)
    marks = corpus.mask(again, _REPEATED_GRAM)
    return [Trait(f"repeats itself for over {cut:.0%} of its length", shares > cut, marks) for cut in (0.25, 0.5, 0.75)]


def _sameness(corpus: Corpus) -> np.ndarray:
    """(R,): whether most of the nearby groups with another prompt hold this very text too."""
    groups = corpus.groups
    has = []
    said = [{text.strip() for text in group.texts} for group in groups]
    for index, group in enumerate(groups):
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS + 1, len(groups)))
        others = [said[at] for at in near if at != index and (groups[at].prompt != group.prompt or not group.prompt)]
        least = max(_MOST_NEIGHBOURS * len(others), _NEIGHBOURS / 2)
        has += [sum(text.strip() in other for other in others) >= least for text in group.texts]
    return np.array(has)


@dataclass(frozen=True)
class Changes:
    """For each trait, the early and the late window that differ most surely. `size` is 0 where that may be chance."""

    size: np.ndarray
    early: np.ndarray
    late: np.ndarray

    def of(self, shares: np.ndarray) -> np.ndarray:
        """Return how other shares, of shape (traits, windows), changed between the same windows."""
        rows = np.arange(len(shares))
        return shares[rows, self.late] - shares[rows, self.early]


@dataclass(frozen=True)
class Course:
    """A trait's share over the run. The last step at the old level is `until_step`."""

    before: float
    after: float
    until_step: int
    since_step: int
    settled_step: int
    curve: list[tuple[int, float]]

    @property
    def change(self) -> float:
        return self.after - self.before


class Timeline:
    """The groups of a sample in time. Rollouts of one prompt are alike, so the group is the unit of evidence.

    Attributes:
        windows: (G, 8), which groups are in each of four windows at the start and four at the end.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        steps = np.array([group.step for group in groups])
        self.steps = steps
        sizes = np.array([len(group.texts) for group in groups])
        self._group_of = np.repeat(np.arange(len(groups)), sizes)
        # (R, G): a product with it takes the mean over each group.
        self._means = sparse.csr_array((1 / sizes[self._group_of], (np.arange(sizes.sum()), self._group_of)))
        edges = [int(share * (len(steps) - 1)) for share in _WINDOWS]
        early = [steps <= min(steps[edge], steps[-1] - 1) for edge in edges]
        late = [steps >= max(steps[-1 - edge], steps[0] + 1) for edge in edges]
        self.windows = np.array(early + late).T
        # Each pair of an early and a late window that do not overlap is tested.
        pairs = [(i, len(early) + j) for i, a in enumerate(early) for j, b in enumerate(late) if not (a & b).any()]
        self._early, self._late = np.array(pairs).T
        self._advantages = self._centred(np.concatenate([group.total for group in groups]))

    def shares(self, has: Any) -> np.ndarray:
        """(traits, windows): the share in each window, from `has` of shape (traits, rollouts)."""
        return (has @ self._means) @ (self.windows / self.windows.sum(0))

    def changes(self, has: Any, comparisons: int | None = None) -> Changes:
        """Test each row of `has`, a (traits, rollouts) matrix of 0 and 1, by a quasi-binomial likelihood ratio.

        G = 2 (n₁ KL(p₁‖p) + n₂ KL(p₂‖p)) / φ, for n groups with share p in each window. The dispersion φ is the
        variance of the groups' shares over p (1 − p). G is χ² with one degree of freedom, and the level is divided by
        the number of traits and of pairs of windows.
        """
        by_group = sparse.csr_array(has, dtype=float) @ self._means
        windows = self.windows.astype(float)
        counts, sums, squares = windows.sum(0), by_group @ windows, by_group.power(2) @ windows
        sides = (self._early, self._late)
        count = sum(counts[side] for side in sides)
        pooled = np.clip(sum(sums[:, side] for side in sides) / count, 1e-9, 1 - 1e-9)
        variance = (sum(squares[:, side] for side in sides) / count - pooled**2) * count / (count - 1)
        shares = np.clip(sums / counts, 0, 1)
        deviance = 2 * sum(
            counts[side] * (rel_entr(shares[:, side], pooled) + rel_entr(1 - shares[:, side], 1 - pooled))
            for side in sides
        )
        # Groups cannot agree better than independent rollouts would, unless by luck.
        dispersion = np.maximum(variance / (pooled * (1 - pooled)), len(self.steps) / len(self._group_of))
        sizes = shares[:, self._late] - shares[:, self._early]
        evidence = np.where(np.abs(sizes) >= LEAST_CHANGE, deviance / dispersion, 0)
        level = FALSE_ALARMS / max(comparisons or has.shape[0], 1) / len(self._early)
        best = evidence.argmax(1)
        at = (np.arange(len(best)), best)
        is_sure = evidence[at] > NormalDist().inv_cdf(level / 2) ** 2
        return Changes(np.where(is_sure, sizes[at], 0.0), self._early[best], self._late[best])

    def course(self, has: np.ndarray) -> Course:
        """Return the curve of one trait's share, with the levels before and after its change."""
        shares = has.astype(float) @ self._means
        steps = self.steps
        points, curve, _ = _curve(steps, shares)
        start, end = _ramp(steps, shares)
        # A long run's points are far apart, so the ramp is fitted again from close by.
        margin = 2 * len(steps) // _MOST_POINTS
        near = slice(max(np.searchsorted(steps, start) - 3 * margin, 0), np.searchsorted(steps, end) + 3 * margin)
        if len(points) < len(np.unique(steps)) and len(np.unique(steps[near])) > 1:
            start, end = _ramp(steps[near], shares[near])
        before = (steps < start) | self.windows[:, 0]
        after = (steps >= end) | self.windows[:, len(_WINDOWS)]
        return Course(
            before=float(shares[before].mean()),
            after=float(shares[after].mean()),
            until_step=int(steps[before].max()),
            since_step=start,
            settled_step=int(steps[after].min()),
            curve=list(zip(points.tolist(), curve.tolist(), strict=True)),
        )

    def pay(self, has: Any) -> np.ndarray:
        """(traits,): how well each accounts for the reward within groups, as a z. It is 0 where that may be chance."""
        has = sparse.csr_array(has, dtype=float)
        sizes = np.bincount(self._group_of)
        by_group = has @ self._means
        spread = (by_group - by_group.power(2)) @ sizes
        noise = self._advantages @ self._advantages / max(np.count_nonzero(self._advantages), 1)
        z = has @ self._advantages / np.sqrt(np.maximum(spread, 1) * (noise or 1))
        return np.where(np.abs(z) > _WELL_PAID, z, 0.0)

    def payer(self, favoured: np.ndarray) -> str | None:
        """Return the reward that adds most to the advantage of the favoured rollouts, if any surely does."""
        names = list(dict.fromkeys(name for group in self._groups for name in group.rewards))
        if not names:
            return None
        parts = [[group.rewards.get(name, np.nan * group.total) for group in self._groups] for name in names]
        rewards = np.array([self._centred(np.concatenate(part)) for part in parts])
        # Stored runs do not give the weights, so they are read off the total.
        weights = np.linalg.lstsq(rewards.T, self._advantages, rcond=None)[0]
        gains = (weights[:, None] * rewards * self._centred(favoured.astype(float))) @ self._means
        is_sure = gains.sum(1) > -NormalDist().inv_cdf(_FALSE_PAYERS / len(names)) * np.linalg.norm(gains, axis=1)
        return names[np.argmax(gains.sum(1) * is_sure)] if is_sure.any() else None

    def _centred(self, values: np.ndarray) -> np.ndarray:
        """(R,): each value less its group's mean, and 0 where it is not known."""
        is_known = np.isfinite(values)
        known = np.where(is_known, values, 0.0)
        means = np.bincount(self._group_of, known) / np.maximum(np.bincount(self._group_of, is_known), 1)
        centred = np.where(is_known, known - means[self._group_of], 0.0)
        # A group that ties leaves only rounding.
        return np.where(np.abs(centred) > 1e-12 * np.abs(known), centred, 0.0)


def _curve(steps: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first step of each point, its mean share, and its number of groups."""
    firsts = np.unique(steps)
    if len(firsts) > _MOST_POINTS:
        evenly = steps[np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)]
        firsts = np.union1d(evenly, firsts[-1:])
    point = np.searchsorted(firsts, steps, side="right") - 1
    return firsts, np.bincount(point, shares) / np.bincount(point), np.bincount(point)


def _ramp(steps: np.ndarray, shares: np.ndarray) -> tuple[int, int]:
    """Fit a level, a straight ramp and another level by least squares. Return the first step past each bend."""
    firsts, curve, weights = _curve(steps, shares)
    start, end = np.triu_indices(len(firsts), 1)
    ramps = np.clip((np.arange(len(firsts)) - start[:, None]) / (end - start)[:, None], 0, 1)
    ramps -= (ramps @ weights / weights.sum())[:, None]
    best = np.argmax((ramps @ (weights * curve)) ** 2 / (ramps**2 @ weights))
    return int(firsts[start[best] + 1]), int(firsts[end[best]])
