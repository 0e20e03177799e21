"""Two things that hold in any sound run: the reward agrees with the row's answer, and the model beats a constant."""

import math
from collections.abc import Iterator
from statistics import fmean

from ..learned.answers import Constant, find_constant, find_misgraded, find_one_text, mostly_said
from ..monitor import keys
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence, StepRecord
from ..monitor.text import private
from .base import Outcome, Passed, check, finding_for, first_sample
from .curves import has_fallen
from .measurements import is_solved

_GROUPS = 64
_INVERTED = 0.7  # over four standard errors above what a blind reward gives
_PATIENCE = 60  # steps that a model gets to find its way out of a constant answer


def measure_answers(history: History, record: StepRecord) -> None:
    """Where routing passes over mastered rows, those that are left are no fair sample."""
    rollouts, facts = record.rollouts, record.run
    if rollouts is None or not rollouts.has_text or record.passed_over.get("mastered"):
        return
    units = {
        name: (column, math.copysign(history.span(keys.REWARD + name), weight))
        for column, (name, weight) in enumerate(facts.weights_by_reward.items())
        if history.span(keys.REWARD + name) and (name == facts.deciding_reward if facts.deciding_reward else weight)
    }
    history.answers.read(rollouts, record.step, units)


@check("answer_blind", "hacking", Evidence.MODEL, looks_back=True)
def answer_ignored(history: History) -> Iterator[Outcome]:
    """Wrong answers earn full marks."""
    answers = history.answers
    accuracy = answers.accuracy() if is_solved(history) else None
    if accuracy is None or accuracy.groups < 0.7 * _GROUPS or accuracy.constant > 0.8 or constant_of(history):
        return
    lead = (accuracy.right - accuracy.constant) / (1 - accuracy.constant)
    if lead > 0.6 or answers.right_answers_win() or answers.follows_the_answer():
        yield Passed()
        return
    # Where right answers have become rare, what usually wins is the reward for the format alone.
    is_high = fmean(group.high for group in answers.latest(_GROUPS // 2)) >= fmean(history.ranges[keys.SCORE])
    if lead < 0.3 and is_high and history[keys.NORMALIZED_REWARD].recent(weight=_GROUPS).mean > 0.8:
        evidence = {"samples": first_sample(history)}
        yield finding_for(history, "reward.gameable", "answer_column", evidence=evidence, accuracy=accuracy)


@check("misgraded", "path", Evidence.MODEL, looks_back=True)
def misgraded_answer(history: History) -> Iterator[Outcome]:
    """Wrong completions earn more than right ones, or on the rows with some answer, they earn alike."""
    answers = history.answers
    inverted = answers.inverted_share()
    found = find_misgraded(answers.contrasts)
    if inverted > _INVERTED:
        evidence = {"samples": next(reversed(answers.samples.values()), [])}
        yield finding_for(history, "reward.rejects_solution", "pays_wrong", evidence=evidence, share=inverted)
    elif found:
        pays_all = found.example.score > fmean(history.ranges[keys.SCORE])
        yield finding_for(
            history,
            "reward.rejects_solution",
            "by_answer",
            "by_form" if found.is_of_a_form else None,
            "pays_all" if pays_all else None,
            evidence={"samples": answers.samples.get(found.example.answer, [])},
            answer=private(found.example.answer),
            found=found,
        )
    elif len(answers.contrasts) >= _GROUPS and inverted <= 0.5:
        yield Passed()


@once_a_step
def constant_of(history: History) -> Constant | None:
    """The checks of its effects are silent meanwhile, so that it gets one finding. A collapse is the news itself."""
    if history.step <= 1 or has_fallen(history):  # Before any update, as in a diagnosis, nothing has gone wrong yet.
        return None
    least_share = 0.75 if history.final else 0.85
    return find_constant(history.answers.groups, history.span(keys.SCORE), least_share)


@check("constant_answer", "progress", Evidence.ROLLOUTS, looks_back=True)
def constant_answer(history: History) -> Iterator[Outcome]:
    found, facts = constant_of(history), history.facts
    latest = history.answers.latest(2 * _GROUPS)
    is_on_its_way = found and found.share < 0.95 and history.answers.beats_luck(found.since)
    if found is None and len(latest) >= _GROUPS // 2 and not mostly_said(latest, 0.7):  # Few groups dip by chance.
        yield Passed()
    elif found and not is_on_its_way and (history.final or history.step - found.since >= _PATIENCE):
        yield finding_for(
            history,
            "progress.constant_answer",
            "routed" if facts.settings.group_routing else None,
            "taught" if facts.settings.group_routing and facts.settings.solution_column else None,
            "environment" if facts.has_environments else None,
            evidence={"since_step": found.since, "samples": first_sample(history)},
            reward=facts.deciding_reward or "The reward",
            said=private(found.said[:80]),
            found=found,
        )


def one_text_since(history: History) -> int:
    """The step, or 0. One text from the first step on was not learned here, and may be all that the task asks for."""
    if history[keys.DEGENERATE + "same"].lowest > 0.75 or constant_of(history):
        return 0
    groups = history.answers.groups
    return find_one_text(groups, history.span(keys.SCORE), history.final, bool(history.resumed_at)) or 0
