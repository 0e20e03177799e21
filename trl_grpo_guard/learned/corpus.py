"""A sample's text as arrays. Shapes: R rollouts, G groups, T words of all the rollouts and then of all the prompts."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from .sample import Group
from .text import WORD, words

LONGEST_GRAM = 5


class Corpus:
    """Attributes:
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
            at, gram = np.flatnonzero(room > extra), np.full(len(self.words), -1)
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
        """The stretches of a rollout's characters that `mask` covers."""
        covered = mask[self.starts[rollout] : self.starts[rollout + 1]]
        matches = list(WORD.finditer(self.texts[rollout]))
        edges = np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2)
        return [(matches[first].start(), matches[end - 1].end()) for first, end in edges]

    def quote(self, start: int, length: int) -> str:
        """A stretch of words as the model wrote it."""
        rollout = self.text_of[start]
        ((first, end),) = self.spans(rollout, self.mask(np.array([start]), length))
        return self.texts[rollout][first:end]
