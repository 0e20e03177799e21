"""One of the files that TRL writes with `log_completions=True`."""

import json
from pathlib import Path
from typing import Any

from .files import TooLargeError, check_size
from .rows import as_count

REQUIRED_COLUMNS = ("step", "prompt", "completion", "advantage")


def read_columns(path: Path) -> dict[str, list[Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        check_size(path, path.stat().st_size)
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(path, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
            table = file.read()
        columns = {field.name: decoded(table[field.name].to_pylist(), field.type) for field in table.schema}
        columns["advantage"] = [float("nan" if value is None else value) for value in columns["advantage"]]
        columns["step"] = [as_count(step) for step in columns["step"]]
        if None not in columns["step"] and all(name in columns for name in REQUIRED_COLUMNS):
            return columns
    except TooLargeError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise ValueError(
        f"{path} is not one of TRL's completions files: readable Parquet with the columns "
        f"{', '.join(REQUIRED_COLUMNS)}."
    )


def decoded(values: list[Any], kind: Any) -> list[Any]:
    """Where the values of a column or a field differ in type, TRL stores each as JSON text."""
    return [_decode(value, kind) for value in values] if "arrow.json" in str(kind) else values


def _decode(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _decode(item, kind.field(key).type) for key, item in value.items()}
    return json.loads(value) if value is not None and getattr(kind, "extension_name", "") == "arrow.json" else value
