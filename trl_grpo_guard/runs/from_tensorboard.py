"""Reads TensorBoard's event files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..monitor.errors import InputError
from ..monitor.storage import load_json
from .entries import TIME, Entry, Note, to_row

MAGIC = b"brain.Event:"
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


def read_events(file: IO[bytes], path: Path) -> Iterator[Entry]:
    """From where `file` stands. It is left at the end of the last whole event."""
    cells: dict[str, float] = {}
    for event in _events(file, path):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                numbers = [value.simple_value]
            else:
                numbers = [*value.tensor.float_val, *value.tensor.double_val]
            if len(numbers) == 1:
                # Each number is an event of its own, so where one call of `log` ended has to be inferred.
                if cells.get("step") != event.step or value.tag in cells or value.tag == "train/train_runtime":
                    yield to_row(cells.items())
                    cells = {"step": event.step, TIME: event.wall_time}
                cells[value.tag] = numbers[0]
            elif value.tag == "args/text_summary":
                yield to_row(cells.items())
                cells = {}
                settings = load_json(b"".join(value.tensor.string_val).decode(errors="replace"))
                yield Note(settings=settings if isinstance(settings, dict) else {})
    yield to_row(cells.items())


def _events(file: IO[bytes], path: Path) -> Iterator[Any]:
    """Split the records here: TensorBoard's loader imports TensorFlow if it can, and else checksums in slow Python."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            f"Reading the TensorBoard events of {path} needs an extra: pip install 'trl-grpo-guard[tensorboard]'."
        ) from error

    offset = file.tell()
    content = file.read()
    position = 0
    while length := int.from_bytes(content[position : position + _LENGTH_BYTES], "little"):
        start = position + _LENGTH_BYTES + _CHECKSUM_BYTES
        if start + length + _CHECKSUM_BYTES > len(content):
            break
        try:
            yield Event.FromString(content[start : start + length])
        except DecodeError:
            break
        position = start + length + _CHECKSUM_BYTES
    file.seek(offset + position)
