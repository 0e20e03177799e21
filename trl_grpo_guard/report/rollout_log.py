"""Stores each step's rollouts within a fixed room on disk."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ..monitor import storage
from ..monitor.findings import Finding, start_of
from ..monitor.rollouts import Rollouts
from .rollout_files import StepKey, encode_step, log_folder, read_step, stored_steps

_ABANDONED_STEPS = 12
_BLOCK_BYTES = 4096
# Thinning lists the folder, so it frees enough for many steps at once.
_SHARE_AFTER_THINNING = 0.9
_AROUND_A_FINDING, _LATEST = 3, 8


class RolloutLog:
    """A step is one file, renamed into place, so a kill loses no earlier step and winding back is deleting."""

    def __init__(self, output_dir: Path, room_mb: float) -> None:
        self._output_dir, self._folder = output_dir, log_folder(output_dir)
        self._room = room_mb * 1e6
        self._used = self._step = 0
        self._findings: Sequence[Finding] = ()

    def begin(self, step: int, rollback: int | None = None) -> None:
        """Wind back to `step`. A `rollback`, counted from 1, keeps the telling ones of the dropped steps apart.

        Raises:
            NewerFormatError: A later release wrote the log, which is left as it is.
        """
        steps = [key.step for key in stored_steps(self._folder) if not key.rollback]
        if steps:
            read_step(self._output_dir, StepKey(0, steps[-1]), [])
        for left_by_a_kill in self._folder.glob(".*step-*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        dropped = [stored for stored in steps if stored > step]
        telling = {*dropped[-_ABANDONED_STEPS:], *_near_findings(steps, self._findings)}
        # Oldest first, so that after a kill in here the same call still finds the latest steps.
        for stored in dropped:
            path = self._path(StepKey(0, stored))
            if rollback and stored in telling:
                path.replace(self._path(StepKey(rollback, stored)))
            else:
                path.unlink()
        self._used, self._step = sum(self._sizes().values()), step

    def add(
        self,
        step: int,
        rollouts: Rollouts,
        reward_names: Sequence[str],
        findings: Sequence[Finding],
        spare_bytes: float = math.inf,
    ) -> None:
        """Store a step.

        Args:
            findings: All of the run's so far. Thinning spares the steps around them.
            spare_bytes: How much more of the disk the log may take.
        """
        self._findings, self._step = findings, step
        room = min(self._room, self._used + spare_bytes)
        content = _what_fits(room, step, rollouts, reward_names) if room > 0 else None
        if content is None:
            return
        size = _on_disk(len(content))
        if self._used + size > room:
            self._thin(room * _SHARE_AFTER_THINNING - size)
        storage.write_atomically(self._path(StepKey(0, step)), content, syncs=False)
        self._used += size

    def shrink_by(self, size: float) -> None:
        if self._used:
            self._thin(self._used - size)

    def _thin(self, target: float) -> None:
        sizes = self._sizes()
        self._used = sum(sizes.values())
        for key in _least_needed_first(list(sizes), self._findings, self._step):
            if self._used <= target:
                break
            self._path(key).unlink(missing_ok=True)
            self._used -= sizes[key]

    def _sizes(self) -> dict[StepKey, int]:
        return {key: _on_disk(self._path(key).stat().st_size) for key in stored_steps(self._folder)}

    def _path(self, key: StepKey) -> Path:
        return self._folder / key.file_name


def _what_fits(room: float, step: int, rollouts: Rollouts, reward_names: Sequence[str]) -> bytes | None:
    """The step's file, with as many of its groups as there is room for."""

    def encode(groups: int) -> bytes:
        return encode_step(step, rollouts, reward_names, groups)

    groups = len(rollouts.present)
    content = encode(groups) if groups else None
    if content is None or _on_disk(len(content)) <= room:
        return content
    groups = bisect_right(range(1, groups), room, key=lambda count: _on_disk(len(encode(count))))
    return encode(groups) if groups else None


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _near_findings(steps: Sequence[int], findings: Iterable[Finding]) -> dict[int, int]:
    """The stored steps on either side of each finding and of its start, with how many others lie between."""
    near: dict[int, int] = {}
    for anchor in {step for finding in findings for step in (finding.step, start_of(finding))}:
        after = bisect_left(steps, anchor)
        for index in range(max(after - _AROUND_A_FINDING, 0), min(after + _AROUND_A_FINDING + 1, len(steps))):
            between = index - after if index >= after else after - 1 - index
            near[steps[index]] = min(between, near.get(steps[index], between))
    return near


def _least_needed_first(keys: Sequence[StepKey], findings: Sequence[Finding], now: int) -> Iterator[StepKey]:
    """All of `keys`, which are sorted. The spared ones come last, from the edges of each stretch inward."""
    steps = [key.step for key in keys if not key.rollback]
    spared = {StepKey(0, step): between for step, between in _near_findings(steps, findings).items()}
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
