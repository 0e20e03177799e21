"""What a recipe and its flags say, before any key is checked. Needs no TRL, so that `env` is set before its import."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, naming, shown
from ..files.scalars import Unquoted, inferred, is_null
from ..files.yaml_file import parse_yaml, read_yaml_mapping

RECIPE_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    """Attributes:
    entries: The file's keys, less `env` and `format_version`.
    flags: The words that follow each flag, under its name with underscores.
    """

    path: Path | None
    entries: dict[str, Any]
    flags: dict[str, list[Unquoted]]
    env: dict[str, str]

    def export_env(self) -> None:
        os.environ.update(self.env)


def read_source(path: Path | None, words: Sequence[str] = ()) -> Source:
    flags = _split_flags(words)
    entries = _by_name(read_yaml_mapping(path), path) if path else {}
    with naming(path):
        _require_readable_version(entries.pop("format_version", RECIPE_FORMAT_VERSION))
        with naming("env"):
            env = _variables(entries.pop("env", None))
    with naming("--env"):
        env |= _variables(parse_yaml(" ".join(flags.pop("env", []))))
    return Source(path, entries, flags, env)


def _by_name(content: dict[str, Any], path: Path) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in content.items():
        name = key.strip().replace("-", "_")
        if name in entries:
            raise InputError(f"{path}: the key {key!r} is a duplicate of {name!r}.")
        entries[name] = value
    return entries


def _split_flags(words: Sequence[str]) -> dict[str, list[Unquoted]]:
    flags: dict[str, list[Unquoted]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name.replace("-", "_")] = [Unquoted(value)] if equals else []
        elif values is None:
            raise InputError(f"{shown(word)} follows no flag. Write --config FILE, and --key value to override a key.")
        else:
            values.append(Unquoted(word))
    return flags


def _require_readable_version(given: Any) -> None:
    version = inferred(Unquoted(given)) if isinstance(given, str) else given
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise InputError(f"format_version must be a whole number of at least 1, not {shown(given)}.")
    if version > RECIPE_FORMAT_VERSION:
        raise InputError(
            f"format_version is {version}, and this release reads up to {RECIPE_FORMAT_VERSION}. "
            "Upgrade trl-grpo-guard to run this recipe."
        )


def _variables(given: Any) -> dict[str, str]:
    if is_null(given):
        return {}
    if not isinstance(given, dict):
        raise InputError(f"expected a mapping such as {{WANDB_MODE: offline}}, not {shown(given)}.")
    variables = {}
    for name, value in given.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            raise InputError(f"{shown(name)} with the value {shown(value)} cannot be an environment variable.")
        # `trl grpo` exports a YAML boolean as True or False.
        variables[str(name)] = str(inferred(value) if isinstance(inferred(value), bool) else value)
    return variables
