"""YAML within stated limits. PyYAML parses; values are built here, so that a limit stops the work at once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError, naming, shown
from .scalars import Unquoted
from .text import read_text

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 32

_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
_MERGE_KEY = "<<"
# Text copied from a web page has them. As indentation, they would move a key to another level with no error.
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r"^ *(-|(- )?[\w-]+:)?\xa0+[^\s#]", re.MULTILINE)


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    with naming(path, OSError):
        content = parse_yaml(read_text(path, MAX_BYTES))
        if not isinstance(content, dict):
            raise InputError("a recipe is a mapping, with one `key: value` on each line.")
        return content


def parse_yaml(text: str) -> Any:
    """Lists, dicts and strings. A bare scalar comes back as `Unquoted`."""
    if pasted := _NO_BREAK_SPACE_AS_SYNTAX.search(text):
        line = text.count("\n", 0, pasted.start()) + 1
        raise InputError(f"line {line} has a no-break space, which YAML does not take for a space. Type it again.")
    try:
        return _Builder(yaml.parse(text, Loader=yaml.SafeLoader)).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line} has the control character U+{error.character:04X}. Remove it.") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark] or [1]
    if "\t" in "".join(text.split("\n")[numbers[-1] - 1 : numbers[-1]]):
        return f"line {numbers[-1]} has a tab, which YAML does not take for a space. Use spaces."
    context = f" ({error.context} from line {numbers[0]})" if len(numbers) > 1 else ""
    return f"line {numbers[-1]} is not valid YAML: {error.problem}{context}."


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Any] = {}
        self._values = 0
        self._characters = 0
        self._line = 1

    def document(self) -> Any:
        content = None
        for event in self._events:
            line = event.start_mark.line + 1
            if isinstance(event, yaml.DocumentStartEvent):
                found = self._value(next(self._events), depth=0)
                if content and found:
                    raise InputError(f"line {line} starts a second document. Remove the `---`.")
                content = content or found
        return content

    def _value(self, event: Any, depth: int) -> Any:
        self._line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"line {self._line}: *{event.anchor} has no finished &{event.anchor} before it.")
            return self._expanded(self._anchors[event.anchor], depth)
        tag = event.tag and event.tag.removeprefix(_TAG_PREFIX)
        if tag and tag not in _DATA_TAGS:
            raise InputError(f"line {self._line}: the tag {shown(tag)} is not allowed, as a recipe holds plain data.")
        is_scalar = isinstance(event, yaml.ScalarEvent)
        self._count(event.value if is_scalar else "", depth)
        value: Any
        if is_scalar:
            is_text = tag == "str" if tag else bool(event.style)
            value = event.value if is_text else Unquoted(event.value.strip())
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for event in self._until_end():
            key, line = self._value(event, depth + 1), event.start_mark.line + 1
            if not isinstance(key, str):
                raise InputError(f"line {line}: a key must be a name, not {shown(key)}.")
            if key in lines:
                raise InputError(f"the key {shown(key)} is a duplicate: it is on line {lines[key]} and on line {line}.")
            lines[key] = line
            entries[key] = self._value(next(self._events), depth + 1)
        merged = entries.pop(_MERGE_KEY, [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise InputError(f"line {lines[_MERGE_KEY]}: `<<` merges mappings, not {shown(source)}.")
            entries = {**source, **entries}
        return entries

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _expanded(self, value: Any, depth: int) -> Any:
        """A copy of an aliased value, counted as if it were written out."""
        self._count(value if isinstance(value, str) else "", depth)
        if isinstance(value, list):
            return [self._expanded(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {self._expanded(key, depth + 1): self._expanded(item, depth + 1) for key, item in value.items()}
        return value

    def _count(self, text: str, depth: int) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise InputError(f"line {self._line} nests deeper than the limit of {MAX_DEPTH} levels.")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise InputError(
                f"line {self._line} passes the limit of {MAX_VALUES:,} values and {MAX_BYTES // 1024} KiB of text, "
                "with aliases expanded."
            )
