"""Sorts what a reader gave into runs, each with a table that has one row for each step."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor.findings import Finding
from ..monitor.records import EVALUATION_SET, evaluation_prefix
from ..monitor.snapshot import Snapshot
from .entries import (
    CALL,
    OWN_NAMES,
    TIME,
    Entry,
    Note,
    Row,
    State,
    as_count,
    evaluation_key,
    has_training_keys,
    is_training,
    logged_name,
    no_reward_column,
    trl_key,
)
from .folders import has_guard_files

if TYPE_CHECKING:
    import pandas

_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss", "total_flos")
_EPOCH_ROUNDING = 0.01  # of the epochs that transformers 4 printed


@dataclass
class Log:
    """All that was stored of one run. `Note` explains the fields that it fills.

    Attributes:
        folder: The run's folder, where its report goes.
        source: The file or folder that the rows came from. It is `None` for a server, and when there are no rows.
        name: Empty where the whole folder is this run's. Else that of its file, or of its part of a file.
        rows: One for each step, in order: an int `step`, and numbers under the names that `Trainer.log` used. They are
            no DataFrame, as the checks must tell a NaN that was logged from a key that was not.
        settings: The run's stored settings as plain values. Empty where there are none.
        written_at: When the last row was logged, or else when its file last changed, in seconds since the epoch.
        damaged: The files that are there but could not be read, relative to `folder`.
        owns_guard_files: Whether the guard's files in `folder`, if there are any, are of this run.
        findings: Those that the guard stored, in its files or in W&B. `snapshot` holds its last verdict.
        rollouts: Those of the source, where that is a table of rollouts or TRL's completions.
    """

    folder: Path
    source: Path | None = None
    name: str = ""
    rows: list[Row] = field(default_factory=list)
    max_steps: int | None = None
    reached: int = 0
    state: State = "unknown"
    error: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    written_at: float = 0.0
    remarks: list[str] = field(default_factory=list)
    tables: dict[str, list[Path]] = field(default_factory=dict)
    headline: str = ""
    damaged: list[str] = field(default_factory=list)
    owns_guard_files: bool = False
    findings: list[Finding] = field(default_factory=list)
    snapshot: Snapshot | None = None
    rollouts: "pandas.DataFrame | None" = field(default=None, compare=False)

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def has_guard_files(self) -> bool:
        return self.owns_guard_files and has_guard_files(self.folder)

    @property
    def keys(self) -> list[str]:
        return _keys_in(self.rows)

    @property
    def place(self) -> str:
        """Tells it from every other run. A run on a server has only its name."""
        return str(self.folder / self.name) if self.source or not self.name else self.name


def to_logs(entries: Iterable[Entry], blank: Log, reward_key: str | None = None) -> list[Log]:
    """A copy of `blank` for each run that has rows. Where there are several, each has a name of its own."""
    sections: dict[str, list[Entry]] = {"": []}
    section = sections[""]
    for entry in entries:
        if isinstance(entry, Note) and entry.new_run:
            section = sections.setdefault(entry.new_run, [])
        section.append(dict(entry) if isinstance(entry, dict) else entry)

    logs: list[tuple[str, Log]] = []
    for name, section in sections.items():
        rows = [entry for entry in section if isinstance(entry, dict)]
        reward_name = _choose_reward(rows, reward_key, blank) if reward_key else "reward"
        _rename_own_names(rows)
        if all(CALL in row and "step" not in row for row in rows):
            for row in rows:
                row["step"] = int(row[CALL])
        parts = [_to_log(part, blank, reward_name) for part in _split_at_restarts(_in_order(section))]
        parts = [log for log in parts if log.rows]
        logs += [(f"{name} #{number}" if len(parts) > 1 else name, log) for number, log in enumerate(parts, start=1)]
    if len(logs) == 1:
        return [logs[0][1]]
    return [replace(log, name=f"{blank.name} {name.strip()}".strip(), owns_guard_files=False) for name, log in logs]


def _keys_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _rename_own_names(rows: list[Row]) -> None:
    """Put a column such as `reward/mean` under TRL's key, if no row has that."""
    names = _keys_in(rows)
    for key, own_names in OWN_NAMES.items():
        name = next((name for name in own_names if name in names), None)
        if name and key not in names:
            for row in rows:
                if name in row:
                    row[key] = row.pop(name)


def _choose_reward(rows: list[Row], key: str, blank: Log) -> str:
    """Put the column that the user named under `reward`, and return its name in the rows."""
    names = _keys_in(rows)
    name = logged_name(key) if logged_name(key) in names else trl_key(logged_name(key))
    if name == "reward" or not (name in names or has_training_keys(names)):
        return "reward"
    if name not in names:
        raise no_reward_column(blank.source or blank.name, key, names)
    # Another reward's spread and evaluation go with it, however they are spelled.
    replaced: list[str] = []
    if any(other in names and other != name for other in OWN_NAMES["reward"]):
        replaced = ["reward", "reward_std", "eval_reward_std", *OWN_NAMES["reward_std"], *OWN_NAMES["eval_reward"]]
        replaced = [other for other in replaced if other not in (name, f"eval_{name}", f"val/{name}", f"val_{name}")]
    for row in rows:
        for other in replaced:
            row.pop(other, None)
        row |= {prefix + "reward": row[prefix + name] for prefix in ("", "eval_") if prefix + name in row}
    return name


def _clock(entries: Iterable[Entry]) -> tuple[str, list[tuple[int, float]]]:
    """The key that tells how far the run was, and the index and value of each training row that has it."""
    rows = [(index, entry) for index, entry in enumerate(entries) if isinstance(entry, dict)]
    rows = [(index, row) for index, row in rows if is_training(row)] or [(i, row) for i, row in rows if len(row) > 1]
    key = "step" if 2 * sum("step" in row for _, row in rows) >= len(rows) else "epoch"
    return key, [(index, row[key]) for index, row in rows if key in row]


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Undo the sorting of a table. A run itself goes back only now and then, and repeats steps when it does."""
    key, times = _clock(entries)
    values = [value for _, value in times]
    falls = sum(later < earlier for earlier, later in pairwise(values))
    rises = sum(later > earlier for earlier, later in pairwise(values))
    rows = [entry for entry in entries if isinstance(entry, dict)]
    if falls > rises:
        rows.reverse()
        falls = rises
    if falls > max(len(values) / 4, 2) or (falls > 1 and len(set(values)) == len(values)):
        rows.sort(key=lambda row: row.get(key, 0))
    ordered = iter(rows)
    return [next(ordered) if isinstance(entry, dict) else entry for entry in entries]


def _split_at_restarts(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield the entries of each run. A resume goes back to a checkpoint, and a new run to the start or after an end."""
    key, times = _clock(entries)
    if not times:  # Only the totals show where a run ended.
        ends = [index + 1 for index, entry in enumerate(entries) if _is_end(entry)]
        yield from (entries[start:end] for start, end in pairwise([0, *ends, len(entries)]))
        return
    indices, values = zip(*times, strict=True)
    turns = [n for n in range(1, len(values)) if values[n] < values[n - 1]]
    start = 0
    for turn, next_turn in pairwise([*turns, len(values)]):
        first, last = values[turn], values[next_turn - 1]
        interval = (last - first) / (next_turn - turn - 1) if last > first else values[0]
        between = range(indices[turn - 1] + 1, indices[turn])
        if first < 1.5 * interval or not first or any(_is_end(entries[index]) for index in between):
            own = [index for index in between if _is_of_earlier_run(entries[index], key, first)]
            end = own[-1] + 1 if own else between.start
            yield entries[start:end]
            start = end
    yield entries[start:]


def _is_end(entry: Entry) -> bool:
    return entry.state == "finished" if isinstance(entry, Note) else "train_runtime" in entry


def _is_of_earlier_run(entry: Entry, key: str, first: float) -> bool:
    """Whether an entry between two runs is of the earlier one. The later one's first row is at `first`."""
    if isinstance(entry, Note):
        return entry.state not in (None, "running") or entry.reached is not None
    return _is_end(entry) or entry.get(key, 0) > first


def _to_log(entries: list[Entry], blank: Log, reward_name: str) -> Log:
    log = replace(blank, settings=dict(blank.settings), remarks=[], tables={}, findings=[], damaged=list(blank.damaged))
    rows: list[Row] = []
    totals: Row = {}
    for row in entries:
        if isinstance(row, Note):
            _take_note(log, row)
            continue
        logged_at = row.pop(TIME, None)
        row.pop(CALL, None)
        log.max_steps = as_count(row.pop("max_steps", None)) or log.max_steps
        if "train_runtime" in row:
            log.state = "finished"
            log.error = ""
            totals = row
            # A table with a line for each step puts the totals beside the last step's own values.
            row = {key: value for key, value in row.items() if key not in _TOTALS} if "loss" in row else {}
        elif is_training(row):
            log.state = "unknown" if log.state == "unknown" else "running"
            log.error = ""
            log.written_at = logged_at or log.written_at
        if any(key not in ("step", "epoch") for key in row):
            rows.append(row)
    if not any(map(has_training_keys, rows)):
        return log

    _number_evaluation_sets(rows, reward_name)
    has_steps = _clock(rows)[0] == "step"
    if not has_steps:
        rows, remark = _with_estimated_steps(rows, totals, log.reached)
        log.remarks.append(remark)
    if _average_within_steps(rows):
        log.remarks.append(
            "Most steps have several rows, which were averaged. If these are of several runs, add a column `run`."
        )
    log.rows = _by_step(rows)
    log.max_steps = log.max_steps or _planned_steps(log)
    if log.max_steps and log.max_steps <= max(log.reached, log.last_step if has_steps else 0):
        log.state = "finished"
    elif log.max_steps and log.state == "unknown":
        log.state = "running"
    if log.finished and log.error:
        log.remarks.append(f"After its last step the script ended with {log.error}, so check that the model was saved.")
    if log.state != "crashed":
        log.error = ""
    return log


def _take_note(log: Log, note: Note) -> None:
    log.settings |= note.settings
    log.reached = note.reached or log.reached
    log.max_steps = note.max_steps or log.max_steps
    log.headline = note.headline or log.headline
    if note.state and not log.finished:  # What a script does after training is not the run's.
        log.state = note.state
    if note.state and (note.error or not log.finished):
        log.error = note.error
    if note.remark and note.remark not in log.remarks:
        log.remarks.append(note.remark)
    if note.table:
        key, path = note.table
        log.tables.setdefault(key, []).append(path)


def _number_evaluation_sets(rows: list[Row], reward_name: str) -> None:
    """Put the reward of each named evaluation set under its `evaluation_key`, in the order in which they were logged.

    For a dict of sets, TRL logs `eval_NAME_reward`. Up to 1.20 it logged `eval_reward`, beside `eval_NAME_loss`.
    """
    names = set().union(*rows)
    ending = f"_{reward_name}"
    keys = {key for key in names if key.endswith(ending) and _is_evaluation_set(key, ending, names)}
    if not keys:
        return
    numbers: dict[str | None, int] = {}
    for row in rows:
        if "eval_reward" in row:
            numbers.setdefault(evaluation_prefix(row), len(numbers) + 1)
        # A row of TensorBoard's events or of a table holds all the sets of its step.
        for prefix in [key.removesuffix(ending) for key in row if key in keys]:
            number = numbers.setdefault(prefix, len(numbers) + 1)
            row[evaluation_key(number)] = row[prefix + ending]
            if number == 1 and reward_name == "reward" and f"{prefix}_reward_std" in row:
                row["eval_reward_std"] = row[f"{prefix}_reward_std"]


def _is_evaluation_set(key: str, ending: str, names: set[str]) -> bool:
    """`eval_format_reward` may also be a metric `format_reward`, or a reward function under an early release's key."""
    prefix = key.removesuffix(ending)
    if not prefix.startswith("eval_") or "rewards/" in prefix:
        return False
    if any(name.startswith("eval_") and name.endswith("_runtime") for name in names):
        return f"{prefix}_runtime" in names
    return "eval_reward" not in names and key.removeprefix("eval_") not in names


def _planned_steps(log: Log) -> int | None:
    """From the settings: `max_steps`, or else the epochs."""
    steps = as_count(log.settings.get("max_steps"))
    if steps:
        return steps
    epochs = log.settings.get("num_train_epochs")
    last = next((row for row in reversed(log.rows) if row.get("epoch", 0) > 0), None)
    if last is None or not isinstance(epochs, int | float):
        return None
    return _whole(last["step"] / last["epoch"] * epochs + 0.5) or None


def _with_estimated_steps(rows: list[Row], totals: Row, reached: int) -> tuple[list[Row], str]:
    """Spread the rows evenly over the steps that the progress bar or the totals show. Also returns a remark on that."""
    kept: list[Row] = []
    for row in rows:
        # With no steps, only the epoch shows that a resume went back.
        while is_training(row) and "epoch" in row and kept and kept[-1].get("epoch", 0) > row["epoch"]:
            kept.pop()
        kept.append(row)
    training = [row for row in kept if is_training(row)]
    counted = training or kept

    first, last = counted[0].get("epoch", 0), counted[-1].get("epoch", 0)
    apart = (last - first) / max(len(counted) - 1, 1)
    starts_late = apart > 0 and first > apart + _EPOCH_ROUNDING
    rows_before = _whole(first / apart - 0.5) if starts_late else 0
    steps = reached or totals.get("train_runtime", 0) * totals.get("train_steps_per_second", 0)
    if totals.get("epoch", 0) >= last > 0:
        steps = steps * last / totals["epoch"]
    rounding = 0.5 if totals else 0.0  # Printed rows lag behind the bar, unless the run has ended.
    interval = _whole(steps / (rows_before + len(counted)) + rounding) or 1

    for row in kept:
        if is_training(row) or not training:
            rows_before += 1
        row["step"] = rows_before * interval
    if interval == 1:
        return kept, "The log has no step numbers, so its rows are counted as steps."
    return (
        kept,
        f"The log has no step numbers. Its length suggests a row every {interval} steps, so it is read that way.",
    )


def _whole(number: float) -> int:
    """Rounded down, and 0 for what can be no count."""
    return (as_count(math.floor(number)) or 0) if math.isfinite(number) else 0


def _average_within_steps(rows: list[Row]) -> bool:
    """If most steps have several rewards, give each step's last row their means, and return true."""
    rewarded = (row for row in rows if "reward" in row)
    steps = [list(group) for _, group in groupby(rewarded, lambda row: row.get("step"))]
    if 2 * sum(len({row["reward"] for row in group}) > 1 for group in steps) <= len(steps):
        return False
    for group in steps:
        for key in group[-1].keys() - {"step"}:
            values = [row[key] for row in group if key in row]
            group[-1][key] = sum(values) / len(values)
    return True


def _by_step(rows: Iterable[Row]) -> list[Row]:
    """One row for each step. Only a training row undoes later steps: evaluations may be logged out of order."""
    by_step: dict[float, Row] = {}
    trained_to = 0.0
    for row in rows:
        if "step" not in row and (is_training(row) or not any(key.startswith("eval_") for key in row)):
            continue
        step = row.setdefault("step", int(trained_to))
        if is_training(row):
            if step < trained_to:
                by_step = {earlier: kept for earlier, kept in by_step.items() if earlier < step}
            trained_to = step
        known = by_step.get(step)
        if known is None:
            by_step[step] = row
        elif "eval_reward" in row and "eval_reward" in known and not is_training(row):
            # This is another set under the same key, unless another rank echoes one. Two sets may tie, but each
            # has its name in `eval_NAME_loss`.
            sets = [value for key, value in known.items() if key == "eval_reward" or key.startswith(EVALUATION_SET)]
            has_new_name = any(key.endswith("_loss") for key in row.keys() - known.keys())
            if has_new_name or row["eval_reward"] not in sets:
                by_step[step] = row | known | {evaluation_key(len(sets) + 1): row["eval_reward"]}
        else:
            known.update(row)
    return [by_step[step] for step in sorted(by_step)]
