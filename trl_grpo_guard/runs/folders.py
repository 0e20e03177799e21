"""Where a run keeps its files, how much of one is read, and the settings that are stored among them."""

import gzip
import io
import os
import pickle
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from ..monitor import storage
from ..monitor.checkpoints import TRAINER_STATE, checkpoints_in
from ..monitor.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_WANDB_BYTES = 2**30  # Such a file is read a block at a time, and most of it is timings.

_GUARD_FILES = (storage.METRICS_FILE, storage.FINDINGS_FILE, storage.SNAPSHOT_FILE)
_WANDB_FOLDER = re.compile(r"(offline-)?run-\d{8}_\d{6}-[\w-]+")
_TRAINING_ARGS = "training_args.bin"


def existing(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(given)))
    # A pipe or a device has no size to check, and may never end.
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"There is no file or folder at {path}.")
    return path


def check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} holds more than {limit // 2**20} MiB, which is the limit for one file.")


@contextmanager
def opened(path: Path, limit: int | None = None) -> Iterator[IO[bytes]]:
    """The file's bytes, or what they unpack to if it is gzip."""
    limit = limit or (MAX_WANDB_BYTES if path.suffix == ".wandb" else MAX_FILE_BYTES)
    check_size(path, path.stat().st_size, limit)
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


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".parquet" or file.read(4) == b"PAR1"


def is_checkpoint(folder: Path) -> bool:
    return re.fullmatch(r"checkpoint-\d+", folder.name) is not None


def has_guard_files(folder: Path) -> bool:
    return any((folder / storage.GUARD_DIR / name).is_file() for name in _GUARD_FILES)


def run_folder(path: Path) -> Path:
    """The folder of the run that `path` is, or is a part of."""
    folder = path if path.is_dir() else path.parent
    # An output_dir may itself be called `guard` or `completions`, so the name alone does not tell.
    is_part_of_a_run = (
        (folder.name == storage.GUARD_DIR and has_guard_files(folder.parent))
        or (folder.name == "completions" and any(folder.glob("*.parquet")))
        or is_checkpoint(folder)
    )
    return folder.parent if is_part_of_a_run else folder


def is_run(folder: Path) -> bool:
    """Whether the folder is one run's, and not a place where runs are kept."""
    if _has_own_files(folder) or any(folder.glob("*tfevents*")) or len(list(folder.glob("*.wandb"))) == 1:
        return True
    # An output_dir has a folder of events in `runs` for each start. People keep whole output_dirs under that name too.
    starts = {path.parent for path in (folder if folder.name == "runs" else folder / "runs").glob("*/*tfevents*")}
    return bool(starts) and not any(map(_has_own_files, starts))


def _has_own_files(folder: Path) -> bool:
    has_state = any(path.exists() for path in trainer_states(folder))
    return has_state or has_guard_files(folder) or bool(completion_files(folder))


def trainer_states(folder: Path) -> list[Path]:
    """The folder's own, then those of its checkpoints, the last step first."""
    return [place / TRAINER_STATE for place in (folder, *reversed(checkpoints_in(folder).values()))]


def completion_files(folder: Path) -> list[Path]:
    found = list(folder.glob("completions/*.parquet")) or folder.glob("completions_*.parquet")
    return sorted(path for path in found if path.is_file())


def wandb_files(folder: Path) -> list[Path]:
    """Oldest first. A resume makes a new folder beside the old, with a file of the same name."""
    own = sorted(folder.glob("*.wandb"))
    if len(own) != 1 or not _WANDB_FOLDER.fullmatch(folder.name):
        return own
    parts = [path for path in folder.parent.glob(f"*/{own[0].name}") if _WANDB_FOLDER.fullmatch(path.parent.name)]
    return sorted(parts, key=lambda path: path.parent.name.removeprefix("offline-"))


def read_settings(
    folder: Path, damaged: list[str], from_guard: bool = True, source: Path | None = None
) -> dict[str, Any]:
    """From the guard's record, or else a `training_args.bin`. Files that cannot be read are added to `damaged`.

    The one beside the log's `source` comes first, as other checkpoints in the folder may be another run's.
    """
    states = sorted(trainer_states(folder), key=lambda state: state != source)
    paths = [state.with_name(_TRAINING_ARGS) for state in states]
    if from_guard:
        paths.insert(0, folder / storage.GUARD_DIR / storage.SETTINGS_FILE)
    for path in filter(Path.is_file, paths):
        with storage.noting_damage(path, folder, damaged):
            return _read_training_args(path) if path.name == _TRAINING_ARGS else storage.read_json(path)
    return {}


class _StandIn:
    """Takes the place of every class and function that a pickle names, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_StandIn]:
        return _StandIn


def _read_training_args(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            content = file.read(2**20)
    # The unpickler would allocate whatever a length or a memo's index asks for. This also refuses a cut pickle.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(content):
            raise ValueError(f"{path} asks for more memory than its content needs.")
    stored = _DataOnly(io.BytesIO(content)).load().state
    settings = {}
    for name, value in stored.items():
        with suppress(ValueError, RecursionError):
            settings[name] = _plain(value, iter(range(10_000)))
    return settings


def _plain(value: Any, allowance: Iterator[int]) -> Any:
    if next(allowance, None) is None:  # A pickle can name one list a billion times.
        raise ValueError("The value is too large.")
    if value is None or isinstance(value, str | int | float):
        return storage.to_plain(value)
    if isinstance(value, list | tuple):
        return [_plain(item, allowance) for item in value]
    if isinstance(value, dict):
        return {str(_plain(key, allowance)): _plain(item, allowance) for key, item in value.items()}
    # An enum's member is pickled as a call of its class with its value.
    if isinstance(value, _StandIn) and value.state is None and len(value.arguments) == 1:
        return _plain(value.arguments[0], allowance)
    raise ValueError("The value is an object.")
