"""Versioned JSON on disk, and the names of the files that the guard stores."""

import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from .errors import InputError

# The newest that this release reads. A file carries the version in which its own shape last changed.
FORMAT_VERSION = 5
FIRST_VERSION = 1

GUARD_DIR = "guard"
FINDINGS_FILE = "findings.jsonl"
METRICS_FILE = "metrics.jsonl"
SNAPSHOT_FILE = "snapshot.json"
SETTINGS_FILE = "settings.json"
ROLLBACKS_FILE = "rollbacks.json"
ABANDONED_DIR = "abandoned"
ROLLOUTS_DIR = "rollouts"
SUCCESSES_DIR = "successes"
NON_FINITE_DIR = "non_finite"
STATE_FILE = "guard_state.json"  # These two are in each checkpoint.
ARRAYS_FILE = "guard_arrays.npz"


class NewerFormatError(InputError):
    """The file was written by a later release, and must be left as it is."""


def to_plain(value: Any) -> Any:
    """Return `value` as strict JSON can hold it: non-finite numbers become `None`, unknown objects their text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    return str(value)


def write_atomically(path: Path, content: bytes, syncs: bool = True) -> None:
    """Replace `path` in one move, so that a reader or a crash finds the old content or the new, never a part.

    Without `syncs`, which waits for the disk, that holds for a killed process and not for a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")  # Another run may be writing it too.
    try:
        with partial.open("wb") as file:
            file.write(content)
            if syncs:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, record: Mapping[str, Any], version: int = FIRST_VERSION) -> None:
    write_atomically(path, _encode(record, version))


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, b"".join(map(_encode, records)))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # The record would be lost with the unfinished line that it joined.
            file.write(b"\n")
        file.write(_encode(record))


def read_json(path: Path) -> dict[str, Any]:
    return checked_version(json.loads(path.read_bytes()), path)


@contextmanager
def noting_damage(path: Path, folder: Path, damaged: list[str]) -> Iterator[None]:
    """If the block cannot read a file that is there, name it in `damaged` and go on. A refusal is still raised."""
    try:
        yield
    except InputError:
        raise
    except Exception:  # A broken file can make its reader raise almost anything.
        if os.path.exists(path):
            name = path.relative_to(folder).as_posix()
            if name not in damaged:
                damaged.append(name)


def load_json(text: str | bytes) -> Any:
    """`None` for what is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def read_lines(path: Path) -> list[dict[str, Any]]:
    return own_records(path.read_bytes().splitlines(), path)


def own_records(lines: Iterable[str | bytes], path: Path) -> list[dict[str, Any]]:
    """The lines of a JSONL file, but for any that was cut short, or that another program wrote."""
    records = (record for record in map(load_json, lines) if isinstance(record, dict))
    return [checked_version(record, path) for record in records if isinstance(record.get("format_version"), int)]


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines that are of a step. There are none where there is no file."""
    return [line for line in read_lines(path) if isinstance(line.get("step"), int)] if path.is_file() else []


def _encode(record: Mapping[str, Any], version: int = FIRST_VERSION) -> bytes:
    return json.dumps({"format_version": version, **to_plain(record)}).encode() + b"\n"


def checked_version(record: Any, path: Path) -> dict[str, Any]:
    version = record.pop("format_version", None) if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format version, so trl-grpo-guard did not write it.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade trl-grpo-guard to open it."
        )
    return record


T = TypeVar("T")
# What reading plain values raises where they are not as expected.
WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def from_stored(cls: type[T], stored: Any) -> T:
    """Raises `ValueError` unless each field is there and of its declared type."""
    return _adapter(cls).validate_python([stored])[0]  # type: ignore[arg-type]


@cache
def _adapter(cls: Any) -> Any:
    import pydantic  # A run that reads nothing back never needs it.

    # pydantic takes a config for a list of dataclasses, and not for one.
    return pydantic.TypeAdapter(list[cls], config=pydantic.ConfigDict(extra="forbid"))


def save_state(checkpoint: Path, state: dict[str, Any]) -> None:
    import numpy as np  # `grpo-guard --help` imports this module, and would take twice as long.

    for name in (STATE_FILE, ARRAYS_FILE):  # Should this save fail, an earlier one must not pass for it.
        (checkpoint / name).unlink(missing_ok=True)
    arrays: dict[str, Any] = {}

    def without_arrays(node: Any, path: str) -> Any:
        if isinstance(node, np.ndarray):
            arrays[path] = node
            return {"$array": path}
        if isinstance(node, dict):
            return {key: without_arrays(value, f"{path}.{key}") for key, value in node.items()}
        return node

    plain = without_arrays(state, "state")
    if arrays:
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(checkpoint / ARRAYS_FILE, buffer.getvalue())
    write_json(checkpoint / STATE_FILE, plain, version=5)


def load_state(checkpoint: Path) -> dict[str, Any] | None:
    """`None` for a checkpoint of stock TRL."""
    import numpy as np

    if not (checkpoint / STATE_FILE).exists():
        return None

    def with_arrays(node: Any) -> Any:
        if isinstance(node, dict) and "$array" in node:
            with np.load(checkpoint / ARRAYS_FILE, allow_pickle=False) as arrays:
                return arrays[node["$array"]]
        return {key: with_arrays(value) for key, value in node.items()} if isinstance(node, dict) else node

    return with_arrays(read_json(checkpoint / STATE_FILE))


def numbered(folder: Path, suffix: str = "") -> list[Path]:
    """What the folder holds under a number and this suffix, in the order of the numbers."""
    paths = [path for path in folder.glob(f"*{suffix}") if path.name.removesuffix(suffix).isdecimal()]
    return sorted(paths, key=lambda path: int(path.stem))
