"""Bytes to text, whichever editor or spreadsheet saved them."""

import json
import re
from pathlib import Path

from ...settings import did_you_mean
from ..errors import InputError

_CODE_FENCE = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)


def require_file(path: Path) -> None:
    if path.is_dir():
        raise InputError("this is a folder, not a file.")
    if not path.exists():
        siblings = [item.name for item in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"no such file.{did_you_mean(path.name, siblings)}")


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """The file's text, with `\\n` line ends, and with its lines under the numbers that an editor shows."""
    require_file(path)
    with path.open("rb") as file:
        content = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(content) > max_bytes:
        raise InputError(f"the file is larger than the limit of {max_bytes // 1024} KiB.")
    text = _decode(content).replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1] + fenced[2]
    if not text.strip():
        raise InputError("the file is empty.")
    return text


def _decode(content: bytes) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook or an archive, not text. Export it as CSV UTF-8.")
    encoding = json.detect_encoding(content).removesuffix("-sig")
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        # The older code pages cannot be told apart, and a wrong guess would train on garbled text.
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} is not {encoding.upper()} (byte 0x{content[error.start]:02x}). Save the file as UTF-8."
        ) from None
