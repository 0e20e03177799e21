"""What every reader gives: rows of numbers under TRL's keys, and notes between them, in the order of the log."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .names import logged_name, rename_to_trl

Row = dict[str, float]
# "running" is a run that is known not to have ended, or was killed. "unknown" is one whose log cannot tell.
State = Literal["finished", "interrupted", "crashed", "running", "unknown"]

RUN_COLUMNS = ("run", "run_id", "run_name", "Name", "Run")
_MAX_STEP = 2**53
_STEP_OF_TOTAL = "global_step/max_steps"  # ms-swift logs "35/500"


@dataclass(frozen=True)
class Note:
    """What a log says of its run. The latest word on each field stands.

    Attributes:
        new_run: The name of another run, which begins here.
        reached: A step that the run is known to have done.
        error: What a crashed run ended with.
        remark: A sentence on what had to be passed over or guessed.
        table: The key of a table in W&B, and its file.
        headline: That of the verdict which the guard sent to W&B.
    """

    new_run: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_steps: int | None = None
    reached: int | None = None
    state: State | None = None
    error: str = ""
    remark: str = ""
    table: tuple[str, Path] | None = None
    headline: str = ""


Entry = Row | Note


def to_row(cells: Iterable[tuple[str, Any]]) -> Row:
    """The numbers among `cells`. `step` is an int, and is left out where there is none."""
    row: Row = {}
    for key, value in cells:
        if value is None or value == "" or value is True or value is False:
            continue
        try:
            row[logged_name(key)] = float(value)
        except (TypeError, ValueError, OverflowError):
            if key == _STEP_OF_TOTAL and isinstance(value, str):
                row |= to_row(zip(("step", "max_steps"), value.split("/"), strict=False))
    row.pop("", None)
    rename_to_trl(row)
    step = as_count(row.pop("step", None))
    return row if step is None else {"step": step, **row}


def rows_by_run(records: Iterable[Mapping[str, Any]]) -> Iterator[Entry]:
    """The rows of `records`, each after the name of its run where a column gives that."""
    latest = None
    for record in records:
        name = next((str(record[key]) for key in RUN_COLUMNS if record.get(key) not in (None, "")), latest)
        if name and name != latest:
            yield Note(new_run=(latest := name))
        yield to_row(record.items())


def ended_with(error: str) -> Note:
    return Note(state="interrupted") if error == "KeyboardInterrupt" else Note(state="crashed", error=error)


def is_training(entry: Entry) -> bool:
    return isinstance(entry, dict) and ("loss" in entry or "reward" in entry)


def as_count(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and 0 <= number < _MAX_STEP else None
