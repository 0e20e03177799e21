"""Parquet files of rollouts, such as those that TRL writes with `log_completions=True`."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .files import check_size
from .rows import as_count

REQUIRED_COLUMNS = ("step", "prompt", "completion", "advantage")


def read_parquet(path: Path, limit: int | None, suits: Callable[[list[str]], bool]) -> dict[str, list[Any]] | None:
    """`None` where it cannot be read, or the names of its columns do not suit."""
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException, OSError, json.JSONDecodeError, UnicodeError, OverflowError, RecursionError):
        check_size(path, path.stat().st_size, limit)
        with pyarrow.parquet.ParquetFile(path) as file:
            if suits(file.schema_arrow.names):
                unpacked = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
                check_size(path, unpacked, limit)
                table = file.read()
                return {field.name: _decoded(table[field.name].to_pylist(), field.type) for field in table.schema}
    return None


def read_columns(path: Path) -> dict[str, list[Any]]:
    if columns := read_parquet(path, None, set(REQUIRED_COLUMNS).issubset):
        with suppress(TypeError, ValueError):
            columns["advantage"] = [float("nan" if value is None else value) for value in columns["advantage"]]
            columns["step"] = [as_count(step) for step in columns["step"]]
            if None not in columns["step"]:
                return columns
    raise ValueError(
        f"{path} is not one of TRL's completions files: readable Parquet with the columns "
        f"{', '.join(REQUIRED_COLUMNS)}."
    )


def _decoded(values: list[Any], kind: Any) -> list[Any]:
    """Where the values of a column or a field differ in type, TRL stores each as JSON text."""
    return [_decode(value, kind) for value in values] if "arrow.json" in str(kind) else values


def _decode(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _decode(item, kind.field(key).type) for key, item in value.items()}
    return json.loads(value) if value is not None and getattr(kind, "extension_name", "") == "arrow.json" else value
