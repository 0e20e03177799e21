"""The settings in which runs differ."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from ..core.settings import GuardSettings
from .redaction import without_secrets

_GUARD_DEFAULTS = {field.name: field.default for field in fields(GuardSettings)}
# Where a run writes, and what it is called. The path of a model, a template or a dataset is a real difference.
_UNTELLING = re.compile(
    r"^_(?!name_or_path$)|(_dir|(output|save|ckpt|checkpoint|log)s?_path|(run|experiment)_name|hub_model_id"
    r"|resume_from_checkpoint|local_rank)$"
)


def differing_settings(runs: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, object]]:
    """For each setting, its value in each run that has one.

    A run may lack a setting because it is of another release, so that is no difference. But a run that lacks one of
    the guard's has its default.
    """
    sides = {run: dict(_flat(without_secrets(settings))) for run, settings in runs.items()}
    differences = {}
    for name in sorted({name for side in sides.values() for name in side}):
        values = {run: side[name] for run, side in sides.items() if name in side}
        default = [_GUARD_DEFAULTS[name]] if name in _GUARD_DEFAULTS and len(values) < len(sides) else []
        compared = [*values.values(), *default]
        if not _UNTELLING.search(name) and any(value != compared[0] for value in compared):
            differences[name] = {run: _shown(value) for run, value in values.items()}
    return differences


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """verl nests its settings. TRL's `*_kwargs` are one setting each, and `None` where they are not given."""
    for name, value in settings.items():
        if isinstance(value, dict) and not str(name).endswith(("_kwargs", "_config")):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _shown(value: Any) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
