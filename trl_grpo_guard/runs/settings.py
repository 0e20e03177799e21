"""A stored run's settings: the guard's own record of them, or else transformers' `training_args.bin`."""

import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..monitor import storage
from . import files

_TRAINING_ARGS = "training_args.bin"
_MAX_PICKLE_BYTES = 2**20
_MAX_ITEMS = 1000  # in one setting: a small pickle can describe an endless value


def read_settings(folder: Path, damaged: list[str], is_guarded: bool = True) -> dict[str, Any] | None:
    """From the first file that can be read. Those that cannot are added to `damaged`."""
    pickled = (state.with_name(_TRAINING_ARGS) for state in files.trainer_states(folder))
    ours = [folder / storage.GUARD_DIR / storage.SETTINGS_FILE] if is_guarded else []
    for path in filter(Path.is_file, (*ours, *pickled)):
        with storage.noting_damage(path, folder, damaged):
            if path.name == _TRAINING_ARGS:
                return _read_training_args(path)
            files.check_size(path, path.stat().st_size)
            return storage.read_json(path)
    return None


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
            content = file.read(_MAX_PICKLE_BYTES)
    # The unpickler would allocate whatever a length or a memo's index asks for. This also refuses a cut pickle.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(content):
            raise ValueError(f"{path} asks for more memory than its content needs.")
    settings = {}
    for name, value in _DataOnly(io.BytesIO(content)).load().state.items():
        with suppress(ValueError, RecursionError):
            if isinstance(name, str):
                settings[name] = _plain(value, iter(range(_MAX_ITEMS)))
    return settings


def _plain(value: Any, allowance: Iterator[int]) -> Any:
    if next(allowance, None) is None:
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
