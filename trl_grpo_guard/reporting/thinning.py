"""Which steps the rollout log gives up first."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ..core.findings import Finding
from .rollout_files import StepKey
from .runs import start_of

_AROUND_A_FINDING, _LATEST = 3, 8


def near_findings(steps: Sequence[int], findings: Iterable[Finding]) -> dict[int, int]:
    """The stored steps on either side of each finding and of its start, with how many others lie between."""
    near: dict[int, int] = {}
    for anchor in {step for finding in findings for step in (finding.step, start_of(finding))}:
        after = bisect_left(steps, anchor)
        for index in range(max(after - _AROUND_A_FINDING, 0), min(after + _AROUND_A_FINDING + 1, len(steps))):
            between = index - after if index >= after else after - 1 - index
            near[steps[index]] = min(between, near.get(steps[index], between))
    return near


def least_needed_first(keys: Sequence[StepKey], findings: Sequence[Finding], now: int) -> Iterator[StepKey]:
    """All of `keys`, which are sorted. The spared ones come last, from the edges of each stretch inward."""
    steps = [key.step for key in keys if not key.rollback]
    spared = {StepKey(0, step): between for step, between in near_findings(steps, findings).items()}
    for rollback, stretch in groupby(keys, lambda key: key.rollback):
        latest_first = list(stretch)[::-1]
        for age, key in enumerate(latest_first if rollback else latest_first[:_LATEST]):
            spared[key] = min(age, spared.get(key, age))
    spared |= {StepKey(0, step): -1 for step in steps[:1]}

    while crowded := _most_crowded(steps, spared, now):
        yield from (StepKey(0, step) for step in crowded)
        steps = sorted(set(steps).difference(crowded))
    yield from sorted(spared, key=lambda key: (-spared[key], key.step))


def _most_crowded(steps: list[int], spared: dict[StepKey, int], now: int) -> list[int]:
    """Some of those whose loss leaves the smallest gap for their age, no two of them neighbours."""
    free = [index for index, step in enumerate(steps) if StepKey(0, step) not in spared]
    free.sort(key=lambda index: (steps[index + 1] - steps[index - 1]) / max(now - steps[index], 1))
    chosen: dict[int, int] = {}
    for index in free[: len(free) // 8 + 1]:
        if index - 1 not in chosen and index + 1 not in chosen:
            chosen[index] = steps[index]
    return list(chosen.values())
