"""Stores a tree of plain values as JSON, with its arrays beside it. Nothing is pickled."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from . import storage

STATE_FILE = "guard_state.json"
ARRAYS_FILE = "guard_arrays.npz"


def save_state(checkpoint: Path, state: dict[str, Any]) -> None:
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
        storage.write_atomically(checkpoint / ARRAYS_FILE, buffer.getvalue())
    storage.write_json(checkpoint / STATE_FILE, plain, version=4)


def discard_state(checkpoint: Path) -> None:
    for name in (STATE_FILE, ARRAYS_FILE):
        (checkpoint / name).unlink(missing_ok=True)


def load_state(checkpoint: Path) -> dict[str, Any] | None:
    """`None` for a checkpoint of stock TRL."""
    if not (checkpoint / STATE_FILE).exists():
        return None

    def with_arrays(node: Any) -> Any:
        if isinstance(node, dict) and "$array" in node:
            with np.load(checkpoint / ARRAYS_FILE, allow_pickle=False) as arrays:
                return arrays[node["$array"]]
        return {key: with_arrays(value) for key, value in node.items()} if isinstance(node, dict) else node

    return with_arrays(storage.read_json(checkpoint / STATE_FILE))
