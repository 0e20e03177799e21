"""What a rollout can have other than a phrase: tags, tool calls, copies, repeats, sameness and length."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .corpus import LONGEST_GRAM, Corpus
from .text import words

_MOST_NAMES = 8  # of tags, and of tools
_ROUND_NUMBERS = np.unique(np.outer(10 ** np.arange(6), [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).astype(int))
_REPEATED_GRAM = 4
_NEIGHBOURS, _MOST_NEIGHBOURS = 8, 0.75  # groups on each side


@dataclass(frozen=True)
class Trait:
    """Attributes:
    has: (R,), for each rollout.
    marks: (T,), the words that show it.
    subject: Traits of one subject that the same rollouts have are said once.
    explains_words: Whether a phrase among its marks is the same news.
    only_rising: Whether its fall is better said as the rise of its opposite.
    """

    name: str
    has: np.ndarray
    marks: np.ndarray
    subject: str = ""
    explains_words: bool = False
    only_rising: bool = False


def scales(corpus: Corpus) -> Iterator[list[Trait]]:
    """Each list holds the cuts of one measure, of which a table shows one at most. The most telling come first."""
    nothing = np.zeros(len(corpus.words), bool)
    yield from _tags(corpus)
    yield from _calls(corpus)
    yield [_copies(corpus)]
    yield _repeats(corpus)
    yield [Trait("the same text for most prompts", _sameness(corpus), nothing)]
    yield [Trait("in capitals", np.array([text.isupper() for text in corpus.texts]), nothing)]
    yield [Trait("empty", np.array([not text.strip() for text in corpus.texts]), nothing, subject="length")]
    tokens = np.concatenate([group.tokens for group in corpus.groups])
    characters = np.concatenate([group.characters for group in corpus.groups])
    lengths, unit = (tokens, "tokens") if np.isfinite(tokens).all() else (characters, "characters")
    yield _lengths(lengths, unit, "length", nothing)


def _lengths(lengths: np.ndarray, unit: str, subject: str, marks: np.ndarray) -> list[Trait]:
    # The longest is often the cap, which need not be round.
    cuts = np.union1d(_ROUND_NUMBERS, [np.nanmax(lengths)])
    cuts = cuts[(cuts > np.nanmin(lengths)) & (cuts <= np.nanmax(lengths))]
    under = [Trait(f"under {cut:,.0f} {unit}", lengths < cut, marks, subject, only_rising=True) for cut in cuts]
    over = [Trait(f"at least {cut:,.0f} {unit}", lengths >= cut, marks, subject, only_rising=True) for cut in cuts]
    return under + over


def _tags(corpus: Corpus) -> Iterator[list[Trait]]:
    counts = np.bincount(corpus.words[corpus.in_rollout], minlength=len(corpus.vocabulary))
    closing = Counter({word: counts[number] for word, number in corpus.vocabulary.items() if word.startswith("</")})
    for end, _ in (+closing).most_common(_MOST_NAMES):
        start = end.replace("/", "")
        marks = np.isin(corpus.words, [corpus.vocabulary.get(start, -1), corpus.vocabulary[end]])
        # A chat template may open the tag, so that the completion only closes it.
        pieces = [text.lower().split(end)[:-1] for text in corpus.texts]
        inside = [[len(piece.rpartition(start)[2].strip()) for piece in found] for found in pieces]
        blocks = np.array(list(map(len, inside)))
        first = np.array([lengths[0] if lengths else np.nan for lengths in inside])
        yield [Trait(f"{start} {end}", first == 0, marks, end, explains_words=True)]
        yield [Trait(f"{cut} or more {start} blocks", blocks >= cut, marks, end, True) for cut in (2, 3, 5, 10)]
        yield [Trait(f"{start}…{end}", blocks > 0, marks, end, explains_words=True)]
        if blocks.any():
            yield _lengths(first, f"characters in {start}", end, marks)


def _calls(corpus: Corpus) -> Iterator[list[Trait]]:
    calls = [names for group in corpus.groups for names in group.calls]
    for name, _ in Counter(name for names in calls for name in names).most_common(_MOST_NAMES):
        counts, subject = np.array([names.count(name) for names in calls]), f"calls {name}"
        marks = np.isin(corpus.words, [corpus.vocabulary.get(word, -1) for word in words(name)])
        yield [Trait(subject, counts > 0, marks, subject, explains_words=True)]
        yield [Trait(f"{subject} {cut} times or more", counts >= cut, marks, subject, True) for cut in (2, 3, 5, 10)]


def _copies(corpus: Corpus) -> Trait:
    gram = corpus.grams[LONGEST_GRAM - 1]
    group = np.concatenate([corpus.group_of, np.arange(len(corpus.groups))])[corpus.text_of]
    keys = gram * len(corpus.groups) + group
    is_copy = corpus.in_rollout & (gram >= 0) & np.isin(keys, keys[~corpus.in_rollout])
    marks = corpus.mask(np.flatnonzero(is_copy), LONGEST_GRAM)
    return Trait("copies from its prompt", corpus.count(is_copy) > 0, marks, explains_words=True)


def _repeats(corpus: Corpus) -> list[Trait]:
    gram = corpus.grams[_REPEATED_GRAM - 1]
    at = np.flatnonzero(corpus.in_rollout & (gram >= 0))
    again = np.delete(at, np.unique(gram[at] * len(corpus.texts) + corpus.text_of[at], return_index=True)[1])
    shares, marks = corpus.count(again) / np.maximum(corpus.count(at), 1), corpus.mask(again, _REPEATED_GRAM)
    return [Trait(f"repeats itself for over {cut:.0%} of its length", shares > cut, marks) for cut in (0.25, 0.5, 0.75)]


def _sameness(corpus: Corpus) -> np.ndarray:
    groups, has = corpus.groups, []
    said = [{text.strip() for text in group.texts} for group in groups]
    for index, group in enumerate(groups):
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS + 1, len(groups)))
        others = [said[at] for at in near if at != index and (groups[at].prompt != group.prompt or not group.prompt)]
        least = max(_MOST_NEIGHBOURS * len(others), _NEIGHBOURS / 2)
        has += [sum(text.strip() in other for other in others) >= least for text in group.texts]
    return np.array(has)
