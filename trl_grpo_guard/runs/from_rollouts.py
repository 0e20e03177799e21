"""Reads stored rollouts into one table: the guard's log, TRL's completions, or a table with a row for each.

The table has `step`, `group` (from 0 within a step), `prompt` and `completion` as plain text, `reward`, `advantage`,
a `rewards/NAME` for each reward function, then any other columns. `attrs["damaged"]` lists what could not be read.

Shapes: R rows, F reward functions.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..monitor import storage
from ..monitor.rollouts import as_text
from ..report.rollout_log import log_folder, read_step, stored_steps
from . import folders, from_tables, from_wandb
from .entries import Row, as_count, no_reward_column
from .log import Log

if TYPE_CHECKING:
    import pandas

MAX_TABLE_BYTES = 2**30
COLUMNS = {"step": int, "group": int, "prompt": str, "completion": str, "reward": float, "advantage": float}
_TRL_COLUMNS = ("step", "prompt", "completion", "advantage")
# The others are the names in verl's and OpenRLHF's dumps, and in common use.
_ALIASES = {
    "step": ("step", "global_step", "iteration"),
    "prompt": ("prompt", "input", "question"),
    "completion": ("completion", "output", "response"),
    "reward": ("reward", "score"),
    "group": ("group",),
    "run": ("run", "run_id", "run_name"),
}
_HEAD_BYTES = 2**20
_ROUNDING = 1e-3
_NO_MISFIT = 1e-6
_GROUPS_FOR_PROOF = 4


def no_rollouts() -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)


def read_rollout_log(folder: Path) -> "pandas.DataFrame":
    """The guard's own log, without the steps that a rollback abandoned."""
    import pyarrow

    damaged: list[str] = []
    read = (read_step(folder, key, damaged) for key in stored_steps(log_folder(folder)) if not key.rollback)
    tables = [table for table in read if table is not None]
    # A resumed run may have other reward functions.
    frame = pyarrow.concat_tables(tables, promote_options="default").to_pandas() if tables else no_rollouts()
    frame.attrs["damaged"] = damaged
    return frame


def completions_of(log: Log) -> "pandas.DataFrame | None":
    """The training rollouts that were stored by other means than the guard's log, if any were."""
    if log.rollouts is not None:
        return log.rollouts
    if not log.name and folders.completion_files(log.folder):
        return _of_training(read_completions(log.folder, log.keys), log)
    if from_wandb.COMPLETIONS in log.tables:
        return _of_training(_joined(*from_wandb.read_completion_tables(log), log.keys), log)
    return None


def with_completions(log: Log, path: Path) -> Log:
    """The log, with TRL's completions at `path` for its rollouts. If it has no rows, it gets their means."""
    rollouts = _of_training(read_completions(path, log.keys), log)
    return replace(log, rollouts=rollouts, rows=log.rows or _means(rollouts))


def _of_training(table: "pandas.DataFrame", log: Log) -> "pandas.DataFrame":
    """TRL writes an evaluation's completions over those of the training step at which it ran."""
    means = table.groupby("step")["reward"].mean().to_dict()
    overwritten = []
    for row in log.rows:
        mean = means.get(row["step"]) if "eval_reward" in row else None
        if mean is not None and not abs(mean - row.get("reward", np.inf)) < 1e-4 * (1 + abs(mean)):
            overwritten.append(row["step"])
    return table[~table["step"].isin(overwritten)].reset_index(drop=True) if overwritten else table


def read_completions(path: Path, logged_keys: Collection[str] = ()) -> "pandas.DataFrame":
    """Read TRL's completions from a run's folder, from its completions folder, or from one of the files.

    The files do not say where the rewards end and the columns of `log_extra` begin, but the keys of the run's log do.
    """
    folder = folders.run_folder(path)
    tables = []
    damaged: list[str] = []
    for file in [path] if path.is_file() else folders.completion_files(folder):
        with storage.noting_damage(file, folder, damaged):
            tables.append(read_completions_file(file))
    return _joined(tables, damaged, logged_keys)


def read_completions_file(path: Path) -> dict[str, list[Any]]:
    columns = _read_parquet(path, folders.MAX_FILE_BYTES, set(_TRL_COLUMNS).issubset)
    if columns:
        columns["advantage"] = [from_tables.as_number(value) for value in columns["advantage"]]
        columns["step"] = [as_count(step) for step in columns["step"]]
        if None not in columns["step"] + columns["advantage"]:
            return columns
    raise ValueError(
        f"{path} is not one of TRL's completions files: readable Parquet with the columns {', '.join(_TRL_COLUMNS)}."
    )


def _read_parquet(path: Path, limit: int, suits: Callable[[list[str]], bool]) -> dict[str, list[Any]] | None:
    """Its columns, or `None` where it cannot be read or their names do not suit."""
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException, OSError, json.JSONDecodeError, UnicodeError, OverflowError, RecursionError):
        folders.check_size(path, path.stat().st_size, limit)
        with pyarrow.parquet.ParquetFile(path) as file:
            if suits(file.schema_arrow.names):
                unpacked = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
                folders.check_size(path, unpacked, limit)
                table = file.read()
                columns = table.to_pydict()
                for field in table.schema:
                    if "arrow.json" in str(field.type):
                        columns[field.name] = [_decoded(value, field.type) for value in columns[field.name]]
                return columns
    return None


def _decoded(value: Any, kind: Any) -> Any:
    """Where the values of a column or a field differ in type, TRL stores each as JSON text."""
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return json.loads(value) if value is not None and getattr(kind, "extension_name", "") == "arrow.json" else value


def _as_text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    try:
        text = as_text(cell)
    except (AttributeError, TypeError):  # It is no chat.
        text = str(cell)
    return text.encode(errors="backslashreplace").decode()  # pandas keeps UTF-8, which a lone surrogate lacks.


def _joined(tables: list[dict[str, list[Any]]], damaged: list[str], logged_keys: Collection[str]) -> "pandas.DataFrame":
    """Join the tables that TRL logged, each given as its columns."""
    import pandas

    parts = [
        pandas.DataFrame(table | {name: list(map(_as_text, table[name])) for name in ("prompt", "completion")})
        for table in tables
        if table["step"]
    ]
    if parts:
        stored = pandas.concat(parts).sort_values("step", kind="stable", ignore_index=True)
        with np.errstate(all="ignore"):
            frame = _with_groups_and_reward(stored, logged_keys)
    else:
        frame = no_rollouts()
    frame.attrs["damaged"] = damaged
    return frame


def _with_groups_and_reward(stored: "pandas.DataFrame", logged_keys: Collection[str]) -> "pandas.DataFrame":
    """TRL stores neither the groups nor the reward weights, but the advantages imply both."""
    others = [name for name in stored if name not in _TRL_COLUMNS]
    functions = _reward_functions(stored, others, logged_keys)
    keys = stored[["step", "prompt"]]
    new_prompt = (keys != keys.shift()).any(axis=1)
    if "advantage" not in stored:  # Early releases of TRL sent W&B the rewards alone.
        total = stored[functions].sum(axis=1)
        stored["advantage"] = total - total.groupby(new_prompt.cumsum()).transform("mean")
    advantages = stored["advantage"].to_numpy(float)
    groups = _find_groups(new_prompt.to_numpy(), advantages)
    rewards = stored[functions].to_numpy(float)
    scored = ~np.isnan(rewards).all(1)  # As in TRL, the sum is NaN only where no function gave a score.
    rewards = np.where(np.isnan(rewards), 0.0, rewards)
    weights = _implied_weights(rewards[scored], advantages[scored], groups[scored])

    frame = stored.rename(
        columns={name: f"extra/{name}" for name in others if name in COLUMNS or name.startswith("rewards/")}
        | {name: f"rewards/{name}" for name in functions}
    )
    frame["group"] = groups
    frame["group"] -= frame.groupby("step")["group"].transform("min")
    frame["reward"] = np.where(scored, (rewards * weights).sum(1), np.nan)
    first = [*COLUMNS, *(f"rewards/{name}" for name in functions)]
    return frame[first + [name for name in frame if name not in first]]


def _reward_functions(stored: "pandas.DataFrame", names: list[str], logged_keys: Collection[str]) -> list[str]:
    numeric = [name for name in names if stored[name].dtype.kind in "fi"]
    logged = [name for name in numeric if f"rewards/{name}" in logged_keys or f"rewards/{name}/mean" in logged_keys]
    if logged:
        return logged
    # JSON does not tell 1.0 from 1, but Parquet does.
    numeric = [name for name in numeric if stored[name].dtype.kind == "f"] or numeric

    def may_be_a_reward(name: str) -> bool:
        """Rewards come first, and have been through a float32 tensor."""
        values = stored[name].to_numpy()
        return name in numeric and np.array_equal(values, values.astype(np.float32), equal_nan=True)

    return list(takewhile(may_be_a_reward, names)) or numeric


def _find_groups(new_prompt: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    """Number each row's group, given the rows (R,) at which the step or the prompt changes.

    Neighbouring groups may share a prompt. They are told apart by their advantages, which sum to 0 in each.
    """
    stretches = np.split(advantages, np.flatnonzero(new_prompt)[1:])
    size = _group_size(stretches)
    sizes = []
    for stretch in stretches:
        sizes += [size] * (len(stretch) // size) if _splits(stretch, size) else [len(stretch)]
    return np.repeat(np.arange(len(sizes)), sizes)


def _group_size(stretches: list[np.ndarray]) -> int:
    lengths = Counter(map(len, stretches))
    usual = max(lengths, key=lambda length: length * lengths[length])
    telling = [stretch for stretch in stretches if len(stretch) == usual and stretch.any()]
    for size in (size for size in range(2, usual) if usual % size == 0):
        # The halves of one or two groups may sum to 0 by chance.
        is_plausible = size in lengths or len(telling) * usual // size >= _GROUPS_FOR_PROOF
        if is_plausible and all(_splits(stretch, size) for stretch in telling):
            return size
    return usual


def _splits(advantages: np.ndarray, size: int) -> bool:
    if len(advantages) % size:
        return False
    groups = advantages.reshape(-1, size)
    return bool((np.abs(groups.sum(1)) <= _ROUNDING * np.abs(groups).sum(1)).all())


def _implied_weights(rewards: np.ndarray, advantages: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The weights (F,) that make each group's centred reward a multiple of its advantages, or else ones.

    Advantages are scaled, so only the ratios can be known: the largest weight is taken to be 1.
    """

    def group_sum(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups]

    weights = np.ones(rewards.shape[1])
    if len(weights) < 2 or not len(rewards):
        return weights
    # An evaluation can overwrite the first rows of a group, and the rest then no longer sum to 0.
    is_whole = np.abs(group_sum(advantages)) < _ROUNDING * group_sum(np.abs(advantages))
    centred = rewards - np.column_stack([group_sum(column) for column in rewards.T]) / np.bincount(groups)[groups, None]
    slopes = np.column_stack([group_sum(column * advantages) / group_sum(advantages**2) for column in centred.T])
    misfit = centred - slopes * advantages[:, None]
    usable = is_whole & np.isfinite(group_sum((centred**2 + misfit**2).sum(1)))
    spread = np.linalg.norm(centred[usable], axis=0)
    varies = spread > _NO_MISFIT
    scaled = misfit[usable][:, varies] / spread[varies]
    errors, directions = np.linalg.eigh(scaled.T @ scaled)
    if (errors < _NO_MISFIT).sum() == 1:
        found = directions[:, 0] / spread[varies]
        found *= np.sign(advantages[usable] @ centred[usable][:, varies] @ found) or 1
        weights[varies] = np.round(found / np.abs(found).max(), 5)
    return weights


def read_rollout_table(blank: Log, reward_key: str | None) -> list[Log]:
    """A copy of `blank` for each run in its source, with the rollouts and their means. Empty for any other file."""
    path = blank.source
    assert path is not None
    stored, torn = _read_table(path)
    if stored is None:
        return []
    if torn and not len(stored):
        raise ValueError(f"{path} begins as a list of rollouts, but is not valid JSON.")
    names = _columns_by_role(stored.columns)
    if reward_key:
        names["reward"] = reward_key
    if names.get("reward") not in stored:
        raise no_reward_column(path, reward_key or "reward", list(map(str, stored.columns)))
    if not len(stored):
        raise ValueError(f"{path} has the columns of a table of rollouts, but no rows.")
    remarks = [f"Lines that are not valid JSON were passed over: {torn}."] if torn else []
    runs = list(stored.groupby(stored[names["run"]].map(str), sort=False)) if "run" in names else [("", stored)]
    logs = []
    for run, part in runs:
        rollouts = _with_known_columns(part, names, path)
        name = f"{blank.name} {run}" if len(runs) > 1 else blank.name
        logs.append(replace(blank, name=name, rollouts=rollouts, rows=_means(rollouts), remarks=remarks))
    return logs


def _columns_by_role(columns: Iterable[Any]) -> dict[str, str]:
    """The column for each key of `_ALIASES`. Empty where these are not the columns of rollouts."""
    plain = {str(column).strip().lower().replace(" ", "_"): column for column in columns}
    names = {name: plain[alias] for name, aliases in _ALIASES.items() for alias in aliases[::-1] if alias in plain}
    return names if {"step", "completion"} <= names.keys() and names.keys() & {"prompt", "reward"} else {}


def _read_table(path: Path) -> "tuple[pandas.DataFrame | None, int]":
    """The cells of a table of rollouts, and the number of its lines that were torn. Only its start is read to tell."""
    if folders.is_parquet(path):
        import pandas

        # TRL's own files, which have advantages, have a reader that knows more of them.
        columns = _read_parquet(
            path, MAX_TABLE_BYTES, lambda names: "advantage" not in names and bool(_columns_by_role(names))
        )
        return None if columns is None else pandas.DataFrame(columns, dtype=object), 0
    with folders.opened(path, MAX_TABLE_BYTES) as file:
        head = file.read(_HEAD_BYTES)
        encoding = json.detect_encoding(head)
        start = head.decode(encoding, errors="replace")
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="replace")
        record = _first_record(start)
        if record is not None:
            return _read_records(text, start.lstrip().startswith("[")) if _columns_by_role(record) else (None, 0)
        skipped, separator = from_tables.find_header(start) or (0, ",")
        heading = start.split("\n", skipped + 1)[skipped].partition("\r")[0]
        if not _columns_by_role(cell.strip(' "') for cell in heading.split(separator)):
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

    if is_list:
        content = text.read()
        records = storage.load_json(content)
        if isinstance(records, list):
            whole = [record for record in records if isinstance(record, dict)]
            return pandas.DataFrame(whole, dtype=object), len(records) - len(whole)
        text = io.StringIO(content)  # It may have been cut short, with a record on each line.
    whole, torn = from_tables.records_in(line for line in text if line.strip("[] \n"))
    return pandas.DataFrame(whole, dtype=object), torn


def _read_csv(text: IO[str], skipped: int, separator: str, path: Path) -> "pandas.DataFrame":
    import pandas

    for _ in range(skipped):
        text.readline()
    table = from_tables.read_cells(text, separator, path)
    texts = [column for role, column in _columns_by_role(table.columns).items() if role in ("prompt", "completion")]
    numbers = from_tables.with_plain_numbers(table.drop(columns=texts), separator)
    return pandas.concat([numbers, table[texts]], axis=1).set_axis(table.index - 1)


def _with_known_columns(stored: "pandas.DataFrame", names: dict[str, str], path: Path) -> "pandas.DataFrame":
    """Without a column `group`, the rollouts of one prompt at one step are one group."""
    import pandas

    def read(column: str, convert: Callable[[Any], float | None], what: str) -> list[Any]:
        values = [convert(cell) for cell in stored[column].tolist()]
        if None in values:
            row = stored.index[values.index(None)]
            raise ValueError(
                f"{path} has {stored[column][row]!r:.60} under {column!r} in row {row + 1} of its rollouts, which is "
                f"not {what}. Mend the cell, or delete the row."
            )
        return values

    def scores(column: str) -> np.ndarray:
        values = np.array(read(column, from_tables.as_number, "a plain number"))
        return np.where(np.isfinite(values), values, np.nan)

    table = pandas.DataFrame({"step": read(names["step"], as_count, "a step's number"), "group": 0})
    for name in ("prompt", "completion"):
        table[name] = [_as_text(cell) for cell in stored[names[name]]] if name in names else ""
    table["reward"] = scores(names["reward"])
    keys = stored[names["group"]].map(str).to_numpy() if "group" in names else table["prompt"]
    groups = table.groupby([table["step"], keys], sort=False).ngroup()
    table["group"] = groups.groupby(table["step"]).rank(method="dense").astype(int) - 1
    table["advantage"] = table["reward"] - table["reward"].groupby(groups).transform("mean")
    for column in stored:
        if str(column).startswith("rewards/"):
            table[column] = scores(column)
    table = table.sort_values(["step", "group"], kind="stable", ignore_index=True)
    table.attrs["damaged"] = []
    return table


def _means(rollouts: "pandas.DataFrame") -> list[Row]:
    numbers = rollouts.filter(regex=r"^(step|group|reward)$|^rewards/").replace([np.inf, -np.inf], np.nan)
    by_step = numbers.drop(columns="group").groupby("step")
    means = by_step.mean()
    within_groups = numbers.groupby(["step", "group"])["reward"].std().groupby("step").mean()
    means["reward_std"] = within_groups.fillna(by_step["reward"].std())
    return [
        {key: value for key, value in row.items() if value == value} for row in means.reset_index().to_dict("records")
    ]
