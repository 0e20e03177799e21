"""TensorBoard event files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..monitor.errors import InputError
from ..monitor.storage import load_json
from .names import TIME
from .rows import Entry, Note, to_row

MAGIC = b"brain.Event:"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_ARGUMENTS_TAG = "args/text_summary"
_FIRST_TOTAL_TAG = "train/train_runtime"


def read_events(file: IO[bytes], path: Path) -> Iterator[Entry]:
    """From where `file` stands. It is left at the end of the last whole event."""
    record: dict[str, float] = {}
    for event in _events(file, path):
        for value in event.summary.value:
            simple = [value.simple_value] if value.HasField("simple_value") else []
            numbers, tag = simple or [*value.tensor.float_val, *value.tensor.double_val], value.tag
            if len(numbers) == 1:
                # Each number is an event of its own, so where one call of `log` ended has to be inferred.
                if record.get("step") != event.step or tag in record or tag == _FIRST_TOTAL_TAG:
                    yield to_row(record.items())
                    record = {"step": event.step, TIME: event.wall_time}
                record[tag] = numbers[0]
            elif tag == _ARGUMENTS_TAG:
                arguments = load_json(b"".join(value.tensor.string_val).decode(errors="replace"))
                yield from (to_row(record.items()), Note(settings=arguments if isinstance(arguments, dict) else {}))
                record = {}
    yield to_row(record.items())


def _events(file: IO[bytes], path: Path) -> Iterator[Any]:
    """Split the records here: TensorBoard's loader imports TensorFlow if it can, and else checksums in slow Python."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            f"Reading the TensorBoard events of {path} needs an extra: pip install 'trl-grpo-guard[tensorboard]'."
        ) from error

    offset, content, position = file.tell(), file.read(), 0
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
