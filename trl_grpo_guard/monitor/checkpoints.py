"""The checkpoints in a run's folder: which are whole, and which are that run's own. Reading them needs no torch."""

import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

TRAINER_STATE = "trainer_state.json"
# As transformers, PEFT, FSDP and DeepSpeed name their files.
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)|([^/]+/)?adapter_model\.(safetensors|bin)"
    r"|pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin|/\w+\.distcp)|global_step\d+/\w+_model_states\.pt"
)
_OPTIMIZER = re.compile(r"optimizer(_\d+)?(_rank\d+)?(\.pt|\.bin|/\w+\.distcp)|global_step\d+/\w+_optim_states\.pt")
_RESUME_STATE = re.compile(r"(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth")
# Two runs with one seed can log the same rewards, but not the same times.
_TELLING_KEYS = ("step_time", "grad_norm", "completions/mean_length")


def checkpoints_in(folder: Path, why: str = "") -> dict[int, Path]:
    """The `checkpoint-N` folders by step, oldest first. With `why`, the `WHY-checkpoint-N` that were set aside."""
    name = f"{why}-checkpoint" if why else "checkpoint"
    found = {}
    for path in folder.glob(f"{name}-*"):
        step = path.name.removeprefix(f"{name}-")
        if step.isdecimal() and path.is_dir():
            found[int(step)] = path
    return dict(sorted(found.items()))


def why_not_whole(checkpoint: Path, with_optimizer: bool = False) -> str | None:
    """Say what the checkpoint lacks, or return `None` if its save finished and its weights are still there.

    transformers writes `trainer_state.json` last. A resume can do without the optimizer and the random state, so only
    `with_optimizer` makes the first a must.
    """
    if log_history(checkpoint) is None:
        return "its save did not finish"
    files = {path.relative_to(checkpoint).as_posix(): path for depth in ("*", "*/*") for path in checkpoint.glob(depth)}
    if not any(map(_WEIGHTS.fullmatch, files)):
        return "it lacks the weights"
    for name in files:
        shard = re.fullmatch(r"((?:pytorch_)?model)-\d+-of-(\d+)\.(safetensors|bin)", name)
        if shard and len(list(checkpoint.glob(f"{shard[1]}-*-of-{shard[2]}.{shard[3]}"))) < int(shard[2]):
            return "it lacks a part of the weights"
    if with_optimizer and not any(map(_OPTIMIZER.fullmatch, files)):
        return "it lacks the optimizer"
    for name, path in sorted(files.items()):
        is_read = any(pattern.fullmatch(name) for pattern in (_WEIGHTS, _OPTIMIZER, _RESUME_STATE))
        if is_read and _is_cut_short(path):
            return f"{name} is cut short"
    return None


def is_of_run(checkpoint: Path, rows: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the run that logged `rows` saved the checkpoint. A folder that was used before holds others too."""
    history = log_history(checkpoint)
    if history is None:
        return False
    theirs = last_training_row(history)
    if theirs:
        return is_same_row(last_training_row([row for row in rows if row["step"] == theirs["step"]]), theirs)
    # It was saved before any step was logged. Once the run has logged one, only an evaluation can show whose it is.
    return not last_training_row(rows) or bool(_evaluation_times(history) & _evaluation_times(rows))


def are_of_two_runs(first: Sequence[Mapping[str, Any]], second: Sequence[Mapping[str, Any]]) -> bool:
    """Whether two logs disagree on the latest step that both have. With no such step, they may be of one run."""
    rows = [{row["step"]: row for row in log if "step" in row and last_training_row([row])} for log in (first, second)]
    step = max(rows[0].keys() & rows[1].keys(), default=None)
    return step is not None and not is_same_row(*(last_training_row([by_step[step]]) for by_step in rows))


def _evaluation_times(rows: Sequence[Mapping[str, Any]]) -> set[tuple[int, str]]:
    """The step of each evaluation, and how long it took, to the four digits that a console log has."""
    return {
        (row["step"], f"{value:.4g}")
        for row in rows
        for key, value in row.items()
        if re.fullmatch(r"eval_.*runtime", key) and "step" in row and _is_number(value)
    }


def last_training_row(history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """As much of it as tells one run from another. It is empty if no step has been logged."""
    for row in reversed(history):
        if "loss" in row or "reward" in row:
            return {key: row[key] for key in ("step", "reward", *_TELLING_KEYS) if _is_number(row.get(key))}
    return {}


def is_same_row(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare two results of `last_training_row`, to the four digits that a console log has."""
    if first.get("step") != second.get("step"):
        return False
    shared = first.keys() & second.keys()
    # A reader may have been told to take another column as the reward, so that comes last.
    keys = shared.intersection(_TELLING_KEYS) or shared
    return all(math.isclose(first[key], second[key], rel_tol=1e-3) for key in keys)


def log_history(checkpoint: Path) -> list[dict[str, Any]] | None:
    """What the run had logged when it saved the checkpoint, or `None` if that cannot be read."""
    try:
        state = json.loads((checkpoint / TRAINER_STATE).read_bytes())
        return [dict(row) for row in state.get("log_history") or []]
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, AttributeError):
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_cut_short(path: Path) -> bool:
    """Only a file's index is read. A power cut can leave it so, though the save had finished."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="numpy"):
                return False
        with path.open("rb") as file:
            start = file.read(2)
    except (SafetensorError, FileNotFoundError):
        return True
    if path.suffix == ".distcp":
        return False
    return not start or (start == b"PK" and not zipfile.is_zipfile(path))
