"""TensorBoard event files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .files import first_bytes, read_bytes
from .json_rows import load_json
from .rows import Parsed, as_count, to_row

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_ARGUMENTS_TAG = "args/text_summary"
_FIRST_TOTAL_TAG = "train/train_runtime"


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name or b"brain.Event:" in first_bytes(path)


def require_tensorboard(path: Path) -> None:
    try:
        import tensorboard.compat.proto.event_pb2  # noqa: F401
    except ImportError as error:
        raise ValueError(
            f"Reading the TensorBoard events of {path} needs an extra: pip install 'trl-grpo-guard[tensorboard]'."
        ) from error


def parse_events(path: Path) -> tuple[float, Parsed]:
    """Return when the file was begun, and what it says."""
    records: list[dict[str, float]] = []
    begun = max_steps = None
    for event in _events(read_bytes(path)):
        begun = event.wall_time if begun is None else begun
        for value in event.summary.value:
            if value.HasField("simple_value"):
                numbers = [value.simple_value]
            else:
                numbers = [*value.tensor.float_val, *value.tensor.double_val]
            tag = value.tag
            if len(numbers) == 1:
                # Each number is an event of its own, so where one call of `log` ended has to be inferred.
                if not records or records[-1]["step"] != event.step or tag in records[-1] or tag == _FIRST_TOTAL_TAG:
                    records.append({"step": event.step})
                records[-1][tag] = numbers[0]
            elif tag == _ARGUMENTS_TAG:
                arguments = load_json(b"".join(value.tensor.string_val).decode(errors="replace"))
                max_steps = as_count(arguments.get("max_steps")) if isinstance(arguments, dict) else None
    if begun is None:
        raise ValueError(f"{path} holds no TensorBoard events.")
    return begun, Parsed([to_row(record.items()) for record in records], max_steps)


def _events(content: bytes) -> Iterator[Any]:
    """Split the records here: TensorBoard's loader imports TensorFlow if it can, and else checksums in slow Python."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    position = 0
    while True:
        start = position + _LENGTH_BYTES + _CHECKSUM_BYTES
        length = int.from_bytes(content[position : position + _LENGTH_BYTES], "little")
        position = start + length + _CHECKSUM_BYTES
        if not length or position > len(content):
            return
        try:
            yield Event.FromString(content[start : start + length])
        except DecodeError:
            return
