"""Tries a reward on made-up completions: right ones should pass, wrong ones fail, and equal ones score the same."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.facts import RunFacts
from ..core.findings import Finding
from ..core.rollouts import Rollouts
from ..routing.groups import success_column
from .judgement import Judged, Outcome, Reading, judge
from .probes import BEST, MOST_PROBES, REPEATED, RIGHT, WORST, WRONG, Case, Probe, probes_for
from .protocols import Scorer, Trainer
from .sampling import Sampler
from .solutions import MOST_FORMS, Form, forms_to_try, guess_column, read_solution, text_of, wrong_answers

CASES, _SEARCHED = 8, 3
# The most that `examine` scores: for each pass, its rows and the completions of each.
PASSES = ((CASES, 2), (_SEARCHED, 2 * MOST_FORMS), (CASES, MOST_PROBES), (CASES, REPEATED))


def probe_verifier(trainer: Trainer, sampler: Sampler, solution_column: str | None) -> Outcome:
    setup, facts = trainer.setup, trainer.monitor.facts
    assert sampler.rollouts is not None
    success = success_column(facts.settings, facts.reward_names)
    if solution_column is None:
        judged = setup.reward_funcs if success is None else [setup.reward_funcs[success]]
        column, is_named = guess_column(sampler.rows[0][1], {name for each in judged for name in parameters_of(each)})
        reading = Reading(column, False, is_named, bool(facts.tool_names))
    else:
        reading = Reading(solution_column, True, has_tools=bool(facts.tool_names))
    cases = _cases(sampler, sampler.rollouts, reading.column, setup.has_environments)
    has_outside_state = setup.has_environments or sampler.extra_fields
    return VerifierAudit(facts, trainer.new_scorer(), setup.step, success, reading, has_outside_state).examine(cases)


def parameters_of(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters)
    return []


def _cases(sampler: Sampler, rollouts: Rollouts, column: str | None, has_environments: bool) -> list[Case]:
    """Two rows with the best rollouts, which show the format that the reward wants, among rows as they came."""
    scores, size = rollouts.score, rollouts.score.shape[1]
    best, worst = np.nan_to_num(scores, nan=-np.inf).argmax(axis=1), np.nan_to_num(scores, nan=np.inf).argmin(axis=1)
    highest, values = np.nan_to_num(np.fmax.reduce(scores, axis=1), nan=-np.inf), np.unique(scores[np.isfinite(scores)])
    ranked = np.argsort(-highest, kind="stable").tolist()
    cases: dict[int, Case] = {}
    for group in ranked if column is None else [ranked[0], 0, 1, *ranked[1:2], *range(len(ranked))]:
        if group >= len(ranked) or (index := sampler.rows[group][0]) in cases:
            continue
        row, places = sampler.rows[group][1], [best[group], worst[group]]
        good, bad = (rollouts.completions[group * size + place] for place in places)
        if column is None:  # Where the reward is pass or fail, a rollout that passed is a solution.
            solution = read_solution(text_of(good)) if len(values) == 2 and highest[group] == values[1] else None
        else:
            solution = read_solution(row.get(column))
        row = row | {"prompt": rollouts.prompts[group * size]} if has_environments else row
        cases[index] = Case(index, row, (good, bad), rollouts.rewards[group, places], solution)
    return sorted(cases.values(), key=lambda case: case.solution is None)[:CASES]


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
    """Args:
    success: The index of the reward function that decides success, or `None` for the weighted sum.
    has_outside_state: Whether rewards were also given environments, or fields from `rollout_func`.
    """

    facts: RunFacts
    score: Scorer
    step: int
    success: int | None
    reading: Reading
    has_outside_state: bool
    _raised: dict[int, list[tuple[Case, Probe]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        weighted = [index for index, weight in enumerate(self.facts.reward_weights) if weight]
        self._judged = weighted if self.success is None else [self.success]
        self._functions = sorted({*weighted, *self._judged})

    def examine(self, cases: Sequence[Case]) -> Outcome:
        outside = self._living_outside(cases) if self.has_outside_state else []
        self._functions = [index for index in self._functions if index not in outside]
        if names := [repr(self.facts.reward_names[index]) for index in outside if index in self._judged]:
            return Outcome(not_checked=f"the reward {names[0]} lives in an environment, which a probe cannot reach")
        if not self._judged:
            return Outcome(not_checked="every reward has a weight of 0")

        forms = self._find_forms(cases)
        probes = [probes_for(case, case.others_among(cases), forms) for case in cases]
        rewards = self._score(cases, probes, self._functions)
        inconsistent = self._inconsistencies(cases, probes, rewards)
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
        weights = [1.0] if self.success is not None else [self.facts.reward_weights[index] for index in self._judged]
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

    def _find_forms(self, cases: Sequence[Case]) -> list[Form]:
        """For a few rows, the format in which the reward best tells a right answer from a wrong one."""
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
                gaps = np.nan_to_num(np.abs(right - np.where(np.isnan(wrong), np.fmin(np.nanmin(right), 0), wrong)))
                best = int(np.where(gaps >= gaps.max() / 2, np.nan_to_num(right, nan=-np.inf), -np.inf).argmax())
                found.append((bool(gaps[best] > 0), right[best], forms[best]))
        self.score.errors.clear()
        found.sort(key=lambda each: each[:2], reverse=True)
        return list(dict.fromkeys(form for *_, form in found)) or [("", "")]

    def _inconsistencies(
        self, cases: Sequence[Case], probes: Sequence[list[Probe]], rewards: Sequence[np.ndarray]
    ) -> dict[int, Finding]:
        """The same completion twice in a batch, and then the batch in another order."""
        random = np.random.default_rng(0)
        order = [(int(index), random.permutation(REPEATED).tolist()) for index in random.permutation(len(cases))]
        moved = [[probes[index][place] for place in places] for index, places in order]
        again = self._score([cases[index] for index, _ in order], moved, self._functions)
        twice = [
            (case, each[place], scores[place], scores[place + 1])
            for case, each, scores in zip(cases, probes, rewards, strict=True)
            for place in range(REPEATED - 1)
            if each[place] == each[place + 1]
        ]
        reordered = [
            (cases[index], probes[index][place], rewards[index][place], second)
            for (index, places), scores in zip(order, again, strict=True)
            for place, second in zip(places, scores, strict=True)
        ]
        findings = {}
        for how, pairs in (("twice in one batch", twice), ("again in a batch of another order", reordered)):
            first, second = (np.array([pair[column] for pair in pairs]) for column in (2, 3))
            for index in self._functions:
                if index not in findings and disagree(first[:, index], second[:, index]):
                    both = np.nan_to_num([first[:, index], second[:, index]], nan=np.nan, neginf=np.nan)
                    gaps = np.nan_to_num(np.abs(both[0] - both[1]))
                    case, probe, *_ = pairs[worst := int(gaps.argmax())]
                    sample = case.sample(probe, reward=both[0, worst], again=both[1, worst])
                    findings[index] = self._inconsistent(index, how, gaps, sample)
        return findings

    def _inconsistent(self, index: int, how: str, gaps: np.ndarray, sample: dict[str, Any]) -> Finding:
        name = self.facts.reward_names[index]
        summary = f"of {len(gaps)} completions scored {how}, {(gaps > 0).sum()} changed, by up to {gaps.max():.3g}."
        return Finding(
            "reward.inconsistent",
            "warning",
            self.step,
            f"The reward {name!r} gives very different scores to equal completions of one prompt.",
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
