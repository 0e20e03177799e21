"""Reads recipes and prompt files into plain data. It imports no TRL, so a recipe's `env` can be set before that."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from ..monitor.storage import load_json
from ..settings import did_you_mean
from .messages import InputError, naming, shown

RECIPE_FORMAT_VERSION = 1
MAX_YAML_VALUES = 10_000
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_TAG = "tag:yaml.org,2002:"
# PyYAML's own rules read `1e-6` as text, `010` as 8, `12:30` as 750 and `2024-01-02` as a date.
_SCALARS = {
    "null": r"(?i:|~|null)",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}
# Text copied from a web page has them. As indentation, they would move a key to another level with no error.
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r" *(-|(- )?[\w-]+:)?\xa0+[^\s#]")
_CSV_ADVICE = "The first line must be the header, and text that holds the separator needs quotes."


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + tag, re.compile(rf"({pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }


def require_file(path: Path) -> None:
    if not path.exists():
        siblings = [item.name for item in path.parent.glob("*")]
        raise InputError(f"no such file.{did_you_mean(path.name, siblings)}")


def read_recipe(path: Path | None, env_flag: str | None = None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the recipe's entries, and the environment variables that it and `--env` set."""
    with naming(path, OSError):
        entries = parse_yaml(_read_text(path), as_recipe=True) if path else {}
        version = entries.pop("format_version", str(RECIPE_FORMAT_VERSION))
        if version != str(RECIPE_FORMAT_VERSION):
            raise InputError(
                f"format_version is {shown(version)}, and this release reads {RECIPE_FORMAT_VERSION}. "
                "A later format needs a later trl-grpo-guard."
            )
        env = _variables(entries.pop("env", None))
    if env_flag:
        with naming("--env"):
            env |= _variables(parse_yaml(f"env: {env_flag}", as_recipe=True)["env"])
    return entries, env


def parse_yaml(text: str, as_recipe: bool = False) -> Any:
    """Parse YAML. With `as_recipe`, top-level scalars stay text, as only their key's type says what `no` means."""
    for number, line in enumerate(text.split("\n"), 1):
        if _NO_BREAK_SPACE_AS_SYNTAX.match(line):
            raise InputError(f"line {number} has a no-break space, which YAML does not take for a space.")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        _refuse_duplicate_keys(root)
        if as_recipe:
            if not isinstance(root, yaml.MappingNode):
                raise InputError("a recipe is a mapping, with one `key: value` on each line.")
            loader.flatten_mapping(root)
            _keep_as_text(root, "int", "float", "bool")
            for key, value in root.value:
                if key.value == "env" and isinstance(value, yaml.MappingNode):
                    _keep_as_text(value, "int", "float")  # `trl grpo` exports a boolean as True or False.
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").replace("^\n", "").split())
        raise InputError(f"this is not valid YAML: {problem.removesuffix(' ^')}") from None


def read_columns(path: Path, as_trl: bool = False) -> dict[str, list[Any]]:
    """Return the columns of a CSV or JSON prompt file. A row that lacks a key has `None` there.

    With `as_trl`, a CSV's names keep their case and its numbers are numbers, as a recipe for `trl grpo` expects.
    """
    text, is_csv = _read_text(path), path.suffix.lower() in CSV_SUFFIXES
    rows = _csv_rows(text, keeps_case=as_trl) if is_csv else _json_rows(text)
    if not rows:
        raise InputError("the file has no rows of data.")
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    return {name: _typed(cells) for name, cells in columns.items()} if is_csv and as_trl else columns


def _typed(cells: list[Any]) -> list[Any]:
    """Numbers or truth values, if every cell that is filled is one. JSON has no number 007, so that stays text."""
    values = [load_json(cell.lower()) if cell else None for cell in cells]
    types = {type(value) for value, cell in zip(values, cells, strict=True) if cell}
    fits = types == {bool} or (types <= {int, float} and all(abs(value or 0) < 2**53 for value in values))
    return values if fits else cells


def _read_text(path: Path) -> str:
    require_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"this is not UTF-8 text (see byte {error.start}). Save the file as UTF-8.") from None
    if not text.strip():
        raise InputError("the file is empty.")
    return text


def _refuse_duplicate_keys(root: yaml.Node | None) -> None:
    """PyYAML would keep the last of them. An alias is visited wherever it is used, hence the limit."""
    nodes = [root]
    for node in nodes:
        if len(nodes) > MAX_YAML_VALUES:
            raise InputError(f"it passes the limit of {MAX_YAML_VALUES:,} values, with aliases expanded.")
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else key
                if name in seen:
                    raise InputError(f"the key {shown(name)} on line {key.start_mark.line + 1} is a duplicate.")
                seen.add(name)
                nodes.append(value)


def _keep_as_text(mapping: yaml.MappingNode, *tags: str) -> None:
    for index, (key, value) in enumerate(mapping.value):
        if value.tag.removeprefix(_TAG) in tags:
            mapping.value[index] = (key, yaml.ScalarNode(_TAG + "str", value.value))


def _variables(given: Any) -> dict[str, str]:
    if not isinstance(given, dict | None):
        raise InputError(f"env: expected a mapping such as {{WANDB_MODE: offline}}, not {shown(given)}.")
    variables = {}
    for name, value in (given or {}).items():
        if isinstance(value, list | dict) or "=" in str(name):
            raise InputError(f"env: {shown(name)} with the value {shown(value)} cannot be an environment variable.")
        variables[str(name)] = "" if value is None else str(value)
    return variables


def _json_rows(text: str) -> list[dict[str, Any]]:
    """Read JSON lines, or one array. The readers of `datasets` and pandas would turn some text into dates."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_int=_int64)
    if text.lstrip().startswith("["):
        with naming("the array cannot be read as JSON", ValueError, RecursionError):
            rows = decoder.decode(text)
    else:
        rows = []
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                try:
                    rows.append(decoder.decode(line))
                except (ValueError, RecursionError) as error:
                    problem = str(error).replace("line 1 ", "")
                    raise InputError(f"line {number}, {shown(line)}, cannot be read as JSON: {problem}") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f'row {number} must be an object such as {{"prompt": "..."}}, not {shown(row)}.')
    return rows


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = {}
    for key, value in pairs:
        if key in row:
            raise InputError(f"the key {shown(key)} is a duplicate.")
        row[key] = value
    return row


def _int64(digits: str) -> int:
    number = int(digits)
    if not -(2**63) <= number < 2**63:
        raise InputError(f"{shown(digits)} does not fit 64 bits. Put it in quotes.")
    return number


def _csv_rows(text: str, keeps_case: bool) -> list[dict[str, Any]]:
    """Read every cell as text, under its column's name."""
    first_line = text.lstrip().partition("\n")[0]
    separator = max(",;\t|", key=first_line.count)
    options = {
        "sep": separator,
        "skipinitialspace": first_line.count(f"{separator} ") == first_line.count(separator) > 0,
        "header": None,
        "dtype": object,
        "keep_default_na": False,
        "engine": "python",  # The other engines fill a short row with empty cells.
    }
    csv.field_size_limit(2**31 - 1)  # That engine has a limit of 128 KiB for a cell.
    try:
        cells = pd.read_csv(io.StringIO(text), **options)
        # pandas does not say which cells had quotes. With each quote tripled, just those come back starting with one.
        marked = pd.read_csv(io.StringIO(text.replace('"', '"""')), **options)
    except pd.errors.ParserError as error:
        raise InputError(f"{error}. {_CSV_ADVICE}") from None
    is_blank = cells.fillna("").map(str.strip) == ""
    # Spreadsheets export empty rows and columns too.
    cells = cells.loc[~is_blank.all(axis=1), ~is_blank.all(axis=0)]
    if cells.empty:
        return []
    header = cells.iloc[0].fillna("")
    names = header.str.strip() if keeps_case else header.str.strip().str.lower()
    body = cells[(cells != header).any(axis=1)]  # Files that were joined repeat the header.
    if names.get(0) == "":  # This is the index that pandas writes.
        names = names.drop(0)
    _check_table(list(names), body[names.index])
    columns = {name: _without_stray_spaces(body[index], marked[index]) for index, name in names.items()}
    return pd.DataFrame(columns).to_dict("records")


def _check_table(names: list[str], body: pd.DataFrame) -> None:
    if "" in names or not names:
        raise InputError(f"a column has cells and no name: the header is {shown(names)}. {_CSV_ADVICE}")
    if len(set(names)) < len(names):
        raise InputError(f"the header has a column twice: {shown(names, 300)}.")
    for number, row in enumerate(body.to_numpy().tolist(), 1):
        filled = [cell for cell in row if isinstance(cell, str)]
        if len(filled) < len(names):
            raise InputError(f"row {number} has {len(filled)} of the header's {len(names)} cells: {shown(filled)}.")
        if number == len(body) and re.fullmatch(r"(grand )?totals?:?", row[0].strip().lower()):
            raise InputError("the last row looks like a row of totals, not a task. Remove it.")


def _without_stray_spaces(cells: pd.Series, marked: pd.Series) -> pd.Series:
    """Strip spaces, but not those in quotes, an indent, or those that every cell of the column has."""
    is_quoted = marked[cells.index].str.startswith('"')
    filled = cells[cells.str.strip() != ""]
    if not filled.str.startswith(" ").all():
        is_indented = cells.str.match(r"  +[^\d ]")  # Excel and pandas put no quotes around a line of code.
        cells = cells.where(is_quoted | is_indented, cells.str.lstrip(" "))
    if not filled.str.endswith(" ").all():
        cells = cells.where(is_quoted, cells.str.rstrip(" "))
    return cells
