"""The pass rate of each stage and hint, on a few of the rows that the doctor has sampled."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from ..monitor.rollouts import finite, successes
from ..routing.stages import Curriculum
from .sampling import NumberedRow, Row, Trainer, TrainingRows

MOST_STAGE_GROUPS = 64
_ROWS_OF_A_TASK = 8
_FIRST_POSITION = 10**7  # of the random streams, which no audited row takes


class Stage(NamedTuple):
    task: str
    kind: str  # "stage" or "hint"
    number: int  # counted from 1, which is the first stage or the longest hint


def pass_rates(trainer: Trainer, dataset: TrainingRows, rows: Sequence[NumberedRow]) -> list[dict[str, Any]]:
    """Return `task`, `kind`, `number`, `rollouts` and `pass_rate` for each. With no `task_column`, `task` is ""."""
    if trainer.curriculum is None:
        return []
    chosen = _choose(trainer.curriculum, dataset, rows)
    # A stage may add a column, and the trainer expects all rows to have the same ones.
    columns = dict.fromkeys(column for _, _, row in chosen for column in row)
    outcomes: dict[Stage, list[float]] = defaultdict(list)
    for start in range(0, len(chosen), trainer.groups):
        part = chosen[start : start + trainer.groups]
        batch = [(index, columns | row) for _, index, row in part]
        scores = trainer.sample(batch, _FIRST_POSITION + start, "rewards").played.rollouts.score
        for (stage, _, _), passed in zip(part, successes(scores, trainer.facts.settings), strict=False):
            outcomes[stage] += finite(passed)
    return [
        stage._asdict() | {"rollouts": len(passed), "pass_rate": sum(passed) / len(passed)}
        for stage, passed in sorted(outcomes.items())
        if passed
    ]


def _choose(curriculum: Curriculum, dataset: TrainingRows, rows: Sequence[NumberedRow]) -> list[tuple[Stage, int, Row]]:
    """Return the easier forms of one row of each task, then of a second of each, and so on, with each row's number."""
    by_task: dict[str, list[NumberedRow]] = defaultdict(list)
    for index, row in dict(rows).items():
        by_task[dataset.task_of(row)].append((index, row))
    turns = zip_longest(*(of_a_task[:_ROWS_OF_A_TASK] for of_a_task in by_task.values()))
    chosen: list[tuple[Stage, int, Row]] = []
    for index, row in filter(None, chain(*turns)):
        rows_by_kind = {"stage": curriculum.stages(row, index)[:-1], "hint": curriculum.hints(row)}
        forms = [
            (Stage(dataset.task_of(row), kind, number), index, easier)
            for kind, easier_rows in rows_by_kind.items()
            for number, easier in enumerate(easier_rows, 1)
            if dataset.fits(easier)
        ]
        if chosen and len(chosen) + len(forms) > MOST_STAGE_GROUPS:
            break
        chosen += forms[:MOST_STAGE_GROUPS]
    return chosen
