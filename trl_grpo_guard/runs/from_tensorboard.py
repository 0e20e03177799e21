"""Reads TensorBoard's event files."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

from ..monitor.errors import InputError
from ..monitor.storage import load_json
from .entries import TIME, Entry, Note, to_row

MAGIC = b"brain.Event:"
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES
_LIKELY_HEADER = re.compile(rb"(?=(?!\0{3}).{3}\0{5})", re.DOTALL)  # a length of under 16 MiB
_LONGEST_CHECKED = 65_536  # bytes. A longer event is an image or a text, and the checksum is in slow Python.


def read_events(file: IO[bytes], path: Path) -> Iterator[Entry]:
    """From where `file` stands. It is left at the end of the last whole event."""
    cells: dict[str, float] = {}
    for event in _events(file, path):
        if isinstance(event, Note):
            yield event
            continue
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
    if cells:
        yield to_row(cells.items())


def _events(file: IO[bytes], path: Path) -> Iterator[Any]:
    """Each event, and last a note if some were damaged.

    TensorBoard's own loader imports TensorFlow if it can, and stops at the first damaged record.
    """
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError as error:
        raise InputError(
            f"Reading the TensorBoard events of {path} needs an extra: pip install 'trl-grpo-guard[tensorboard]'."
        ) from error

    def is_intact(checked: bytes) -> bool:
        return masked_crc32c(checked[:-_CHECKSUM_BYTES]) == int.from_bytes(checked[-_CHECKSUM_BYTES:], "little")

    is_header = cache(is_intact)
    offset = file.tell()
    content = file.read()
    position = done = 0
    is_damaged = False
    while position + _HEADER_BYTES <= len(content):
        start = position + _HEADER_BYTES
        length = int.from_bytes(content[position : position + _LENGTH_BYTES], "little")
        end = start + length + _CHECKSUM_BYTES
        if is_header(content[position:start]):
            if end > len(content):  # The rest has not been written yet.
                break
            if length > _LONGEST_CHECKED or is_intact(content[start:end]):
                try:
                    yield Event.FromString(content[start : start + length])
                except DecodeError:
                    is_damaged = True
                position = done = end
                continue
        is_damaged = True
        header = _LIKELY_HEADER.search(content, position + 1)
        position = header.start() if header else len(content)
    file.seek(offset + done)
    if is_damaged and offset + done:
        yield Note(remark="Part of the TensorBoard events is damaged, and was passed over.")
