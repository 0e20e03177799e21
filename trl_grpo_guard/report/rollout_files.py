"""The files of the rollout log: one of Parquet for each step, in `OUTPUT_DIR/guard/rollouts`."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..learned.sample import Sample
from ..monitor import storage
from ..monitor.rollouts import Rollouts, as_text

if TYPE_CHECKING:
    import pyarrow

REWARD_PREFIX = "rewards/"
_NEEDED_COLUMNS = {"step", "group", "prompt", "completion", "reward", "advantage"}
_MOST_STEPS_READ = 256
_FILE_NAME = re.compile(r"(?:abandoned-([0-9]+)-)?step-([0-9]+)\.parquet")


class StepKey(NamedTuple):
    """`rollback` is the number of the rollback that abandoned the step, or 0 for a step that stands."""

    rollback: int
    step: int

    @property
    def file_name(self) -> str:
        return (f"abandoned-{self.rollback}-" if self.rollback else "") + f"step-{self.step:07d}.parquet"


def log_folder(output_dir: Path) -> Path:
    return output_dir / storage.GUARD_DIR / storage.ROLLOUTS_DIR


def stored_steps(folder: Path) -> list[StepKey]:
    """Those that stand, in order, then those of each rollback."""
    matches = filter(None, (_FILE_NAME.fullmatch(path.name) for path in folder.glob("*.parquet")))
    keys = ((StepKey(int(match[1] or 0), int(match[2])), match[0]) for match in matches)
    return sorted(key for key, name in keys if key.file_name == name)


def encode_step(step: int, rollouts: Rollouts, reward_names: Sequence[str], groups: int) -> bytes:
    """The file's content, with the first `groups` groups."""
    import pyarrow
    import pyarrow.parquet

    group, place = at = np.nonzero(rollouts.present[:groups])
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
    with storage.noting_damage(path := log_folder(output_dir) / key.file_name, output_dir, damaged):
        return _read_table(path)
    return None


def _read_table(path: Path) -> "pyarrow.Table":
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        storage.checked_version({"format_version": int(file.schema_arrow.metadata[b"format_version"])}, path)
        table = file.read(use_threads=False)
    if not (table.num_rows and set(table.column_names) >= _NEEDED_COLUMNS and groups_generated(table)):
        raise ValueError(f"{path} is not a file of the rollout log.")
    return table


def groups_generated(table: "pyarrow.Table") -> int:
    """More than the table holds, where the step was too large for the log's room."""
    return int(table.schema.metadata[b"groups"])


def _reward_columns(names: Sequence[str]) -> list[str]:
    seen: Counter[str] = Counter()
    columns = []
    for name in names:
        seen[name] += 1
        columns.append(REWARD_PREFIX + _utf8(name).decode() + (f" ({seen[name]})" if seen[name] > 1 else ""))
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
        if table := read_step(output_dir, key, []):  # The page names a file that is torn.
            sample.add_table(table.to_pydict())
