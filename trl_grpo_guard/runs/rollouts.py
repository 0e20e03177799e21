"""The guard's log of rollouts as one table, and either kind of stored rollouts step by step for the page."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..report.rollout_files import StepKey, groups_generated, log_folder, read_step, stored_steps
from ..report.runs import StepReaders, StoredStep
from .completions import no_completions

if TYPE_CHECKING:
    import pandas


def has_rollout_log(folder: Path) -> bool:
    return bool(stored_steps(log_folder(folder)))


def read_rollout_log(folder: Path) -> "pandas.DataFrame":
    """The steps that stand. `attrs["damaged"]` lists the files that were passed over, relative to `folder`."""
    import pyarrow

    damaged: list[str] = []
    read = (read_step(folder, key, damaged) for key in stored_steps(log_folder(folder)) if not key.rollback)
    tables = [table for table in read if table is not None]
    # A resumed run may have other reward functions.
    frame = pyarrow.concat_tables(tables, promote_options="default").to_pandas() if tables else no_completions()
    frame.attrs["damaged"] = damaged
    return frame


def steps_of_log(folder: Path, damaged: list[str]) -> StepReaders:
    """A reader that finds its file torn adds it to `damaged`."""

    def read(key: StepKey) -> StoredStep | None:
        table = read_step(folder, key, damaged)
        return None if table is None else StoredStep(table.to_pylist(), groups_generated(table))

    return {key: partial(read, key) for key in stored_steps(log_folder(folder))}


def steps_of_completions(completions: "pandas.DataFrame") -> StepReaders:
    # A column of `log_extra` may have any name, and must not pass for a length or a route.
    known = completions.filter(regex=r"^(step|group|prompt|completion|reward|advantage)$|^rewards/")

    def read(step: int) -> StoredStep:
        rows = known[known["step"] == step]
        return StoredStep(rows.to_dict("records"), rows["group"].nunique())

    return {StepKey(0, step): partial(read, step) for step in known["step"].unique().tolist()}
