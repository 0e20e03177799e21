"""Chooses the rows on which the verifier is probed, and sets the shadow grader beside the training reward."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ....audit.doctor.judgement import Outcome, Reading
from ....audit.doctor.probes import Case
from ....audit.doctor.shadow_grader import compare_graders
from ....audit.doctor.solutions import guess_column, read_solution, text_of
from ....audit.doctor.verifier import CASES, VerifierAudit
from ....core.facts import RunFacts
from ....core.rollouts import Rollouts
from ....routing.groups import success_column
from ..extensions import Extensions
from ..tapped import TappedTrainer
from .sampling import Sampler
from .scorer import TRLScorer


def probe_verifier(
    trainer: TappedTrainer, facts: RunFacts, sampler: Sampler, solution_column: str | None, step: int
) -> Outcome:
    assert sampler.rollouts is not None
    success = success_column(facts.settings, facts.reward_names)
    if solution_column is None:
        judged = trainer.reward_funcs if success is None else [trainer.reward_funcs[success]]
        column, is_named = guess_column(sampler.rows[0][1], {name for each in judged for name in _parameters(each)})
        reading = Reading(column, False, is_named, bool(facts.tool_names))
    else:
        reading = Reading(solution_column, True, has_tools=bool(facts.tool_names))
    has_environments = bool(trainer.environment_factories)
    cases = _cases(sampler, sampler.rollouts, reading.column, has_environments)
    audit = VerifierAudit(facts, TRLScorer(trainer), step, success, reading, has_environments or sampler.extra_fields)
    return audit.examine(cases)


def _parameters(function: Any) -> list[str]:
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


def compare_with_shadow(trainer: TappedTrainer, sampler: Sampler, extensions: Extensions, step: int) -> Outcome:
    """On the sample. A grader that cannot score training rows is compared on one batch of its own rows."""
    rollouts, graded = sampler.rollouts, sampler.graded
    assert rollouts is not None and graded is not None
    if not np.isfinite(graded).any():
        shadow = extensions.shadow_rows
        if missing := [name for name in sampler.rows[0][1] if name not in shadow[0] and _is_read(trainer, name)]:
            return Outcome(not_checked=f"the reward needs the column {missing[0]!r}, which the shadow rows lack")
        try:
            rollouts, graded = sampler.sample_and_grade(shadow[: trainer._groups_per_generation])
        except KeyError as error:  # Every rank's rows lack the same columns, so all of them get here.
            return Outcome(not_checked=f"the reward needs the column {error}, which the shadow rows lack")
    outcome = compare_graders(rollouts, graded, step)
    if sampler.grader_error and not np.isfinite(graded).any():
        return replace(outcome, not_checked=f"the shadow grader raised {sampler.grader_error}", could_not_judge=True)
    return outcome


def _is_read(trainer: TappedTrainer, column: str) -> bool:
    return any(column in _parameters(function) for function in trainer.reward_funcs)
