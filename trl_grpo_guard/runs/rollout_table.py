"""A table with a row for each rollout, as JSON, JSONL, CSV or Parquet: `step`, `prompt`, `completion` and `reward`."""

import io
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..monitor.storage import load_json
from . import files, tables
from .completions import plain_text
from .json_rows import records_in
from .names import likely_rewards
from .parquet import read_parquet
from .rows import RUN_COLUMNS, as_count
from .stored_log import StoredLog

if TYPE_CHECKING:
    import pandas

MAX_TABLE_BYTES = 2**30
# The others are the names in verl's and OpenRLHF's dumps, and in common use.
_NAMES = {
    "step": ("step", "global_step", "iteration"),
    "prompt": ("prompt", "input", "question"),
    "completion": ("completion", "output", "response"),
    "reward": ("reward", "score"),
    "group": ("group",),
    "run": tuple(name for name in RUN_COLUMNS if name.startswith("run")),
}
_HEAD_BYTES = 2**20


def read_rollout_table(blank: StoredLog, reward_key: str | None) -> list[StoredLog]:
    """A copy of `blank` for each run in its source, with the rollouts and their means. Empty for any other file."""
    path = blank.source
    assert path is not None
    stored, torn = (_read_parquet(path), 0) if files.is_parquet(path) else _read_text(path)
    if stored is None:
        return []
    if torn and not len(stored):
        raise ValueError(f"{path} begins as a list of rollouts, but is not valid JSON.")
    names = _names_in(stored.columns) | ({"reward": reward_key} if reward_key else {})
    if names.get("reward") not in stored:
        listed = ", ".join(likely_rewards(map(str, stored.columns)) or map(str, stored.columns))
        raise ValueError(
            f"{path} has no column {reward_key or 'reward'!r}. Name the one that holds the reward with --reward_key "
            f"(in Python, reward_key). Likely columns: {listed:.600}."
        )
    if not len(stored):
        raise ValueError(f"{path} has the columns of a table of rollouts, but no rows.")
    remarks = [f"Lines that are not valid JSON were passed over: {torn}."] * bool(torn)
    runs = list(stored.groupby(stored[names["run"]].map(str), sort=False)) if "run" in names else [("", stored)]
    logs = []
    for run, part in runs:
        rollouts, name = _arranged(part, names, path), f"{blank.name} {run}" if len(runs) > 1 else blank.name
        logs.append(replace(blank, name=name, rollouts=rollouts, rows=_means(rollouts), remarks=remarks))
    return logs


def _names_in(columns: Iterable[Any]) -> dict[str, str]:
    """The column that holds each thing. Empty where these are not the columns of rollouts."""
    plain = {str(column).strip().lower().replace(" ", "_"): column for column in columns}
    names = {name: plain[alias] for name, aliases in _NAMES.items() for alias in aliases[::-1] if alias in plain}
    return names if {"step", "completion"} <= names.keys() and names.keys() & {"prompt", "reward"} else {}


def _read_parquet(path: Path) -> "pandas.DataFrame | None":
    import pandas

    # TRL's own files have a reader that knows more of them.
    columns = read_parquet(path, MAX_TABLE_BYTES, lambda names: bool(_names_in(names)) and "advantage" not in names)
    return None if columns is None else pandas.DataFrame(columns, dtype=object)


def _read_text(path: Path) -> "tuple[pandas.DataFrame | None, int]":
    """The table, and the number of lines that were torn."""
    with files.opened(path, MAX_TABLE_BYTES) as file:
        encoding = json.detect_encoding(head := file.read(_HEAD_BYTES))
        start = head.decode(encoding, errors="replace")
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="replace")
        if (record := _first_record(start)) is not None:
            return _read_records(text, start.lstrip().startswith("[")) if _names_in(record) else (None, 0)
        skipped, separator = tables.find_header(start) or (0, ",")
        heading = start.split("\n", skipped + 1)[skipped].partition("\r")[0]
        if not _names_in(cell.strip(' "') for cell in heading.split(separator)):
            return None, 0
        return _read_csv(text, skipped, separator, path), 0


def _first_record(start: str) -> dict[str, Any] | None:
    brace = re.search(r"\A\s*\[\s*\{|^ *\{", start, re.MULTILINE)
    try:
        return json.JSONDecoder().raw_decode(start, brace.end() - 1)[0] if brace else None
    except (ValueError, RecursionError):
        return None


def _read_records(text: IO[str], is_list: bool) -> "tuple[pandas.DataFrame, int]":
    import pandas

    content = text.read() if is_list else ""
    if isinstance(records := load_json(content), list):
        whole = [record for record in records if isinstance(record, dict)]
        torn = len(records) - len(whole)
    else:
        whole, torn = records_in(line for line in (io.StringIO(content) if is_list else text) if line.strip("[] \n"))
    return pandas.DataFrame(whole, dtype=object), torn


def _read_csv(text: IO[str], skipped: int, separator: str, path: Path) -> "pandas.DataFrame":
    import pandas

    for _ in range(skipped):
        text.readline()
    table = tables.read_cells(text, separator, path)
    texts = [column for name, column in _names_in(table.columns).items() if name in ("prompt", "completion")]
    numbers = tables.with_plain_numbers(table.drop(columns=texts), separator)
    return pandas.concat([numbers, table[texts]], axis=1).set_axis(table.index - 1)


def _arranged(stored: "pandas.DataFrame", names: dict[str, str], path: Path) -> "pandas.DataFrame":
    """The columns of `read_completions`. Without a column `group`, the rollouts of one prompt at one step are one."""
    import pandas

    def read(column: str, convert: Any, what: str) -> list[Any]:
        values = [convert(cell) for cell in stored[column].tolist()]
        if None in values:
            row = stored.index[values.index(None)]
            raise ValueError(
                f"{path} has {stored[column][row]!r:.60} under {column!r} in row {row + 1} of its rollouts, which is "
                f"not {what}. Mend the cell, or delete the row."
            )
        return values

    table = pandas.DataFrame({"step": read(names["step"], as_count, "a step's number"), "group": 0})
    for name in ("prompt", "completion"):
        table[name] = [_text(cell) for cell in stored[names[name]]] if name in names else ""
    table["reward"] = read(names["reward"], _number, "a plain number")
    keys = stored[names["group"]].map(str).to_numpy() if "group" in names else table["prompt"]
    groups = table.groupby([table["step"], keys], sort=False).ngroup()
    table["group"] = groups.groupby(table["step"]).rank(method="dense").astype(int) - 1
    table["advantage"] = table["reward"] - table["reward"].groupby(groups).transform("mean")
    for column in (column for column in stored if str(column).startswith("rewards/")):
        table[column] = read(column, _number, "a plain number")
    table = table.sort_values(["step", "group"], kind="stable", ignore_index=True)
    table.attrs["damaged"] = []
    return table


def _text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    # A lone surrogate has no UTF-8, in which pandas keeps text.
    return (plain_text(cell) if isinstance(cell, list) else str(cell)).encode(errors="backslashreplace").decode()


def _number(cell: Any) -> float | None:
    """NaN for a rollout that was not scored."""
    try:
        number = np.nan if cell is None or str(cell).lower() in tables.NO_VALUE else float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if np.isfinite(number) else np.nan


def _means(rollouts: "pandas.DataFrame") -> list[dict[str, float]]:
    means = rollouts.filter(regex=r"^(step|reward)$|^rewards/").groupby("step", as_index=False).mean()
    within_groups = rollouts.groupby(["step", "group"])["reward"].std().groupby("step").mean()
    means["reward_std"] = within_groups.fillna(rollouts.groupby("step")["reward"].std()).to_numpy()
    return [{key: value for key, value in row.items() if value == value} for row in means.to_dict("records")]
