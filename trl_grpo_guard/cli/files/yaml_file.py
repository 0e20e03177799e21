"""YAML within stated limits. PyYAML parses, and values are built here, so that a key's type decides how it is read."""

import re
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
_DATA_TAGS = ("", "str", "int", "float", "bool", "null", "seq", "map")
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
        documents = [node for node in yaml.compose_all(text, Loader=_Loader) if node.value != ""]
    except RecursionError:
        raise InputError(f"it nests deeper than the limit of {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line} has the control character U+{error.character:04X}. Remove it.") from None
    if len(documents) > 1:
        raise InputError(f"line {_line(documents[1])} starts a second document. Remove the `---`.")
    return _Builder().value(documents[0]) if documents else None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark] or [1]
    if "\t" in "".join(text.split("\n")[numbers[-1] - 1 : numbers[-1]]):
        return f"line {numbers[-1]} has a tab, which YAML does not take for a space. Use spaces."
    context = f" ({error.context} from line {numbers[0]})" if len(numbers) > 1 else ""
    return f"line {numbers[-1]} is not valid YAML: {error.problem}{context}."


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


class _Loader(yaml.BaseLoader):
    # Then `4` can be told from `!!str 4`.
    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]


class _Builder:
    """An alias counts against the limits as if it were written out."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def value(self, node: yaml.Node, depth: int = 0) -> Any:
        if (tag := node.tag.removeprefix(_TAG_PREFIX)) not in _DATA_TAGS:
            raise InputError(f"line {_line(node)}: the tag {shown(tag)} is not allowed, as a recipe holds plain data.")
        if depth > MAX_DEPTH:
            raise InputError(f"line {_line(node)} nests deeper than the limit of {MAX_DEPTH} levels.")
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise InputError(
                f"it passes the limit of {MAX_VALUES:,} values and {MAX_BYTES // 1024} KiB of text, with aliases "
                "expanded."
            )
        if isinstance(node, yaml.ScalarNode):
            return node.value if (tag == "str" if tag else node.style) else Unquoted(node.value.strip())
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return self._mapping(node, depth + 1)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        entries, lines = dict[str, Any](), dict[str, int]()
        for key_node, value_node in node.value:
            key, line = self.value(key_node, depth), _line(key_node)
            if not isinstance(key, str):
                raise InputError(f"line {line}: a key must be a name, not {shown(key)}.")
            if key in lines:
                raise InputError(f"the key {shown(key)} is a duplicate: it is on line {lines[key]} and on line {line}.")
            entries[key], lines[key] = self.value(value_node, depth), line
        merged = entries.pop(_MERGE_KEY, [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise InputError(f"line {lines[_MERGE_KEY]}: `<<` merges mappings, not {shown(source)}.")
            entries = {**source, **entries}
        return entries
