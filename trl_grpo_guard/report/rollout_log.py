"""The rollout log: a Parquet file for each step in `OUTPUT_DIR/guard/rollouts`, within a fixed room on disk."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..learned.sample import Sample
from ..monitor import storage
from ..monitor.findings import Finding, start_of
from ..monitor.rollouts import Rollouts, as_text

if TYPE_CHECKING:
    import pyarrow

_NEEDED_COLUMNS = {"step", "group", "prompt", "completion", "reward", "advantage"}
_MOST_STEPS_READ = 256
_BLOCK_BYTES = 4096
_SHARE_AFTER_THINNING = 0.9  # Thinning lists the folder, so it frees enough for many steps at once.
# How many steps are spared: on either side of a finding, at the run's end, and at the end of those abandoned.
_AROUND_A_FINDING = 3
_LATEST = 8
_ABANDONED_STEPS = 12
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_FILE_NAME = re.compile(r"(?:abandoned-([1-9][0-9]*)-)?step-([0-9]{7})\.parquet")


class StepKey(NamedTuple):
    """`rollback` is the number of the rollback that abandoned the step, or 0 for a step that stands."""

    rollback: int
    step: int

    @property
    def name(self) -> str:
        return (f"abandoned-{self.rollback}-" if self.rollback else "") + f"step-{self.step:07d}"

    @property
    def file_name(self) -> str:
        return f"{self.name}.parquet"


def log_folder(output_dir: Path) -> Path:
    return output_dir / storage.GUARD_DIR / storage.ROLLOUTS_DIR


def stored_steps(folder: Path) -> list[StepKey]:
    """Those that stand, in order, then those of each rollback."""
    matches = (_FILE_NAME.fullmatch(path.name) for path in folder.glob("*.parquet"))
    return sorted(StepKey(int(match[1] or 0), int(match[2])) for match in matches if match)


def encode_step(step: int, rollouts: Rollouts, reward_names: Sequence[str], groups: int) -> bytes:
    """The file's content, with the first `groups` groups."""
    import pyarrow
    import pyarrow.parquet

    at = np.nonzero(rollouts.present[:groups])
    group, place = at
    rows = (group * rollouts.present.shape[1] + place).tolist()
    unknown = np.full(len(rows), np.nan)
    lengths = rollouts.lengths[at].astype(float)
    texts = {
        "task": [rollouts.tasks[index] for index in group.tolist()],
        "route": rollouts.routes[group].tolist(),
        "kind": rollouts.kinds[group].tolist(),
        **({"stage": [rollouts.stages[index] for index in group.tolist()]} if any(rollouts.stages) else {}),
        "prompt": [as_text(rollouts.prompts[row]) for row in rows],
        "completion": [as_text(rollouts.completions[row]) for row in rows],
    }
    scores = {
        "reward": rollouts.total[at],
        **dict(zip(_reward_columns(reward_names), rollouts.rewards[at].T, strict=False)),
        "advantage": unknown if rollouts.advantages is None else rollouts.advantages[at],
    }
    columns = {
        "step": np.full(len(rows), step),
        "group": group,
        **{name: pyarrow.array(list(map(_utf8, values)), pyarrow.string()) for name, values in texts.items()},
        **{name: values.astype(float) for name, values in scores.items()},
        "length": pyarrow.array(np.nan_to_num(lengths).astype(int), mask=np.isnan(lengths)),
        "truncated": pyarrow.array(
            rollouts.truncated[at].astype(bool), mask=np.full(len(rows), not rollouts.knows_truncation)
        ),
    }
    metadata = {"format_version": str(storage.FIRST_VERSION), "groups": str(len(rollouts.present))}
    content = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(
        pyarrow.table(columns, metadata=metadata),
        content,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return content.getvalue().to_pybytes()


def read_step(output_dir: Path, key: StepKey, damaged: list[str]) -> "pyarrow.Table | None":
    """`None` for a file that is torn, or that a run which is still going has just thinned out."""
    import pyarrow.parquet

    path = log_folder(output_dir) / key.file_name
    with storage.noting_damage(path, output_dir, damaged):
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            storage.checked_version({"format_version": int(file.schema_arrow.metadata[b"format_version"])}, path)
            table = file.read(use_threads=False)
        if not (table.num_rows and set(table.column_names) >= _NEEDED_COLUMNS and groups_generated(table)):
            raise ValueError(f"{path} is not a file of the rollout log.")
        return table
    return None


def groups_generated(table: "pyarrow.Table") -> int:
    """More than the table holds, where the step was too large for the log's room."""
    return int(table.schema.metadata[b"groups"])


def _reward_columns(names: Sequence[str]) -> list[str]:
    seen: Counter[str] = Counter()
    columns = []
    for name in names:
        seen[name] += 1
        columns.append(f"rewards/{_utf8(name).decode()}" + (f" ({seen[name]})" if seen[name] > 1 else ""))
    return columns


def _utf8(text: str) -> bytes:
    # A lone surrogate has no UTF-8.
    return text.encode(errors="backslashreplace")


def refill(sample: Sample, output_dir: Path) -> None:
    """Fill an empty sample from the rollout log. Of a long run, more steps are read near its ends."""
    keys = [key for key in stored_steps(log_folder(output_dir)) if not key.rollback]
    if len(keys) > _MOST_STEPS_READ:
        places = (1 - np.cos(np.linspace(0, np.pi, _MOST_STEPS_READ))) / 2 * (len(keys) - _MOST_STEPS_READ)
        keys = [keys[index + round(place)] for index, place in enumerate(places)]
    for key in keys:
        table = read_step(output_dir, key, [])  # The page names a file that is torn.
        if table:
            sample.add_table(table.to_pydict())


class RolloutLog:
    """A step is one file, renamed into place, so a kill loses no earlier step and winding back is deleting."""

    def __init__(self, output_dir: Path, room_mb: float) -> None:
        self._output_dir = output_dir
        self._folder = log_folder(output_dir)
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
        self._used = sum(self._sizes().values())
        self._step = step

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
        self._findings = findings
        self._step = step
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


def _least_needed_first(keys: Sequence[StepKey], findings: Sequence[Finding], now: int) -> list[StepKey]:
    """All of `keys`, which are sorted. The spared ones come last, from the edges of each stretch inward."""
    steps = [key.step for key in keys if not key.rollback]
    spared = {StepKey(0, step): between for step, between in _near_findings(steps, findings).items()}
    for rollback, stretch in groupby(keys, lambda key: key.rollback):
        latest_first = list(stretch)[::-1]
        for age, key in enumerate(latest_first if rollback else latest_first[:_LATEST]):
            spared[key] = min(age, spared.get(key, age))
    spared |= {StepKey(0, step): -1 for step in steps[:1]}

    # Multiples of the golden ratio spread evenly over [0, 1), so the steps that stay have a density of 1 / age.
    places = {step: step * _GOLDEN_RATIO % 1 for step in steps}
    others = sorted(set(keys) - set(spared), key=lambda key: -places[key.step] * (now - key.step))
    return others + sorted(spared, key=lambda key: (-spared[key], key.step))
