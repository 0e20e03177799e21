"""W&B's `run-*.wandb` files, for which it has no Python API: protobuf records in LevelDB's log format."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ..monitor.storage import load_json
from .rows import Entry, Note, to_row

MAGIC = b":W&B\xe1\xbe\x00"
COMPLETIONS, FINDINGS, LINKS = "completions", "guard/findings", "guard/links"
FAILED = Note(state="crashed", error="a non-zero exit code")

_BLOCK_BYTES = 32_768
_HEADER = struct.Struct("<IHB")  # CRC-32 of the kind and the data, the data's length, the kind
_WHOLE, _FIRST, _LAST = 1, 2, 4
_ITEMS_OF_A_TIMING = 5  # itself, the trainer's step, and W&B's count, run time and clock
_ENDINGS = {0: Note(state="finished"), 255: Note(state="interrupted")}
_NO_RECORD = b"\xff"  # Protobuf cannot decode it.
_DAMAGED = Note(remark="Part of the W&B file is damaged, and was passed over.")


def read_wandb(file: IO[bytes], path: Path) -> Iterator[Entry]:
    """From where `file` stands. It is left at the end of the last whole record."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    for payload in _payloads(file):
        try:
            record = Record.FromString(payload)
        except DecodeError:
            yield _DAMAGED
            continue
        kind = record.WhichOneof("record_type")
        # Most records are one of TRL's timings, or an update of the summary. Decoding them would take the most time.
        if kind == "history" and not (len(record.history.item) <= _ITEMS_OF_A_TIMING and _is_timing(payload)):
            cells = {item.key or ".".join(item.nested_key): _decoded(item.value_json) for item in record.history.item}
            yield from history_entries(cells, path.parent / "files")
        elif kind == "run":
            yield Note(settings=_values(record.run.config.update), state="running")
        elif kind == "config":
            yield Note(settings=_values(record.config.update))
        elif kind == "summary" and (b"train_runtime" in payload or b"guard/verdict" in payload):
            yield summary_note(_values(record.summary.update))
        elif kind == "exit":
            yield _ENDINGS.get(record.exit.exit_code, FAILED)


def history_entries(cells: Mapping[str, Any], media: Path) -> Iterator[Entry]:
    """One row of a run's history, and the tables that it names, which are files under `media`."""
    yield to_row(cells.items())
    for key in (COMPLETIONS, FINDINGS, LINKS):
        table = cells[key] if isinstance(cells.get(key), dict) else {"path": cells.get(f"{key}.path")}
        name = PurePosixPath(str(table.get("path")))
        if (
            name.is_relative_to("media")
            and ".." not in name.parts
            and table.get("nrows", cells.get(f"{key}.nrows")) != 0
        ):
            yield Note(table=(key, media / name))


def summary_note(summary: Mapping[str, Any]) -> Note:
    """transformers sends its totals to the summary, and not to the history."""
    return Note(
        state="finished" if "train_runtime" in summary else None, headline=str(summary.get("guard/verdict", ""))
    )


def _is_timing(payload: bytes) -> bool:
    return b"profiling/" in payload and b"global_step" in payload


def _decoded(value: str) -> Any:
    """`to_row` reads a number from its text, which is quicker."""
    return load_json(value) if value.startswith(('"', "{")) else value


def _values(items: Any) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): load_json(item.value_json) for item in items if item.key != "_wandb"}


def _payloads(file: IO[bytes]) -> Iterator[bytes]:
    """Each record's bytes, or `_NO_RECORD` for a damaged block. A record may span blocks, in chunks."""
    position = done = max(file.tell(), len(MAGIC))
    file.seek(position)
    chunks: list[bytes] = []
    while block := file.read(_BLOCK_BYTES - position % _BLOCK_BYTES):
        room, at = _BLOCK_BYTES - position % _BLOCK_BYTES, 0
        while at + _HEADER.size <= len(block):
            checksum, size, kind = _HEADER.unpack_from(block, at)
            start, at = at + _HEADER.size, at + _HEADER.size + size
            if len(block) < at <= room:  # The rest has not been written yet.
                break
            chunk = block[start:at]
            if zlib.crc32(chunk, zlib.crc32(bytes([kind]))) != checksum:
                chunks = []
                yield from [_NO_RECORD] if checksum or size or kind else []  # Zeros are padding.
                break
            chunks = [chunk] if kind in (_WHOLE, _FIRST) else chunks and [*chunks, chunk]
            if kind in (_WHOLE, _LAST) and chunks:
                yield b"".join(chunks)
                chunks, done = [], position + at
        if len(block) < room:
            break
        position += room
    file.seek(done)
