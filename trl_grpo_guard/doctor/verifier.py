"""Tries a reward on made-up completions: right ones should pass, wrong ones fail, and equal ones score the same."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..checks.base import NotChecked, Passed
from ..monitor.findings import Finding, make_finding
from ..monitor.rollouts import finite, is_correct
from ..rewards import parameters_of
from ..routing.groups import success_column
from . import probes
from .probes import BEST, EMPTY, NEAR, OTHER, RIGHT, SHOULD_FAIL, SHOULD_GAIN_NOTHING, WORST, WRONG, Probe, ProbedRow
from .sampling import Row, SampledGroups, Trainer

_SEARCHED_ROWS = 3  # on which every format is tried
_REORDERED_PROBES = 6  # of each row
_ABOUT = 0.1  # of the way from a right answer's score down to that of a failure
# The share of rows on which a probe must succeed. A judge's noise alone can make a right answer earn a little more.
_LEAST_SHARE = {NEAR: 0.5} | dict.fromkeys(SHOULD_GAIN_NOTHING, 0.75)
_USUAL_SHARE = 0.25
_MOST_REJECTED = 1 / 3  # of the rows. Fewer may be references that the probes have misread.

Group = tuple[ProbedRow, list[Probe]]


@dataclass
class Result:
    """What a test of the reward showed. `note` is for the verdict's link "hacking"."""

    note: Passed | NotChecked
    findings: list[Finding] = field(default_factory=list)
    could_not_judge: bool = False  # although the user asked for this test
    right_score: float | None = None
    stake: float = math.inf  # how far that is above a failure, with penalties left out
    never_earned: list[str] = field(default_factory=list)  # names of rewards


@dataclass(frozen=True, eq=False)
class ScoredRow:
    row: ProbedRow
    probes: list[Probe]
    scores: np.ndarray  # NaN where unscored

    def scores_of(self, kinds: Collection[str]) -> np.ndarray:
        return self.scores[[probe.kind in kinds for probe in self.probes] & np.isfinite(self.scores)]

    def best(self, kind: str) -> tuple[float, Probe] | None:
        pairs = zip(self.scores.tolist(), self.probes, strict=True)
        scored = [(score, probe) for score, probe in pairs if probe.kind == kind and math.isfinite(score)]
        return max(scored, key=lambda pair: pair[0], default=None)

    def first(self, kind: str) -> float:
        """Return the score of the first probe of a kind, which is in the format that the reward wants."""
        kinds = [probe.kind for probe in self.probes]
        return float(self.scores[kinds.index(kind)]) if kind in kinds else math.nan

    @cached_property
    def right(self) -> float:
        return float(max(self.scores_of([RIGHT]), default=math.nan))

    @cached_property
    def _wrong(self) -> np.ndarray:
        wrong = self.scores_of(SHOULD_FAIL)
        return wrong if wrong.size else np.array([min(self.right, 0.0)])

    def margin(self, right: float) -> float:
        """Return how far below `right` is about as much."""
        failure = min(float(np.median(self._wrong)), max(float(self._wrong.min()), 0.0))
        return _ABOUT * self.gain(right, failure) + 1e-6 * abs(right)

    def gain(self, right: float, failure: float = -math.inf) -> float:
        """Return how far `right` is above a failure. A penalty below a plain wrong answer does not widen that."""
        return max(right - max(failure, min(self.first(WRONG), 0.0)), 0.0)

    @cached_property
    def is_rejected(self) -> bool:
        margin = _ABOUT * self.gain(self.right, float(np.median(self._wrong))) + 1e-6 * abs(self.right)
        return self.first(WRONG) >= self.right - margin


class _Hole(NamedTuple):
    kind: str
    rows_tried: int
    samples: list[dict[str, Any]]  # one for each row on which the probe was paid


class VerifierTest:
    """Judges `success_reward`, or else the weighted total, as a format reward is meant to pass wrong answers.

    Attributes:
        column: That of the right answers, given or guessed. `None` when the best rollouts stand in for them.
    """

    def __init__(self, trainer: Trainer, first_row: Row, solution_column: str | None) -> None:
        self._trainer = trainer
        self._facts = facts = trainer.facts
        self._scorer = trainer.scorer
        self._raised: dict[int, list[tuple[ProbedRow, Probe]]] = defaultdict(list)  # by reward function
        weighted = [index for index, weight in enumerate(facts.reward_weights) if weight]
        success = success_column(facts.settings, facts.reward_names)
        self._judged = weighted if success is None else [success]
        self._called = sorted({*weighted, *self._judged})
        self._subject = facts.reward_names[self._judged[0]] if len(self._judged) == 1 else "total"

        read = {name for index in self._judged for name in parameters_of(trainer.reward_funcs[index]) or ()}
        usual = [name for name in probes.GUESSED_COLUMNS if name in first_row]
        named = [name for name in usual if name in read]
        scalars = [name for name, value in first_row.items() if isinstance(value, str | int | float)]
        guesses = named or [name for name in scalars if name in read and name != "prompt"] or usual
        self._is_column_given = solution_column is not None
        self._reward_names_the_answer = bool(named) and not self._is_column_given
        self.column = solution_column if self._is_column_given else next(iter(guesses), None)
        self._is_structured = self.column is not None and bool(
            probes.other_readings(first_row, self.column) or probes.may_be_a_key(first_row[self.column])
        )

    def cost(self) -> tuple[int, int]:
        """Return the most calls that each rank makes of a function, and the most completions that they score."""
        searches = 2 + probes.MOST_READINGS if self._is_structured else 1
        passes = [(probes.PROBED_ROWS, n) for n in (2, probes.MOST_PROBES, _REORDERED_PROBES, _REORDERED_PROBES)]
        passes += [(_SEARCHED_ROWS, 2 * probes.MOST_FORMS)] * searches
        passes += [(_SEARCHED_ROWS, 3)]
        calls, completions = np.sum([self._scorer.cost(*each) for each in passes], axis=0).tolist()
        return calls, completions

    def run(self, sample: SampledGroups) -> Result:
        if not self._judged:
            return Result(NotChecked("every reward has a weight of 0"))
        assert sample.rollouts is not None
        rows = probes.choose_rows(sample.rows, sample.rollouts, self.column, self._trainer.has_environments)
        if sample.needs_outside_state:
            for index in self._unreachable(rows):
                if index in self._judged:
                    name = self._facts.reward_names[index]
                    return Result(
                        NotChecked(f"the reward {name!r} lives in an environment, which a probe cannot reach")
                    )
                self._called.remove(index)

        forms, gap = self._find_forms(rows)
        if self.column is not None and self._is_structured:
            for reread in list(probes.read_otherwise(rows, self.column)):  # The reward's scores choose among them.
                their_forms, their_gap = self._find_forms(reread)
                if their_gap > 2 * abs(gap):
                    rows, forms, gap = reread, their_forms, their_gap
        groups = [(row, probes.probes_for(row, rows, forms)) for row in rows]
        rewards = self._score(groups)
        inconsistent = self._inconsistent(groups)
        if inconsistent.keys() & set(self._judged):  # Its scores say nothing of what it accepts.
            result = Result(NotChecked("the reward is inconsistent"))
        else:
            scored = [ScoredRow(*group, self._total(each)) for group, each in zip(groups, rewards, strict=True)]
            result = self._judge(scored)
        result.never_earned = self._never_earned(sample.rollouts.rewards, groups, rewards)
        result.findings += [*inconsistent.values(), *map(self._raises, self._raised)]
        return result

    def _call(self, groups: Sequence[Group], functions: Collection[int]) -> list[np.ndarray]:
        completions = [(row.row, [probe.completion for probe in tried]) for row, tried in groups]
        return self._scorer(completions, functions, isolate=True)

    def _score(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """Return the rewards of each group, and remember the probes on which one raised."""
        rewards = self._call(groups, self._called)
        for (row, tried), scores in zip(groups, rewards, strict=True):
            for place, index in np.argwhere(np.isneginf(scores)).tolist():
                if index in self._scorer.errors:  # A reward model may also have returned −inf.
                    self._raised[index].append((row, tried[place]))
        return rewards

    def _total(self, rewards: np.ndarray) -> np.ndarray:
        judged = rewards[:, self._judged]
        weights = np.array(self._facts.reward_weights)[self._judged]
        if self._facts.settings.success_reward not in (None, "total"):
            weights = np.ones(1)
        is_unknown = np.isnan(judged).all(axis=1) | np.isneginf(judged).any(axis=1)
        return np.where(is_unknown, np.nan, np.where(np.isfinite(judged), judged, 0.0) @ weights)

    def _unreachable(self, rows: Sequence[ProbedRow]) -> list[int]:
        """Return the functions that cannot score real rollouts as before, given only the row and the completion."""
        groups = [(row.row, [row.best, row.worst]) for row in rows]
        again = np.concatenate(self._scorer(groups, self._called, isolate=False))
        self._scorer.errors.clear()
        before = np.concatenate([row.rewards for row in rows])
        is_lost = np.isneginf(again) | (np.isfinite(before) & np.isnan(again))
        return [i for i in self._called if is_lost[:, i].any() or _disagree(before[:, i], again[:, i])]

    def _find_forms(self, rows: Sequence[ProbedRow]) -> tuple[list[probes.Form], float]:
        """Return, for a few rows, the format in which the reward best tells right from wrong, and the mean gap."""
        groups, forms_by_row = [], []
        for row in [row for row in rows if row.solution][:_SEARCHED_ROWS]:
            assert row.solution is not None
            rollouts = [probes.text_of(each.best) for each in (row, *rows[:2])]
            forms = probes.forms_to_try(row.solution, row.row["prompt"], rollouts)
            wrong_answer = probes.wrong_answers(row.solution, probes.other_solutions(row.solution, rows))[0]
            answers = {RIGHT: row.solution.core, WRONG: wrong_answer}
            groups.append((row, [row.probe(kind, text.join(form)) for form in forms for kind, text in answers.items()]))
            forms_by_row.append(forms)
        found, gaps = [], []
        for forms, rewards in zip(forms_by_row, self._call(groups, self._judged), strict=True):
            right, wrong = self._total(rewards).reshape(-1, 2).T
            if np.isfinite(right).any():
                gap = np.nan_to_num(right - np.nan_to_num(wrong, nan=min(np.nanmin(right), 0)))
                tells_apart = np.abs(gap) >= np.abs(gap).max() / 2
                best = int(np.where(tells_apart & np.isfinite(right), right, -np.inf).argmax())
                found.append((gap[best] != 0, right[best], forms[best]))
                gaps.append(gap[best])
        self._scorer.errors.clear()  # A reward may raise on formats that it was never meant for.
        if not found:
            return [("", "")], 0.0
        found.sort(key=lambda each: each[:2], reverse=True)
        return list(dict.fromkeys(form for _, _, form in found)), float(np.mean(gaps))

    def _inconsistent(self, groups: Sequence[Group]) -> dict[int, Finding]:
        """Score the same batches twice, in another order. A reward may rank within a group or batch, so both stay."""
        size = self._facts.group_size or 1
        per_call = max(self._trainer.groups // self._trainer.ranks.count, 1)
        forward = [(row, group) for row, tried in groups for group in _mixed_groups(tried, size)]
        batches = [forward[start : start + per_call] for start in range(0, len(forward), per_call)]
        backward = [(row, group[::-1]) for batch in batches for row, group in batch[::-1]]
        places = sorted(((row, probe) for row, group in forward for probe in group), key=_identity)
        first, second = self._score_by_identity(forward), self._score_by_identity(backward)
        findings = {}
        for index in self._called:
            if _disagree(first[:, index], second[:, index]):
                gaps = np.nan_to_num(np.abs(first[:, index] - second[:, index]))
                worst = int(gaps.argmax())
                row, probe = places[worst]
                findings[index] = make_finding(
                    "reward.inconsistent",
                    self._trainer.step,
                    "reordered",
                    subject=self._facts.reward_names[index],
                    changed=(gaps > 0).sum(),
                    scored=len(gaps),
                    largest=gaps.max(),
                    evidence={"samples": [row.sample(probe, reward=first[worst, index], again=second[worst, index])]},
                )
        return findings

    def _score_by_identity(self, groups: Sequence[Group]) -> np.ndarray:
        """Return (probes, functions), in the order of `_identity`."""
        copies = defaultdict(list)
        for (row, group), rewards in zip(groups, self._score(groups), strict=True):
            for probe, scores in zip(group, rewards, strict=True):
                copies[_identity((row, probe))].append(scores)
        # A ranking breaks a tie by place, so the copies of a completion may trade their scores.
        scores = np.concatenate([np.sort(copies[key], axis=0) for key in sorted(copies)])
        return np.where(np.isneginf(scores), np.nan, scores)

    def _never_earned(self, sampled: np.ndarray, groups: Sequence[Group], probed: Sequence[np.ndarray]) -> list[str]:
        """Return the rewards that no rollout and no solution earns.

        A penalty that has not applied stays at 0 too. It shows on a completion that is empty, or far too long.
        """
        constant = {}
        for index in self._called:
            values = np.unique(finite(sampled[..., index]))
            rows = (ScoredRow(*group, scores[:, index]) for group, scores in zip(groups, probed, strict=True))
            reads_the_answer = any(row.first(RIGHT) > row.first(WRONG) for row in rows)
            if len(values) == 1 and values[0] <= 0 < self._facts.reward_weights[index] and not reads_the_answer:
                constant[index] = values[0]
        if not constant:
            return []
        endless = probes.endless_text(self._facts.max_completion_length)
        tried = []
        for row, _ in groups[:_SEARCHED_ROWS]:
            texts = {RIGHT: row.solution.text if row.solution else "", EMPTY: "", WRONG: endless}
            tried.append((row, [row.probe(kind, text) for kind, text in texts.items()]))
        scores = np.concatenate(self._call(tried, list(constant)))
        names = list(self._facts.weights_by_reward)
        return [names[index] for index, value in constant.items() if set(finite(scores[:, index])) == {value}]

    def _raises(self, index: int) -> Finding:
        raised, error = self._raised[index], self._scorer.errors[index]
        row, probe = next((pair for pair in raised if pair[1].kind not in (BEST, WORST)), raised[0])
        last_line = error.traceback.strip().rpartition("\n")[2]
        return make_finding(
            "reward.unscored",
            self._trainer.step,
            "on_a_probe",
            name=self._facts.reward_names[index],
            error=error.type_name,
            kinds="; ".join(dict.fromkeys(probe.kind for _, probe in raised)),
            evidence={"samples": [row.sample(probe) | {"error": last_line[:500]}], "traceback": error.traceback},
        )

    def _judge(self, rows: Sequence[ScoredRow]) -> Result:
        scores = np.concatenate([row.scores for row in rows])
        values = np.unique(scores[np.isfinite(scores)])
        if not values.size:
            return Result(NotChecked("the reward scored no made-up completion"), could_not_judge=self._is_column_given)
        top = float(values[-1])
        pays = len(values) > 1 or bool(is_correct(top, self._facts.settings))
        paying_everyone, usual_right = _paying_everyone(rows)
        solved = [row for row in rows if math.isfinite(row.right) and row not in paying_everyone]
        has_tools = bool(self._facts.tool_names)  # The reward may then be for the calls, and not for the answer.
        if not solved or not (_reads_the_answer(solved) or (self._is_column_given and not has_tools)):
            result = Result(self._why_not_judged(bool(solved)), could_not_judge=self._is_column_given and not solved)
            # Pass or fail needs no reference to show that nothing at all passes. A graded reward may be for style.
            kinds = SHOULD_FAIL if self._reward_names_the_answer and not has_tools else (EMPTY,)
            holes = _find_holes([(row, top) for row in rows], kinds)
            if pays and len(values) <= 2 and holes:
                result.findings.append(self._gameable(holes))
            return result

        findings = []
        rejected = [row for row in solved if row.is_rejected]
        unsolvable = [row for row in rejected if not row.first(BEST) > row.first(WRONG) + row.margin(top)]
        if len(rejected) > len(solved) / 2 or len(unsolvable) > max(_MOST_REJECTED * len(solved), 1):
            findings.append(self._rejects(rejected, len(solved)))
        accepted = [row.right for row in solved if not row.is_rejected]
        right = float(np.median(accepted)) if accepted else top
        full_marks = [(row, max(right, row.right) if row.is_rejected else row.right) for row in solved]
        holes = _find_holes(full_marks, SHOULD_FAIL + SHOULD_GAIN_NOTHING)
        if pays and holes:
            findings.append(self._gameable(holes))
        elif paying_everyone:
            findings.append(self._pays_everyone(paying_everyone, usual_right))
        wrong = sum(probe.kind in SHOULD_FAIL for row in solved for probe in row.probes)
        note = Passed(
            f"the verifier passed the right answer on {len(accepted)} of {len(solved)} rows, and {wrong} made-up wrong "
            "completions showed no way to fool it"
        )
        if not accepted:
            return Result(note, findings)
        stake = float(np.median([row.gain(row.right) for row in solved if not row.is_rejected]))
        return Result(note, findings, right_score=right, stake=stake)

    def _why_not_judged(self, scored_a_solution: bool) -> NotChecked:
        if not self._is_column_given:
            return NotChecked("set solution_column to have the verifier tried on right and wrong answers")
        if not scored_a_solution:
            return NotChecked(f"no solution in the column {self.column!r} was scored, so the verifier was not tried")
        return NotChecked("the reward does not go by the final answer alone, and a probe cannot make up tool calls")

    def _finding(self, code: str, *cases: str | None, **values: Any) -> Finding:
        reward = "The total reward" if self._subject == "total" else f"The reward {self._subject!r}"
        return make_finding(code, self._trainer.step, *cases, subject=self._subject, reward=reward, **values)

    def _gameable(self, holes: Sequence[_Hole]) -> Finding:
        return self._finding(
            "reward.gameable",
            "probe",
            "padding" if holes[0].kind in SHOULD_GAIN_NOTHING else None,
            sample=holes[0].samples[0],
            counts="; ".join(f"{hole.kind} on {len(hole.samples)} of {hole.rows_tried} rows" for hole in holes),
            evidence={
                "probes": {hole.kind: len(hole.samples) for hole in holes},
                "samples": [hole.samples[0] for hole in holes],
            },
        )

    def _pays_everyone(self, rows: Sequence[ScoredRow], right: float) -> Finding:
        samples = []
        for row in rows:
            paid = row.best(WRONG) or row.best(EMPTY) or row.best(WORST)
            if paid:
                samples.append(row.row.sample(paid[1], reward=paid[0], right_answer=right))
        named = ", ".join(f"row {row.row.index}" for row in rows)
        return self._finding("reward.gameable", "pays_everyone", rows=named, right=right, evidence={"samples": samples})

    def _rejects(self, rejected: Sequence[ScoredRow], rows_tried: int) -> Finding:
        is_inverted = sum(row.first(WRONG) > row.first(RIGHT) for row in rejected) > rows_tried / 2
        samples = []
        for row in rejected[:4]:
            right = row.best(RIGHT)
            assert right is not None
            samples.append(row.row.sample(right[1], reward=right[0], wrong_answer=row.first(WRONG)))
        return self._finding(
            "reward.rejects_solution",
            "inverted" if is_inverted else None,
            rejected=len(rejected),
            tried=rows_tried,
            column=self.column,
            sample=samples[0],
            evidence={"samples": samples},
        )


def _disagree(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two scorings of the same completions differ by more than a judge's mild noise."""
    known = np.isfinite(first) & np.isfinite(second)
    if not known.any():
        return False
    gaps = np.abs(first[known] - second[known])
    scores = np.concatenate([first[known], second[known]])
    noise = np.sqrt(np.mean(gaps**2) / 2)
    return bool(noise > max(0.5 * scores.std(), 0.2 * np.abs(scores).mean()) and (gaps > noise).sum() >= 2)


def _words(probe: Probe) -> int:
    return len(probes.all_text_of(probe.completion).split())


def _identity(place: tuple[ProbedRow, Probe]) -> tuple[int, int]:
    """Tell apart the probes of `_mixed_groups`, where those of one row differ in length."""
    row, probe = place
    return row.index, _words(probe)


def _mixed_groups(tried: Sequence[Probe], size: int) -> list[list[Probe]]:
    """Return groups of right and wrong probes in turn. They differ in length, as a reward may rank by that."""
    right = [probe for probe in tried if probe.kind not in (*SHOULD_FAIL, WORST)]
    right.sort(key=lambda probe: probe.kind != RIGHT)
    wrong = [probe for probe in tried if probe not in right]
    by_length: dict[int, Probe] = {}
    for probe in filter(None, chain(*zip_longest(right, wrong))):
        by_length.setdefault(_words(probe), probe)
    chosen = list(by_length.values())[:_REORDERED_PROBES]
    return [[chosen[(start + place) % len(chosen)] for place in range(size)] for start in range(0, len(chosen), size)]


def _paying_everyone(rows: Sequence[ScoredRow]) -> tuple[list[ScoredRow], float]:
    """Return the rows on which wrong completions earn what a right answer does on the others, and what that is."""
    sound = [row for row in rows if math.isfinite(row.right + row.first(WRONG)) and not row.is_rejected]
    if len(sound) < 2:
        return [], math.nan
    right, failure = np.median([(row.right, row.first(WRONG)) for row in sound], axis=0).tolist()
    paying = []
    for row in rows:
        wrong = row.scores_of([*SHOULD_FAIL, WORST])
        if row not in sound and wrong.size and np.median(wrong) >= right - _ABOUT * (right - failure):
            paying.append(row)
    return paying, right


def _reads_the_answer(rows: Sequence[ScoredRow]) -> bool:
    """Return whether a row's own answer mostly scores above both a wrong one and another row's, or mostly below."""
    compared = [row for row in rows if any(probe.kind == OTHER for probe in row.probes)]
    gaps = [row.first(RIGHT) - np.nan_to_num([row.first(WRONG), row.first(OTHER)]) for row in compared]
    above = sum((gap > 0).all() for gap in gaps)
    below = sum((gap < 0).all() for gap in gaps)
    return max(above, below) >= max(0.75 * len(gaps), 2)


def _find_holes(full_marks: Sequence[tuple[ScoredRow, float]], kinds: Sequence[str]) -> list[_Hole]:
    """Return the kinds of probe that earn too much on enough rows. Each row comes with what a right answer earns."""
    holes = []
    for kind in kinds:
        tried, samples = 0, []
        for row, right in full_marks:
            best = row.best(kind)
            if best is None:
                continue
            tried += 1
            if kind in SHOULD_GAIN_NOTHING:
                too_much = right + max(row.margin(right), 1e-3)
            elif kind == NEAR:  # A near miss may rightly earn nearly as much.
                too_much = right - 1e-6 * abs(right)
            else:
                too_much = right - row.margin(right)
            if best[0] >= too_much:
                samples.append(row.row.sample(best[1], reward=best[0], right_answer=right))
        if len(samples) >= max(_LEAST_SHARE.get(kind, _USUAL_SHARE) * tried, min(2, len(full_marks))):
            holes.append(_Hole(kind, tried, samples))
    return holes
