"""Local files as datasets."""

import dataclasses
import glob
import hashlib
import io
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import Dataset, Json

from ..monitor.storage import write_atomically
from .errors import InputError, naming
from .files.rows import CSV_SUFFIXES, JSON_SUFFIXES, Table, read_table
from .files.text import require_file

TEXT_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES)
SUFFIXES = (*TEXT_SUFFIXES, ".parquet")

_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".txt")


def names_a_file(name: str) -> bool:
    """Whether `name` is meant as a file, which need not exist. Anything else is a folder or on the Hub."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix.lower() in (*SUFFIXES, *_UNREAD_SUFFIXES) and not path.is_dir())


def load_file(name: str, expected: Collection[str], as_written: bool = False) -> tuple[Dataset, list[str]]:
    """The dataset, and the place in the file of each row where the file has lines."""
    path = Path(name).expanduser()
    with naming(path):
        require_file(path)
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"a prompt file ends in one of {', '.join(SUFFIXES)}. Export it as one of those.")
    if path.suffix.lower() == ".parquet":
        with naming(f"{path} cannot be read as Parquet", Exception):
            return Dataset.from_parquet(glob.escape(str(path.resolve()))), []
    table = read_table(path, expected, as_written)
    # Arrow has no one class for values that it cannot store.
    with naming(f"{path} has values that a dataset cannot hold", Exception):
        return _as_dataset(table), table.places


def _as_dataset(table: Table) -> Dataset:
    """A column that Arrow would change is stored whole as JSON. In parts, the text "12" would become a number."""
    uneven = {name: _as_json(name, table) for name, values in table.columns.items() if not _fits_arrow(values)}
    dataset = Dataset.from_dict(table.columns | uneven)
    for name in uneven:
        dataset = dataset.cast_column(name, Json())
    return dataset


def _fits_arrow(values: list[Any]) -> bool:
    if not any(isinstance(value, list | dict) for value in values):
        return True
    try:
        stored = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return False
    return "struct<>" not in str(stored.type) and _is_same(values, stored.to_pylist())  # Parquet has no empty struct.


def _as_json(name: str, table: Table) -> list[str | None]:
    texts = [None if value is None else json.dumps(value) for value in table.columns[name]]
    for place, value, text in zip(table.places, table.columns[name], texts, strict=True):
        with naming(f"{place}, {name!r}", ValueError):
            if not _is_same(value, Json().decode_example(text)):
                raise InputError("it would come back changed. Put its long numbers in quotes.")
    return texts


def _is_same(given: Any, stored: Any) -> bool:
    if isinstance(given, dict) and isinstance(stored, dict):
        return given.keys() == stored.keys() and all(_is_same(item, stored[key]) for key, item in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_is_same, given, stored))
    if isinstance(given, float) and isinstance(stored, float):  # The JSON reader of `datasets` may miss the last digit.
        return math.isclose(given, stored, rel_tol=1e-14, abs_tol=1e-15) or (math.isnan(given) and math.isnan(stored))
    return given == stored and isinstance(given, bool) == isinstance(stored, bool)


def through_our_reader(entry: Any, expected: Collection[str]) -> Any:
    """A mixture's entry that TRL can load, with its local text files replaced by a cached Parquet copy."""
    if names_a_file(entry.path):
        names, as_written = [entry.path], False
    else:
        # TRL's own way to name files. Its recipes rely on the case of the names, and on numbers being numbers.
        names, as_written = _local_text_files(entry), True
    if not names:
        return entry
    copies = [_cached_copy(load_file(name, expected, as_written)[0]) for name in names]
    split = entry.split.partition("[")[0]
    return dataclasses.replace(entry, path="parquet", name=None, data_files={split: copies})


def _local_text_files(entry: Any) -> list[str]:
    files = entry.data_files
    files = files.get(entry.split.partition("[")[0]) if isinstance(files, dict) else files
    names = [files] if isinstance(files, str) else files or []
    suffixes = {"csv": CSV_SUFFIXES, "json": JSON_SUFFIXES}.get(entry.path, ())
    plain = all(
        Path(name).suffix.lower() in suffixes and "://" not in name and not glob.has_magic(name) for name in names
    )
    return names if plain and not entry.data_dir else []


def _cached_copy(dataset: Dataset) -> str:
    buffer = io.BytesIO()
    dataset.to_parquet(buffer)
    path = Path(datasets.config.HF_DATASETS_CACHE, "trl_grpo_guard", hashlib.sha256(buffer.getvalue()).hexdigest())
    path = path.with_suffix(".parquet")
    if not path.exists():
        write_atomically(path, buffer.getvalue())
    return glob.escape(str(path))
