"""Where a run keeps its files, and how much of one is read."""

import codecs
from pathlib import Path

from ...core import storage

MAX_FILE_BYTES = 256 * 2**20

TRAINER_STATE = "trainer_state.json"
COMPLETIONS_DIR = "completions"
_GUARD_FILES = (storage.METRICS_FILE, storage.FINDINGS_FILE, storage.SNAPSHOT_FILE)


class TooLargeError(ValueError):
    """The file is past `MAX_FILE_BYTES`."""


def existing(path: Path) -> Path:
    try:
        path = path.expanduser().resolve()
        # A pipe or a device has no size to check, and may never end.
        if path.is_file() or path.is_dir():
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise ValueError(f"There is no file or folder at {path}.")


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLargeError(f"{path} holds more than {MAX_FILE_BYTES // 2**20} MiB, which is the limit for one file.")


def read_bytes(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    return path.read_bytes()


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def read_text(path: Path) -> str:
    content = read_bytes(path)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def is_parquet(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".parquet" or first_bytes(path).startswith(b"PAR1"))


def has_guard_files(guard: Path) -> bool:
    return any((guard / name).is_file() for name in _GUARD_FILES)


def checkpoint_step(folder: Path) -> int | None:
    name, _, step = folder.name.partition("-")
    return int(step) if name == "checkpoint" and step.isdecimal() else None


def run_folder(path: Path) -> Path:
    folder = path if path.is_dir() else path.parent
    # An output_dir may itself be called `guard` or `completions`, so the name alone does not tell.
    is_part_of_a_run = (
        (folder.name == storage.GUARD_DIR and has_guard_files(folder))
        or (folder.name == COMPLETIONS_DIR and any(folder.glob("*.parquet")))
        or checkpoint_step(folder) is not None
    )
    return folder.parent if is_part_of_a_run else folder


def trainer_states(folder: Path) -> list[Path]:
    """The folder's own, then those of its checkpoints, newest first."""
    steps = {path: step for path in folder.glob("checkpoint-*") if (step := checkpoint_step(path)) is not None}
    return [place / TRAINER_STATE for place in (folder, *sorted(steps, key=lambda path: -steps[path]))]


def completion_files(folder: Path) -> list[Path]:
    found = list(folder.glob(f"{COMPLETIONS_DIR}/*.parquet")) or folder.glob("completions_*.parquet")
    return sorted(path for path in found if path.is_file())
