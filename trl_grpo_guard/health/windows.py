"""Shares over the latest steps, in plain lists that a check can store."""

from operator import itemgetter

from ..core.records import StepRecord

Window = list[list[float]]  # for each record: the step before it, its step, its groups, and its value
_groups_of = itemgetter(2)


def remember(window: Window, record: StepRecord, value: float, steps: int, groups: int) -> bool:
    """Add a value, keep the fewest records that cover so many steps and groups, and say whether they do."""
    window.append([window[-1][1] if window else record.step - record.logged.steps, record.step, record.groups, value])
    held = groups_in(window)
    while len(window) > 1 and record.step - window[1][0] >= steps and held - window[0][2] >= groups:
        held -= window.pop(0)[2]
    return record.step - window[0][0] >= steps and held >= groups


def groups_in(window: Window) -> float:
    return sum(map(_groups_of, window))


def mean_in(window: Window) -> float:
    total = groups = 0.0
    for _, _, count, value in window:
        total, groups = total + count * value, groups + count
    return total / groups


def first_step_in(window: Window) -> int:
    return int(window[0][0]) + 1
