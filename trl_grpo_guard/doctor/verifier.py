"""Tries a reward on made-up completions: right ones should pass, wrong ones fail, and equal ones score the same."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts
from ..routing.groups import success_column
from .judgement import Judged, Outcome, Reading, judge
from .probes import BEST, MOST_PROBES, RIGHT, SHOULD_FAIL, WORST, WRONG, Case, Probe, probes_for
from .protocols import Numbered, Row, Scorer, Trainer
from .sampling import Sampler
from .solutions import (
    MOST_FORMS,
    Form,
    all_text_of,
    forms_to_try,
    guess_column,
    may_be_a_key,
    other_readings,
    read_solution,
    text_of,
    wrong_answers,
)

CASES, _SEARCHED, _ODD_CASES, _REORDERED, _MOST_READINGS = 8, 3, 3, 6, 4
_TOP = 0.1  # of the range of the sample's scores


def most_scored(row: Row, column: str | None) -> list[tuple[int, int]]:
    """For each pass that `probe_verifier` may make, its rows and the completions of each. `row` is any of the set."""
    is_plain = column is None or not (other_readings(row, column) or may_be_a_key(row.get(column), None))
    searches = [(_SEARCHED, 2 * MOST_FORMS)] * (1 if is_plain else 2 + _MOST_READINGS)
    return [(CASES, 2), *searches, (CASES, MOST_PROBES), (CASES, _REORDERED), (CASES, _REORDERED)]


def judged_functions(facts: RunFacts) -> list[int]:
    """The one that decides success, or else all that have a weight."""
    success = success_column(facts.settings, facts.reward_names)
    return [index for index, weight in enumerate(facts.reward_weights) if weight] if success is None else [success]


def probe_verifier(trainer: Trainer, sampler: Sampler, reading: Reading, tries_other_readings: bool) -> Outcome:
    setup, facts = trainer.setup, trainer.watch.facts
    assert sampler.rollouts is not None
    cases = _cases(sampler.rows, sampler.rollouts, reading.column, setup.has_environments)
    has_outside_state = setup.has_environments or sampler.extra_fields
    groups_per_call = max(setup.groups // trainer.ranks.count, 1)
    audit = VerifierAudit(facts, trainer.new_scorer(), setup.step, reading, has_outside_state, groups_per_call)
    return audit.examine([cases, *(_read_otherwise(cases, reading.column) if tries_other_readings else ())])


def find_solutions(facts: RunFacts, reward_funcs: Sequence[Any], row: Row, solution_column: str | None) -> Reading:
    if solution_column is not None:
        return Reading(solution_column, True, has_tools=bool(facts.tool_names))
    read = {name for index in judged_functions(facts) for name in parameters_of(reward_funcs[index])}
    column, is_named = guess_column(row, read)
    return Reading(column, False, is_named, bool(facts.tool_names))


def parameters_of(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters)
    return []


def _cases(rows: Sequence[Numbered], rollouts: Rollouts, column: str | None, has_environments: bool) -> list[Case]:
    """Rows whose rollouts look odd, two with the best rollouts, which show the format, and rows as they came."""
    scores, size = rollouts.score, rollouts.score.shape[1]
    highest, lowest = np.nan_to_num(scores, nan=-np.inf), np.nan_to_num(scores, nan=np.inf)
    values = np.unique(scores[np.isfinite(scores)])
    top = values[-1] - _TOP * np.ptp(values) if len(values) > 1 else np.nextafter(0, 1)
    ranked = np.argsort(-highest.max(axis=1), kind="stable").tolist()

    def answers_in(group: int) -> int:
        texts = map(text_of, rollouts.completions[group * size : (group + 1) * size])
        return len({solution.answer or solution.text for solution in map(read_solution, texts) if solution})

    # A row that is merely easy pays all of its rollouts for the same answer.
    all_paid = {
        group: answers_in(group) for group in ranked if np.isfinite(scores[group]).any() and lowest[group].min() >= top
    }
    odd = sorted((group for group, count in all_paid.items() if count > 1), key=lambda group: -all_paid[group])
    ranked = [group for group in ranked if group not in odd]
    usual = ranked if column is None else [*ranked[:1], *sorted(ranked)[:2], *ranked[1:2], *sorted(ranked)]
    cases: dict[int, Case] = {}
    for group in [*usual, *odd]:
        (index, row), places = rows[group], [highest[group].argmax(), lowest[group].argmin()]
        good, bad = (rollouts.completions[group * size + place] for place in places)
        is_paid = bool(highest[group].max() >= top)
        if column is None:  # Where the reward is pass or fail, a rollout that passed is a solution.
            solution = read_solution(text_of(good)) if len(values) == 2 and is_paid else None
        else:
            solution = read_solution(row.get(column))
        row = row | {"prompt": rollouts.prompts[group * size]} if has_environments else row
        cases.setdefault(index, Case(index, row, (good, bad), rollouts.rewards[group, places], solution, is_paid))
    suspects = list(dict.fromkeys(rows[group][0] for group in odd))[:_ODD_CASES]
    others = sorted((case for case in cases.values() if case.index not in suspects), key=lambda case: not case.solution)
    return others[: CASES - len(suspects)] + [cases[index] for index in suspects]


def _read_otherwise(cases: Sequence[Case], column: str | None) -> Iterator[list[Case]]:
    """The same cases under each other meaning that the column may have. The reward's scores then choose one."""
    if column is None:
        return
    readings = [other_readings(case.row, column) for case in cases]
    for how in list(dict.fromkeys(how for each in readings for how in each))[:_MOST_READINGS]:
        if sum(how in each for each in readings) > len(cases) / 2:
            yield [replace(case, solution=each.get(how)) for case, each in zip(cases, readings, strict=True)]
    passed = [read_solution(text_of(case.rollouts[0])) if case.is_paid else None for case in cases]
    keys = [each and may_be_a_key(case.row.get(column), each.core) for case, each in zip(cases, passed, strict=True)]
    if sum(map(bool, keys)) > len(cases) / 2:
        yield [replace(case, solution=each) for case, each in zip(cases, passed, strict=True)]


def disagree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two scorings of the same completions differ by more than a judge's mild noise."""
    known = np.isfinite(first) & np.isfinite(second)
    if not known.any():
        return False
    gaps, scores = np.abs(first[known] - second[known]), np.concatenate([first[known], second[known]])
    noise = np.sqrt(np.mean(gaps**2) / 2)
    return bool(noise > max(0.5 * scores.std(), 0.2 * np.abs(scores).mean()) and (gaps > noise).sum() >= 2)


@dataclass
class VerifierAudit:
    """`has_outside_state` is whether rewards were also given environments, or fields from `rollout_func`."""

    facts: RunFacts
    score: Scorer
    step: int
    reading: Reading
    has_outside_state: bool
    groups_per_call: int  # of a reward function
    _raised: dict[int, list[tuple[Case, Probe]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        weighted = [index for index, weight in enumerate(self.facts.reward_weights) if weight]
        self._judged = judged_functions(self.facts)
        self._functions = sorted({*weighted, *self._judged})

    def examine(self, readings: Sequence[Sequence[Case]]) -> Outcome:
        """`readings` are the same cases, with each meaning that their references may have, the plainest first."""
        outside = self._living_outside(readings[0]) if self.has_outside_state else []
        self._functions = [index for index in self._functions if index not in outside]
        if names := [repr(self.facts.reward_names[index]) for index in outside if index in self._judged]:
            return Outcome(not_checked=f"the reward {names[0]} lives in an environment, which a probe cannot reach")
        if not self._judged:
            return Outcome(not_checked="every reward has a weight of 0")

        cases, (forms, gap) = readings[0], self._find_forms(readings[0])
        for other in readings[1:]:
            if (found := self._find_forms(other))[1] > 2 * abs(gap):
                cases, (forms, gap) = other, found
        probes = [probes_for(case, case.others_among(cases), forms) for case in cases]
        rewards = self._score(cases, probes, self._functions)
        inconsistent = self._inconsistencies(cases, probes)
        if any(index in inconsistent for index in self._judged):  # Its scores say nothing of what it accepts.
            outcome = Outcome(not_checked="the reward is inconsistent")
        else:
            judged = list(map(Judged, cases, probes, map(self._total, rewards)))
            outcome = judge(judged, self.reading, self._subject, self.step, self.facts.settings)
        outcome.findings += [*inconsistent.values(), *(self._raises(index) for index in self._raised)]
        return outcome

    @property
    def _subject(self) -> str:
        return self.facts.reward_names[self._judged[0]] if len(self._judged) == 1 else "total"

    def _total(self, rewards: np.ndarray) -> np.ndarray:
        judged = rewards[:, self._judged]
        weights = (
            [1.0]
            if self.facts.settings.success_reward
            else [self.facts.reward_weights[index] for index in self._judged]
        )
        is_unknown = np.isnan(judged).all(axis=1) | np.isneginf(judged).any(axis=1)
        return np.where(is_unknown, np.nan, np.where(np.isfinite(judged), judged, 0.0) @ weights)

    def _score(
        self, cases: Sequence[Case], probes: Sequence[list[Probe]], functions: Collection[int]
    ) -> list[np.ndarray]:
        groups = [(case.row, [probe.completion for probe in each]) for case, each in zip(cases, probes, strict=True)]
        rewards = self.score(groups, functions, True)
        for case, each, scores in zip(cases, probes, rewards, strict=True):
            for place, index in np.argwhere(np.isneginf(scores)).tolist():
                self._raised.setdefault(index, []).append((case, each[place]))
        return rewards

    def _living_outside(self, cases: Sequence[Case]) -> list[int]:
        """The functions that cannot score real rollouts as before, given only the row and the completion."""
        again = np.concatenate(self.score([(case.row, list(case.rollouts)) for case in cases], self._functions, False))
        before = np.concatenate([case.rewards for case in cases])
        self.score.errors.clear()
        lost = np.isneginf(again) | (np.isfinite(before) & np.isnan(again))
        return [i for i in self._functions if lost[:, i].any() or disagree(before[:, i], again[:, i])]

    def _find_forms(self, cases: Sequence[Case]) -> tuple[list[Form], float]:
        """For a few rows, the format in which the reward best tells right from wrong, and by how much."""
        searched: list[Case] = []
        tried, probes = [], []
        for case in cases:
            if case.solution is not None and len(searched) < _SEARCHED:
                rollouts = [text_of(each.rollouts[0]) for each in (case, *cases[:2])]
                forms = forms_to_try(case.solution, case.prompt, rollouts)
                answers = {RIGHT: case.solution.core, WRONG: wrong_answers(case.solution, case.others_among(cases))[0]}
                searched.append(case)
                tried.append(forms)
                probes.append([case.said(kind, text.join(form)) for form in forms for kind, text in answers.items()])
        found = []
        # A reward may raise on formats that it was never meant for, so that is not held against it.
        groups = [(case.row, [probe.completion for probe in each]) for case, each in zip(searched, probes, strict=True)]
        for forms, rewards in zip(tried, self.score(groups, self._judged, True), strict=True):
            right, wrong = self._total(rewards).reshape(-1, 2).T
            if np.isfinite(right).any():
                signed = np.nan_to_num(right - np.where(np.isnan(wrong), np.fmin(np.nanmin(right), 0), wrong))
                gaps = np.abs(signed)
                best = int(np.where(gaps >= gaps.max() / 2, np.nan_to_num(right, nan=-np.inf), -np.inf).argmax())
                found.append((bool(gaps[best] > 0), right[best], signed[best], forms[best]))
        self.score.errors.clear()
        found.sort(key=lambda each: each[:2], reverse=True)
        gap = float(np.mean([each[2] for each in found])) if found else 0.0
        return list(dict.fromkeys(form for *_, form in found)) or [("", "")], gap

    def _inconsistencies(self, cases: Sequence[Case], probes: Sequence[list[Probe]]) -> dict[int, Finding]:
        """The same batches twice, in another order. A reward may rank within a group or batch, so both stay whole."""
        size = self.facts.group_size or 1
        groups = [(case, group) for case, each in zip(cases, probes, strict=True) for group in _in_groups(each, size)]
        batches = (
            groups[start : start + self.groups_per_call] for start in range(0, len(groups), self.groups_per_call)
        )
        moved = [(case, group[::-1]) for batch in batches for case, group in batch[::-1]]
        scored: list[list[tuple[Case, Probe, np.ndarray]]] = []
        for order in (groups, moved):
            rewards = self._score([case for case, _ in order], [group for _, group in order], self._functions)
            by_probe: dict[tuple[int, int], list[Any]] = defaultdict(list)
            for (case, group), rows in zip(order, rewards, strict=True):
                for probe, row in zip(group, rows, strict=True):
                    by_probe[case.index, _words(probe)].append((case, probe, row))
            # A ranking breaks a tie by place, so the copies of a completion may trade their scores.
            scored.append(
                [
                    (*copies[0][:2], row)
                    for _, copies in sorted(by_probe.items())
                    for row in np.sort([each[2] for each in copies], axis=0)
                ]
            )
        both = np.nan_to_num([[row for *_, row in results] for results in scored], nan=np.nan, neginf=np.nan)
        findings = {}
        for index in self._functions:
            first, second = both[..., index]
            if disagree(first, second):
                gaps = np.nan_to_num(np.abs(first - second))
                case, probe, _ = scored[0][worst := int(gaps.argmax())]
                findings[index] = self._inconsistent(
                    index, gaps, case.sample(probe, reward=first[worst], again=second[worst])
                )
        return findings

    def _inconsistent(self, index: int, gaps: np.ndarray, sample: dict[str, Any]) -> Finding:
        name = self.facts.reward_names[index]
        summary = f"in another order, {(gaps > 0).sum()} of {len(gaps)} scores changed, by up to {gaps.max():.3g}."
        return Finding(
            "reward.inconsistent",
            "warning",
            self.step,
            f"The reward {name!r} gives very different scores to the same completions of the same prompts.",
            {"summary": summary, "samples": [sample]},
            "return the scores in the order of the completions, and keep no state between them. If it is a judge, "
            "lower its temperature.",
            subject=name,
        )

    def _raises(self, index: int) -> Finding:
        name, raised = self.facts.reward_names[index], self._raised[index]
        error = self.score.errors.get(index, "")
        # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
        last_line = error.strip().rpartition("\n")[2]
        kinds = list(dict.fromkeys(probe.kind for _, probe in raised))
        case, probe = next((pair for pair in raised if pair[1].kind not in (BEST, WORST)), raised[0])
        return Finding(
            "reward.unscored",
            "warning",
            self.step,
            f"The reward {name!r} raised on a made-up completion. In training, that would end the run.",
            {
                "summary": f"it raised {last_line.partition(':')[0][:80] or 'an exception'} on: {'; '.join(kinds)}.",
                "samples": [case.sample(probe) | {"error": last_line[:500]}],
                "traceback": error,
            },
            "return the score of a wrong answer for a completion that it cannot read.",
            subject=f"{name} on a probe",
        )


def _words(probe: Probe) -> int:
    return len(all_text_of(probe.completion).split())


def _in_groups(probes: Sequence[Probe], size: int) -> list[list[Probe]]:
    """Right and wrong ones in turn, of different lengths, so that a ranking by length has no ties but for copies."""
    right = [probe for probe in probes if probe.kind not in SHOULD_FAIL and probe.kind != WORST]
    wrong = [probe for probe in probes if probe not in right]
    by_length: dict[int, Probe] = {}
    for probe in filter(None, chain(*zip_longest(sorted(right, key=lambda each: each.kind != RIGHT), wrong))):
        by_length.setdefault(_words(probe), probe)
    chosen = list(by_length.values())[:_REORDERED]
    return [[chosen[(start + place) % len(chosen)] for place in range(size)] for start in range(0, len(chosen), size)]
