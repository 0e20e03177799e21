"""The pass rate of each stage and hint, on a few of the rows that the doctor has sampled."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..monitor.rollouts import successes
from ..routing.stages import Curriculum
from .sampling import NumberedRow, Row, Sample, Trainer, TrainingRows

MOST_STAGE_GROUPS = 64
_ROWS_OF_A_TASK = 8
_FIRST_POSITION = 10**7  # of the random streams, which no audited row takes


class EasierRow(NamedTuple):
    task: str
    kind: str  # "stage" or "hint"
    number: int  # counted from 1, which is the first stage or the longest hint
    position: int  # of the row in the dataset
    row: Row


def pass_rates(trainer: Trainer, dataset: TrainingRows, sample: Sample) -> list[dict[str, Any]]:
    """Return `task`, `kind`, `number`, `rollouts` and `pass_rate` for each. With no `task_column`, `task` is ""."""
    if trainer.curriculum is None:
        return []
    chosen: list[EasierRow] = []
    for task, index, row in _rows_by_turns(dataset, sample):
        forms = [form for form in _easier_forms(trainer.curriculum, task, index, row) if dataset.fits(form.row)]
        if chosen and len(chosen) + len(forms) > MOST_STAGE_GROUPS:
            break
        chosen += forms[:MOST_STAGE_GROUPS]

    passed, scored = Counter[tuple[str, str, int]](), Counter[tuple[str, str, int]]()
    # A stage may add a column, and the trainer expects all rows to have the same ones.
    columns = dict.fromkeys(column for form in chosen for column in form.row)
    for start in range(0, len(chosen), trainer.groups):
        forms = chosen[start : start + trainer.groups]
        rollouts = sample.aside([(form.position, columns | form.row) for form in forms], _FIRST_POSITION + start)
        for form, outcomes in zip(forms, successes(rollouts.score, trainer.watch.facts.settings), strict=False):
            passed[form.task, form.kind, form.number] += int(np.nansum(outcomes))
            scored[form.task, form.kind, form.number] += int(np.isfinite(outcomes).sum())
    return [
        dict(zip(("task", "kind", "number"), key, strict=True)) | {"rollouts": count, "pass_rate": passed[key] / count}
        for key, count in sorted(scored.items())
        if count
    ]


def _rows_by_turns(dataset: TrainingRows, sample: Sample) -> Iterator[tuple[str, int, Row]]:
    """Yield one sampled row of each task, then a second of each, and so on."""
    by_task: dict[str, list[NumberedRow]] = defaultdict(list)
    for index, row in dict(sample.rows).items():
        by_task[dataset.task_of(row)].append((index, row))
    for turn in zip_longest(*(rows[:_ROWS_OF_A_TASK] for rows in by_task.values())):
        for task, numbered in zip(by_task, turn, strict=True):
            if numbered is not None:
                index, row = numbered
                yield task, index, row


def _easier_forms(curriculum: Curriculum, task: str, index: int, row: Row) -> list[EasierRow]:
    rows_by_kind = {"stage": curriculum.stages(row, index)[:-1], "hint": curriculum.hints(row)}
    return [
        EasierRow(task, kind, number, index, easier)
        for kind, rows in rows_by_kind.items()
        for number, easier in enumerate(rows, 1)
    ]
