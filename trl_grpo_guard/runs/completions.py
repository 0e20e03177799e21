"""TRL's `completions/*.parquet`, as one table."""

from collections.abc import Collection
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..monitor import storage
from ..monitor.rollouts import as_text
from . import files
from .advantages import find_groups, total_reward
from .parquet import REQUIRED_COLUMNS, read_columns

if TYPE_CHECKING:
    import pandas

_COLUMNS = {"step": int, "group": int, "prompt": str, "completion": str, "reward": float, "advantage": float}


def read_completions(path: Path, logged_keys: Collection[str] = ()) -> "pandas.DataFrame":
    """Read the completions of a run's folder, of its completions folder, or of one of the files.

    The files do not say where the rewards end and the columns of `log_extra` begin, but the keys of the run's log do.

    Returns:
        A row for each completion: `step`, `group` (from 0 within a step), `prompt` and `completion` as plain text,
        `reward`, `advantage`, a `rewards/NAME` for each reward function, then any other columns. Files that could
        not be read are passed over, and `attrs["damaged"]` lists them, relative to the run's folder.
    """
    tables, damaged, folder = [], list[str](), files.run_folder(path)
    for file in [path] if path.is_file() else files.completion_files(folder):
        with storage.noting_damage(file, folder, damaged):
            tables.append(read_columns(file))
    frame = as_completions(tables, logged_keys)
    frame.attrs["damaged"] = damaged
    return frame


def as_completions(tables: list[dict[str, list[Any]]], logged_keys: Collection[str]) -> "pandas.DataFrame":
    """Joins the tables that TRL logged, each given as its columns."""
    import pandas

    parts = [pandas.DataFrame(_with_plain_text(table)) for table in tables if table["step"]]
    if not parts:
        return no_completions()
    with np.errstate(all="ignore"):
        return _arranged(pandas.concat(parts).sort_values("step", kind="stable", ignore_index=True), logged_keys)


def without_evaluations(table: "pandas.DataFrame", rows: list[dict[str, float]]) -> "pandas.DataFrame":
    """TRL writes an evaluation's completions over those of the training step at which it ran."""
    means = table.groupby("step")["reward"].mean().to_dict()
    evaluated = [
        row["step"]
        for row in rows
        if "eval_reward" in row
        and (mean := means.get(row["step"])) is not None
        and not abs(mean - row.get("reward", np.inf)) < 1e-4 * (1 + abs(mean))
    ]
    return table[~table["step"].isin(evaluated)].reset_index(drop=True) if evaluated else table


def no_completions() -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(columns=list(_COLUMNS)).astype(_COLUMNS)


def _with_plain_text(table: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return table | {name: list(map(plain_text, table[name])) for name in ("prompt", "completion")}


def plain_text(turns: Any) -> str:
    try:
        return as_text(turns or "")
    except (AttributeError, TypeError):
        return str(turns)


def _arranged(stored: "pandas.DataFrame", logged_keys: Collection[str]) -> "pandas.DataFrame":
    others = [name for name in stored if name not in REQUIRED_COLUMNS]
    functions = _reward_functions(stored, others, logged_keys)
    keys = stored[["step", "prompt"]]
    new_prompt = (keys != keys.shift()).any(axis=1)
    if "advantage" not in stored:  # Early releases of TRL sent W&B the rewards alone.
        total = stored[functions].sum(axis=1)
        stored["advantage"] = total - total.groupby(new_prompt.cumsum()).transform("mean")
    advantages = stored["advantage"].to_numpy(float)
    groups = find_groups(new_prompt.to_numpy(), advantages)
    frame = stored.rename(
        columns={name: f"extra/{name}" for name in others if name in _COLUMNS or name.startswith("rewards/")}
        | {name: f"rewards/{name}" for name in functions}
    )
    frame["group"] = groups
    frame["group"] -= frame.groupby("step")["group"].transform("min")
    frame["reward"] = total_reward(stored[functions].to_numpy(float), advantages, groups)
    first = [*_COLUMNS, *(f"rewards/{name}" for name in functions)]
    return frame[first + [name for name in frame if name not in first]]


def _reward_functions(stored: "pandas.DataFrame", names: list[str], logged_keys: Collection[str]) -> list[str]:
    numeric = [name for name in names if stored[name].dtype.kind in "fi"]
    if known := [name for name in numeric if f"rewards/{name}" in logged_keys or f"rewards/{name}/mean" in logged_keys]:
        return known
    # JSON does not tell 1.0 from 1, but Parquet does.
    numeric = [name for name in numeric if stored[name].dtype.kind == "f"] or numeric

    def may_be_a_reward(name: str) -> bool:
        """Rewards come first, and have been through a float32 tensor."""
        values = stored[name].to_numpy()
        return name in numeric and np.array_equal(values, values.astype(np.float32), equal_nan=True)

    return list(takewhile(may_be_a_reward, names)) or numeric
