"""Stores each step's rollouts within a fixed room on disk."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

from ..core import storage
from ..core.findings import Finding
from ..core.rollouts import Rollouts
from .rollout_files import StepKey, encode_step, log_folder, read_step, stored_steps
from .thinning import least_needed_first, near_findings

_ABANDONED_STEPS = 12
_BLOCK_BYTES = 4096
# Thinning lists the folder, so it frees enough for many steps at once.
_SHARE_AFTER_THINNING = 0.9


class RolloutLog:
    """A step is one file, renamed into place, so a kill loses no earlier step and winding back is deleting."""

    def __init__(self, output_dir: Path, room_mb: float) -> None:
        self._folder = log_folder(output_dir)
        self._room = room_mb * 1e6
        self._used = 0
        self._findings: Sequence[Finding] = ()

    def begin(self, step: int, rollback: int | None = None) -> None:
        """Wind back to `step`. A `rollback`, counted from 1, keeps the telling ones of the dropped steps apart.

        Raises:
            NewerFormatError: A later release wrote the log, which is left as it is.
        """
        steps = [key.step for key in stored_steps(self._folder) if not key.rollback]
        if steps:
            _refuse_newer(self._path(StepKey(0, steps[-1])))
        for left_by_a_kill in self._folder.glob("*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        dropped = [stored for stored in steps if stored > step]
        telling = {*dropped[-_ABANDONED_STEPS:], *near_findings(steps, self._findings)}
        # Oldest first, so that after a kill in here the same call still finds the latest steps.
        for stored in dropped:
            path = self._path(StepKey(0, stored))
            if rollback and stored in telling:
                path.replace(self._path(StepKey(rollback, stored)))
            else:
                path.unlink()
        self._used = sum(self._sizes().values())

    def add(self, step: int, rollouts: Rollouts, reward_names: Sequence[str], findings: Sequence[Finding]) -> None:
        """Store a step. `findings` are all of the run's so far: thinning spares the steps around them."""
        self._findings = findings
        content = self._what_fits(step, rollouts, reward_names) if self._room else None
        if content is None:
            return
        size = _on_disk(len(content))
        if self._used + size > self._room:
            self._thin(self._room * _SHARE_AFTER_THINNING - size, step)
        storage.write_atomically(self._path(StepKey(0, step)), content, syncs=False)
        self._used += size

    def _what_fits(self, step: int, rollouts: Rollouts, reward_names: Sequence[str]) -> bytes | None:
        def encode(groups: int) -> bytes:
            return encode_step(step, rollouts, reward_names, groups)

        groups = len(rollouts.present)
        if groups and _on_disk(len(content := encode(groups))) <= self._room:
            return content
        groups = bisect_right(range(1, groups), self._room, key=lambda count: _on_disk(len(encode(count))))
        return encode(groups) if groups else None

    def _thin(self, target: float, now: int) -> None:
        sizes = self._sizes()
        self._used = sum(sizes.values())
        for key in least_needed_first(list(sizes), self._findings, now):
            if self._used <= target:
                break
            self._path(key).unlink(missing_ok=True)
            self._used -= sizes[key]

    def _sizes(self) -> dict[StepKey, int]:
        return {key: _on_disk(self._path(key).stat().st_size) for key in stored_steps(self._folder)}

    def _path(self, key: StepKey) -> Path:
        return self._folder / key.file_name


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _refuse_newer(path: Path) -> None:
    try:
        read_step(path)
    except storage.NewerFormatError:
        raise
    except ValueError:
        pass
