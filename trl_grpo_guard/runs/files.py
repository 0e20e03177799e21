"""Where a run keeps its files, and how much of one is read."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from ..monitor import storage
from ..monitor.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_WANDB_BYTES = 2**30  # Such a file is read a block at a time, and most of it is timings.

TRAINER_STATE = "trainer_state.json"
COMPLETIONS_DIR = "completions"
_GUARD_FILES = (storage.METRICS_FILE, storage.FINDINGS_FILE, storage.SNAPSHOT_FILE)


def existing(path: Path) -> Path:
    try:
        path = path.expanduser().resolve()
        # A pipe or a device has no size to check, and may never end.
        if path.is_file() or path.is_dir():
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise ValueError(f"There is no file or folder at {path}.")


def check_size(path: Path, size: int, limit: int | None = None) -> None:
    if size > (limit := limit or _limit(path)):
        raise InputError(f"{path} holds more than {limit // 2**20} MiB, which is the limit for one file.")


@contextmanager
def opened(path: Path, limit: int | None = None) -> Iterator[IO[bytes]]:
    """The file's bytes, or what they unpack to if it is gzip."""
    check_size(path, path.stat().st_size, limit := limit or _limit(path))
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.open(file) as unpacked:
                check_size(path, unpacked.seek(limit + 1), limit)  # The size that it states may be false.
                unpacked.seek(0)
                yield cast(IO[bytes], unpacked)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged or unfinished gzip file: {error}.") from error


def _limit(path: Path) -> int:
    return MAX_WANDB_BYTES if path.suffix == ".wandb" else MAX_FILE_BYTES


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".parquet" or file.read(4) == b"PAR1"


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
