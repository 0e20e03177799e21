"""CSV files, as W&B exports them from a run's history or from a panel."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from .rows import Parsed, logged_name, names_training, to_row

_RUN_COLUMNS = ("Name", "run", "run_id", "run_name")
_RUNS_NAMED = 10
_LONGEST_HEADER = 2**20


def is_table(text: str) -> bool:
    header = text[:_LONGEST_HEADER].partition("\n")[0]
    names = (logged_name(cell.strip('" \r').rpartition(" - ")[2]) for cell in header.split(","))
    return "," in header and "{" not in header and any(names_training([name]) and " " not in name for name in names)


def parse_table(text: str, path: Path) -> Parsed:
    header, *lines = _lines(text) or [[]]
    if len(header) > 1 and all(" - " in column for column in header[1:]):
        columns = [column.rpartition(" - ") for column in header[1:]]
        refuse_several_runs(path, (run for run, _, _ in columns))
        # A panel's "Step" counts calls of `wandb.log`, of which TRL's profiling makes many in one step.
        axis = header[0] if logged_name(header[0]) in ("global_step", "step", "epoch") else ""
        names = [axis, *("" if key.endswith(("__MIN", "__MAX")) else key for _, _, key in columns)]
    else:
        names = ["step" if column == "Step" else column.strip() for column in header]
    # A line with too few cells was cut short, perhaps in the middle of a number.
    lines = [line for line in lines if len(line) >= len(names)]
    for index in (names.index(name) for name in _RUN_COLUMNS if name in names):
        refuse_several_runs(path, (line[index] for line in lines if line[index]))
    used = [(index, name) for index, name in enumerate(names) if logged_name(name)]
    return Parsed([to_row([(name, line[index]) for index, name in used if line[index]]) for line in lines])


def refuse_several_runs(path: Path, names: Iterable[str]) -> None:
    runs = list(dict.fromkeys(names))
    if len(runs) > 1:
        listed = ", ".join(runs[:_RUNS_NAMED]) + (", ..." if len(runs) > _RUNS_NAMED else "")
        raise ValueError(f"{path} holds the logs of {len(runs)} runs ({listed}), and only one can be read at a time.")


def _lines(text: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""))
    lines: list[list[str]] = []
    while True:
        try:
            lines.extend(reader)
            return lines
        except csv.Error:
            # One cell is past the module's limit, which is global. The reader goes on at the next line.
            continue
