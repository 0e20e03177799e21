"""Reads which answer each completion gives, and sets that against its row's answer and its rewards.

Reading is by words, so it is often wrong. Whatever is concluded from it compares some rows with others.
"""

import math
import re
from collections import Counter, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import rel_entr

from ..monitor.rollouts import Rollouts, as_text
from ..rewards import marked_answer
from .sample import own_part, own_texts

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label", "gold", "reference")
_WORD = re.compile(r"-?\w+(?:[./]\d+)?")
_NUMBER = re.compile(r"-?\d+(?:[./]\d+)?")
_DECORATION = re.compile(r"(?<=\d)(,(?=\d{3})|\.0+\b)")  # as in 1,000.00
_LONGEST_ANSWER, _READ_CHARACTERS = 60, 400  # The latter is at each end of a completion.
_READ_GROUPS = 32  # in one step
_ANSWERS_KNOWN, _GROUPS_KEPT, _CONTRASTS_KEPT = 256, 1024, 2048

_CLEAR_GAP = 0.1  # of a reward's range
_CONTRASTS_OF_AN_ANSWER, _FEWEST_CONTRASTS = 24, 8
_INVERTED_GROUPS = 128
_SURE = 11.0  # the log of the odds against chance, which has hundreds of answers to try
_WINDOWS = (24, 128)  # groups. The longer is for an answer that most rows do want.
_FEWEST_MISSED = 8  # groups
_ACCURACY_GROUPS, _READABLE = 64, 0.7  # Of so many, this share must give some answer.
# So many groups on end must agree. If a tenth of the rows have another answer, the first count has a chance of 0.2%.
# Once groups have settled on other texts, a run gives many such chances, so until its end it takes the second.
_SURE_GROUPS, _SURE_GROUPS_WITH_LABELS = 60, 160


def answer_of(row: Mapping[str, Any], solution_column: str | None) -> str:
    """Return a row's answer, or nothing where it has none that is short. Two worked solutions may end alike."""
    bare = _short(next((row[name] for name in ANSWER_COLUMNS if name in row), None))
    solution = row.get(solution_column or "")
    if isinstance(solution, list) and all(isinstance(message, dict) for message in solution):
        solution = own_part(solution)[0]
    if solution is None or (bare and set(_words(bare)) <= set(_words(str(solution)))):
        return bare
    return _short(solution)


def _short(value: object) -> str:
    text = _marked_part(str(value)).strip() if isinstance(value, str | int | float) else ""
    return text if len(text) <= _LONGEST_ANSWER else ""


def _marked_part(text: str) -> str:
    return marked_answer(text) or text


def _words(text: str) -> list[str]:
    """A single letter keeps its case, as the option "A" is not the article."""
    if len(text) > 2 * _READ_CHARACTERS:
        text = f"{text[:_READ_CHARACTERS]} {text[-_READ_CHARACTERS:]}"
    return [word.casefold() if len(word) > 1 else word for word in _WORD.findall(_DECORATION.sub("", text))]


@dataclass(frozen=True)
class ReadGroup:
    """What one group has answered, and how that was scored.

    Attributes:
        wanted: The words of its row's answer and of its slices.
        text: Its commonest completion.
        shares: The share of its rollouts that say that text, and that give each word as their answer.
        scores: That of each of its completions, by the text's hash.
        low: The lower quartile of the score that decides success. `high` is the upper.
        right: The share of its rollouts that give the row's answer, of those that give any. NaN where none does.
        luck: The same, had they been written for another row.
    """

    step: int
    prompt_hash: int | None  # `None` where no prompt was given
    wanted: frozenset[str]
    text: str
    shares: dict[str, float]
    scores: dict[int, float]
    mean: float
    low: float
    high: float
    right: float
    luck: float


@dataclass(frozen=True)
class Contrast:
    """A group with both right and wrong answers."""

    answer: str
    form: str  # such as "-9.9" for any negative decimal
    favoured_by: frozenset[str]  # the rewards that clearly pay the right ones more
    score: float  # the mean of the wrong ones
    right_wins: bool  # by however little, as a large penalty makes any gap look small
    inverted: float  # the share of its pairs of a right and a wrong rollout in which the wrong one earns more
    best_wrong: str  # the answer of the best-paid wrong one
    step: int


@dataclass(frozen=True)
class Misgraded:
    """The latest contrasts of one answer, or of one form of answer, in which no reward tells right from wrong."""

    example: Contrast
    is_of_a_form: bool
    groups: int
    favoured: int
    elsewhere: float  # the share of the other contrasts in which a reward does


@dataclass(frozen=True)
class Constant:
    """What most rollouts say, whatever their row wants."""

    said: str
    share: float
    since: int
    groups: int
    score: float  # the model's mean, since then


@dataclass(frozen=True)
class Accuracy:
    """Shares of the latest groups that give their row's answer."""

    right: float
    constant: float  # had they all given the commonest answer, or those of other rows
    groups: int


class Answers:
    """Keeps the latest groups as they were read. They hold text, so they are not stored."""

    def __init__(self) -> None:
        self.groups: list[ReadGroup] = []
        self.contrasts: list[Contrast] = []
        self.samples: dict[str, list[dict[str, Any]]] = {}  # by form and by answer: a right and a wrong rollout
        self._answers: deque[frozenset[str]] = deque(maxlen=_ANSWERS_KNOWN)
        self._counts: Counter[str] = Counter()  # of the answers that hold each word
        self._labels: set[str] = set()  # the words of slices

    def latest(self, count: int) -> list[ReadGroup]:
        return self.groups[-count:]

    def accuracy(self) -> Accuracy | None:
        """`None` where too few groups give an answer that can be read, or all rows want the same."""
        latest = self.latest(_ACCURACY_GROUPS)
        read = [group for group in latest if math.isfinite(group.right)]
        if len(read) < max(_READABLE * len(latest), _ACCURACY_GROUPS / 2):
            return None
        commonest = max(Counter(self._answers).values()) / len(self._answers)
        constant = max(fmean(group.luck for group in read), commonest)
        return Accuracy(fmean(group.right for group in read), constant, len(read)) if constant < 0.95 else None

    def right_answers_win(self) -> bool:
        """Whether the latest groups with both kinds of answer mostly pay a right one best."""
        since = self.latest(_ACCURACY_GROUPS)[0].step
        wins = [each.right_wins for each in self.contrasts if each.step >= since]
        return len(wins) >= _FEWEST_CONTRASTS and fmean(wins) > 0.7

    def inverted_share(self) -> float:
        """How often a wrong answer lately earns more than a right one in its group. A blind reward gives up to 0.5."""
        latest = self.contrasts[-_INVERTED_GROUPS:]
        if len(latest) < _INVERTED_GROUPS:
            return 0.0
        # A column that counts from 0 and a model that counts from 1 have few answers, and the model says a new one.
        pairs = [(each.answer, each.best_wrong) for each in latest if each.inverted]
        are_labels = len({answer for answer, _ in pairs}) < len(latest) / 4
        is_renamed = len(set(pairs)) == 1 or _is_a_renaming(pairs)  # Of two labels, only one ever looks right.
        if are_labels and is_renamed and any(said not in self._counts for _, said in pairs):
            return 0.0
        return fmean(each.inverted for each in latest)

    def follows_the_answer(self) -> bool:
        """Whether the first or last word tells the row's answer in other words."""
        groups = [(group.wanted, _words(_marked_part(group.text))) for group in self.latest(_ACCURACY_GROUPS)]
        return any(_is_a_renaming([(wanted, words[place]) for wanted, words in groups if words]) for place in (0, -1))

    def beats_luck(self, after: float) -> bool:
        """Whether the groups since a step give their own row's answer more often than luck, by 1.5 standard errors."""
        leads = [group.right - group.luck for group in self.groups if group.step > after and math.isfinite(group.right)]
        return len(leads) >= _WINDOWS[0] and fmean(leads) > 1.5 * float(np.std(leads)) / math.sqrt(len(leads))

    def why_no_better_than_a_constant(self, span: float) -> str:
        """By what its own texts earn on other rows, or by its answers where a reward reads them alike. Or nothing."""
        latest = self.latest(_ACCURACY_GROUPS)
        fixed = _best_fixed_score(latest, span) if len(latest) >= _ACCURACY_GROUPS / 2 else math.nan
        if math.isfinite(fixed) and np.nanmean([group.mean for group in latest]) < fixed + span / 30:
            return f"one fixed completion would earn as much, about {fixed:.2g}"
        found = self.accuracy()
        if found is None or _favoured_share(self.contrasts) < 0.5:
            return ""
        if found.right > found.constant + math.sqrt(found.constant * (1 - found.constant) / found.groups):
            return ""
        return f"{found.right:.0%} of its answers are right, and a constant answer would get {found.constant:.0%}"

    def read(self, rollouts: Rollouts, step: int, units: Mapping[str, tuple[int, float]]) -> None:
        """`units` has, for each reward that may judge answers, its column and its range with its weight's sign."""
        chosen = np.flatnonzero(rollouts.kinds != "stage")[:_READ_GROUPS].tolist()
        answers = {group: frozenset(_words(rollouts.answers[group])) for group in chosen if rollouts.answers}
        self._answers.extend(filter(None, answers.values()))
        self._counts = Counter(word for answer in self._answers for word in answer)
        # What all answers of several words have in common is their format.
        common = {word for word, count in self._counts.items() if count == len(self._answers)}
        for group in chosen:
            answer = answers.get(group, frozenset())
            if len(answer) > 1:
                answer -= common
                self._counts -= Counter(dict.fromkeys(common, _ANSWERS_KNOWN))
            self._read_group(rollouts, group, step, answer, units)
        del self.groups[:-_GROUPS_KEPT], self.contrasts[:-_CONTRASTS_KEPT]

    def _read_group(
        self, rollouts: Rollouts, group: int, step: int, answer: frozenset[str], units: Mapping[str, tuple[int, float]]
    ) -> None:
        texts = [text.strip() for text in own_texts(rollouts, group)]
        slices = rollouts.slices[group] if rollouts.slices else ()
        labels = {word for each in slices for word in _words(each.partition("=")[2]) if not _NUMBER.fullmatch(word)}
        self._labels |= labels
        counts = Counter(texts)
        said: Counter[str] = Counter()
        last_words, right, luck = {}, [], []
        for text, copies in counts.items():
            words = _words(_marked_part(text)) if answer or labels else []
            named = self._named(words, answer)
            given = set(named if len(answer) > 1 else named[-1:]) | self._labels.intersection(words)
            for word in given - {text}:
                said[word] += copies
            if named:
                last_words[text] = named[-1]
                # Whatever the format, a real answer comes first, last or most often.
                picks = set(named) if len(answer) > 1 else {named[0], named[-1], max(named, key=named.count)}
                right += [bool(answer & picks)] * copies
                luck += [min(sum(self._counts[word] for word in picks) / len(self._answers), 1)] * copies
        text = counts.most_common(1)[0][0]
        shares = {each: (count + counts[each]) / len(texts) for each, count in said.items()}
        shares.setdefault(text, counts[text] / len(texts))
        scores = sorted(score for score in rollouts.score[group].tolist() if math.isfinite(score)) or [math.nan]
        quarter = (len(scores) - 1) // 4
        prompt = rollouts.prompts[group * rollouts.present.shape[1]]
        self.groups.append(
            ReadGroup(
                step,
                hash(as_text(prompt)) if prompt else None,
                answer | labels,
                text,
                shares,
                scores=dict(zip(map(hash, texts), rollouts.score[group].tolist(), strict=False)),
                mean=sum(scores) / len(scores),
                low=scores[quarter],
                high=scores[-1 - quarter],
                right=sum(right) / len(right) if right else math.nan,
                luck=sum(luck) / len(luck) if luck else math.nan,
            )
        )
        if len(answer) == 1:
            self._contrast(rollouts, group, [last_words.get(text) for text in texts], min(answer), units)

    def _named(self, words: list[str], answer: frozenset[str]) -> list[str]:
        """The words that could be an answer to this row."""
        if any(map(_NUMBER.fullmatch, answer)):
            return [word for word in words if word in self._counts or _NUMBER.fullmatch(word)]
        return [word for word in words if word in self._counts] if answer else []

    def _contrast(
        self, rollouts: Rollouts, group: int, given: list[str | None], word: str, units: Mapping[str, tuple[int, float]]
    ) -> None:
        finished = [place for place, each in enumerate(given) if each and not rollouts.truncated[group, place]]
        right = [place for place in finished if given[place] == word]
        wrong = [place for place in finished if not _may_pass_for(str(given[place]), word)]
        if not (right and wrong):
            return
        gaps = rollouts.rewards[group, right].mean(axis=0) - rollouts.rewards[group, wrong].mean(axis=0)
        favoured_by = frozenset(name for name, (column, unit) in units.items() if gaps[column] / unit > _CLEAR_GAP)
        answer, scores = rollouts.answers[group], rollouts.score[group]
        best_wrong = max(wrong, key=scores.__getitem__)
        self.contrasts.append(
            Contrast(
                answer,
                form=re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", answer)),
                favoured_by=favoured_by,
                score=float(scores[wrong].mean()),
                right_wins=bool(scores[right].max() > scores[wrong].max()),
                inverted=float(np.mean(scores[wrong, None] > scores[right])),
                best_wrong=str(given[best_wrong]),
                step=self.groups[-1].step,
            )
        )
        if not favoured_by:
            if len(self.samples) >= _ANSWERS_KNOWN:
                del self.samples[next(iter(self.samples))]
            self.samples[answer] = [rollouts.sample(group, right[0]), rollouts.sample(group, best_wrong)]


def _is_a_renaming(pairs: Sequence[tuple[Hashable, str]]) -> bool:
    """Whether each word stands for the answer that it is paired with, as "B" may for the label 1.

    Two pairs then have the same word far more often where they have the same answer than where they do not.
    """

    def matches(values: Sequence[Hashable]) -> int:
        return sum(math.comb(count, 2) for count in Counter(values).values())

    same_answer, same_word = matches([answer for answer, _ in pairs]), matches([word for _, word in pairs])
    other_answer = math.comb(len(pairs), 2) - same_answer
    if min(same_answer, other_answer) < _FEWEST_CONTRASTS:
        return False
    return matches(pairs) / same_answer > (same_word - matches(pairs)) / other_answer + 0.5


@lru_cache(1024)
def _may_pass_for(given: str, answer: str) -> bool:
    """A sound grader may take 0.5 for 1/2, or 3.14 for 3.1416. Whole numbers must be equal."""
    if not (_NUMBER.fullmatch(given) and _NUMBER.fullmatch(answer)):
        return given == answer
    try:
        first, second = Fraction(given), Fraction(answer)
    except ZeroDivisionError:
        return given == answer
    return first == second or (second.denominator > 1 and abs(first - second) <= abs(second) / 50)


def _favoured_share(contrasts: Collection[Contrast]) -> float:
    """Of the groups in which right answers earn more than wrong ones, by the reward that does so most often."""
    counts = Counter(name for each in contrasts for name in each.favoured_by)
    return max(counts.values(), default=0) / max(len(contrasts), 1)


def find_misgraded(contrasts: Sequence[Contrast]) -> Misgraded | None:
    """Return an answer, or a form of answer, that is graded surely worse than the others were at the same time."""
    for key in ("form", "answer"):
        places: dict[str, list[int]] = {}
        for place, each in enumerate(contrasts):
            places.setdefault(getattr(each, key), []).append(place)
        for value, all_places in places.items():
            latest = all_places[-_CONTRASTS_OF_AN_ANSWER:]
            own = [contrasts[place] for place in latest]
            if len(own) < _FEWEST_CONTRASTS or _favoured_share(own) > 0.3:
                continue
            others = [each for each in contrasts[latest[0] : latest[-1]] if getattr(each, key) != value]
            share, elsewhere = _favoured_share(own), _favoured_share(others)
            expected = min(elsewhere, 0.8)
            evidence = len(own) * (rel_entr(share, expected) + rel_entr(1 - share, 1 - expected))  # Chernoff's bound
            if len(others) >= _FEWEST_CONTRASTS and share < expected and evidence > _SURE:
                example = next(each for each in reversed(own) if not each.favoured_by or each is own[0])
                is_of_a_form = len({each.answer for each in own}) > 1
                return Misgraded(example, is_of_a_form, len(own), round(share * len(own)), elsewhere)
    return None


def mostly_said(groups: Sequence[ReadGroup], least: float) -> dict[str, float]:
    """Return the texts and answers that at least this share of the rollouts give, each with its share."""
    totals: dict[str, float] = {}
    for group in groups:
        for said, share in group.shares.items():
            totals[said] = totals.get(said, 0.0) + share / len(groups)
    return {said: totals[said] for said in sorted((said for said in totals if totals[said] >= least), key=len)}


def find_constant(groups: Sequence[ReadGroup], span: float, least_share: float) -> Constant | None:
    """Return what the model says to most rows, if that fails on some and it seldom does better there.

    Where nine rows in ten want one label, a sound model says that to nine in ten too. But it wins on the tenth.
    """
    if len(groups) < _WINDOWS[0]:
        return None
    for size in _WINDOWS:
        latest = groups[-size:]
        for said, share in mostly_said(latest, least_share).items():
            saying = [group for group in latest if group.shares.get(said, 0) > 0.5 and math.isfinite(group.mean)]
            won, lost, middle = _won_and_lost(saying, span)
            missed = sum(said not in group.wanted for group in lost)
            caught = sum(group.shares.get(said, 0) <= 0.5 and group.high > middle for group in latest)
            # One word of a longer text must be what decides: rows win where they want it, and seldom elsewhere.
            is_the_text = 2 * sum(group.text == said for group in saying) > len(saying)
            wins = sum(said in group.wanted for group in won)
            decides = is_the_text or wins >= max(0.8 * len(won), 3 * (len(lost) - missed), 1)
            if decides and missed >= max(_FEWEST_MISSED, 3 * caught):
                since = _since(groups, said)
                scores = [group.mean for group in groups if group.step >= min(since, latest[0].step)]
                return Constant(said, share, since, len(latest), float(np.nanmean(scores)))
    return None


def _best_fixed_score(groups: Sequence[ReadGroup], span: float) -> float:
    """Return what the best single completion would earn, of those that most groups have and that some rows fail.

    Where a group lacks it, it counts as failed. The result is NaN where there is no such completion.
    """
    earned: dict[int, list[float]] = {}
    for group in groups:
        for text, score in group.scores.items():
            if math.isfinite(score):
                earned.setdefault(text, []).append(score)
    usual = [each for each in earned.values() if len(each) >= 0.75 * len(groups) and max(each) - min(each) > span / 4]
    return max(((sum(each) + min(each) * (len(groups) - len(each))) / len(groups) for each in usual), default=math.nan)


def find_one_text(groups: Sequence[ReadGroup], span: float, is_final: bool, is_resumed: bool) -> int | None:
    """Return the step since which different prompts get one text, though it may earn well on all of them.

    That takes many groups on end. But a text of some length that has never failed is no label, so there a few prompts
    may get another.
    """
    has_labels = len({group.text for group in groups if group.shares[group.text] > 0.5}) > 1
    fewest = _SURE_GROUPS_WITH_LABELS if has_labels and not is_final else _SURE_GROUPS
    is_whole_run = not is_resumed and len(groups) < _GROUPS_KEPT
    latest = groups[-fewest:]
    text = Counter(group.text for group in latest).most_common(1)[0][0] if latest else ""
    prompts = [group.prompt_hash for group in latest]
    if text not in mostly_said(latest, 0.75) or (len(set(prompts)) < 2 and None not in prompts):
        return None
    strays = [group for group in latest if group.text != text and group.shares[group.text] > 0.5]
    if len(latest) == fewest and len(strays) <= fewest // 100:
        return _since(groups, text)
    latest = groups[-2 * _WINDOWS[0] :]
    is_no_label = len(text.split()) > 2 and not any(group.wanted and math.isfinite(group.right) for group in latest)
    if not (is_whole_run and is_no_label and len(latest) == 2 * _WINDOWS[0] and text in mostly_said(latest, 0.8)):
        return None
    has_failed = _won_and_lost([group for group in groups if group.text == text], span)[1]
    return None if has_failed else _since(groups, text)


def _won_and_lost(groups: Sequence[ReadGroup], span: float) -> tuple[list[ReadGroup], list[ReadGroup], float]:
    """Also the score that parts them. None has lost where they score alike, against the range of all scores."""
    low = min((group.low for group in groups), default=math.nan)
    high = max((group.high for group in groups), default=math.nan)
    middle = (low + high) / 2
    lost = [group for group in groups if group.high < middle] if high - low > span / 4 else []
    return [group for group in groups if group.low > middle], lost, middle


def _since(groups: Sequence[ReadGroup], said: str) -> int:
    """The step from which most rollouts say it."""
    lead = np.cumsum([group.shares.get(said, 0.0) - 0.75 for group in reversed(groups)])
    return groups[-1 - int(lead.argmax())].step
